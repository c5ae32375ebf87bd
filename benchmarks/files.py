"""The files that engines load, each written when first asked for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import nets, weights

# So small a rate that repeating one batch neither diverges nor fits it. Either would fill the
# gradients with NaNs or subnormal numbers, which change the time.
SGD = {"lr": 1e-6, "momentum": 0.9, "weight_decay": 5e-4}


@dataclass(frozen=True)
class Job:
    """The arguments of `nets.layers`."""

    name: str
    train: bool
    batch: int | None = None
    size: int | None = None

    @property
    def layers(self) -> list[nets.Layer]:
        return nets.layers(self.name, self.train, self.batch, self.size)

    def __str__(self) -> str:
        return f"{self.name}, {self.layers[0].shape[0]}"


class Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, job: Job, suffix: str) -> Path:
        form = "train" if job.train else "deploy"
        shape = "x".join(map(str, job.layers[0].shape))
        return self.folder / f"{job.name}_{form}_{shape}.{suffix}"

    def _once(self, job: Job, suffix: str, write: Callable[[Path], object]) -> Path:
        path = self.path(job, suffix)
        if not path.exists():
            write(path)
        return path

    def model(self, job: Job) -> Path:
        return self._once(job, "prototxt", lambda p: p.write_text(nets.definition(**vars(job))))

    def solver(self, job: Job) -> Path:
        """`caffe train` takes three steps with it."""
        text = (
            f'net: "{self.model(job).as_posix()}"\nsolver_mode: CPU\nrandom_seed: 1\n'
            f'lr_policy: "fixed"\nbase_lr: {SGD["lr"]}\nmomentum: {SGD["momentum"]}\n'
            f"weight_decay: {SGD['weight_decay']}\nmax_iter: 3\nsnapshot_after_train: false\n"
        )
        return self._once(job, "solver.prototxt", lambda p: p.write_text(text, "utf-8"))

    def data(self, job: Job) -> Path:
        shape = job.layers[0].shape
        return self._once(job, "data.npy", lambda p: np.save(p, weights.random_input(shape)))

    def label(self, job: Job) -> Path:
        return self._once(job, "label.npy", lambda p: np.save(p, weights.random_labels(job.layers)))

    def calibration_data(self, job: Job) -> Path:
        """Other samples than those on which the result is checked."""
        shape = replace(job, batch=16).layers[0].shape
        return self._once(job, "samples.npy", lambda p: np.save(p, weights.random_input(shape, 2)))

    def caffemodel(self, name: str) -> Path:
        def write(path: Path) -> None:
            weights.write_caffemodel(path, weights.random_weights(name))

        return self._once(Job(name, train=False), "caffemodel", write)

    def onnx(self, name: str) -> Path:
        job = Job(name, train=False)
        return self._once(
            job, "onnx", lambda p: _write_onnx(p, job.layers, weights.random_weights(name))
        )

    def matrix_product(self, size: int) -> dict[str, Path]:
        """The ONNX `model` and the `data` of one product of square matrices."""
        matrix = np.ones((size, size), np.float32)
        model, data = self.folder / "product.onnx", self.folder / "product.npy"
        source = nets.Layer("data", "Input", (), "data", matrix.shape)
        product = nets.Layer("product", "InnerProduct", ("data",), "product", matrix.shape)
        _write_onnx(model, [source, product], {"product": [matrix, matrix[0]]})
        np.save(data, matrix)
        return {"model": model, "data": data}


def _write_onnx(path: Path, layers: list[nets.Layer], blobs: weights.Weights) -> None:
    from benchmarks import onnx_model  # Only this needs the onnx package.

    path.write_bytes(onnx_model.build(layers, blobs).SerializeToString())
