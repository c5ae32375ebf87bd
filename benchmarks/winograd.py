"""What Winograd's method costs beside direct convolution: rounding error, and final accuracy.

Errors are against the reference back end, over the largest magnitude: the worst of several shapes.
Accuracy is a small VGG's on Fashion-MNIST, whose backgrounds are black, from the same seeds.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import caffe
from benchmarks.report import Table
from recaffe.demo import datasets
from recaffe.formats.datasets import idx
from tests.support import references
from tests.support.numbers import relative_error
from tests.support.pycaffe import conv, fc, given, in_place, layer, pool, write

METHODS = ("fastest", "direct")
# Channels, the side of the map and of the kernel, and the pad.
_SHAPES = [(32, 28, 3, 0), (32, 56, 3, 1), (256, 14, 3, 0), (256, 28, 3, 1), (96, 27, 5, 0)]
_INPUTS: dict[str, Callable[[np.random.Generator, tuple[int, ...]], Any]] = {
    "Gaussian": lambda random, shape: random.standard_normal(shape),
    "After a ReLU": lambda random, shape: np.maximum(random.standard_normal(shape), 0),
    "254 ± 1, filters that sum to zero": lambda random, shape: random.uniform(253, 255, shape),
}
_BATCH = 50


def _results(path: Path, kind: str, device: str) -> list[Any]:
    """The top, the bottom's gradient and the weights'."""
    net, random = caffe.Net(path, caffe.TRAIN, device=device), np.random.default_rng(0)
    x, y, weights = net.blobs["x"], net.blobs["y"], net.params["y"][0]
    x.data[...] = _INPUTS[kind](random, x.shape)
    weights.data[...], net.params["y"][1].data[...] = random.standard_normal(weights.shape), 0
    if "254" in kind:
        weights.data[...] -= weights.data.mean((2, 3), keepdims=True)
    net.forward()
    net.backward(y=random.standard_normal(y.shape))
    return [y.data.copy(), x.diff.copy(), weights.diff.copy()]


def errors(folder: Path, device: str) -> Table:
    columns = [f"{part}, {method}" for part in ("Forward", "Gradients") for method in METHODS]
    table = Table("Relative error, in millionths", columns, digits=2)
    for kind in _INPUTS:
        row = dict.fromkeys(columns, 0.0)
        for channels, side, kernel, pad in _SHAPES:
            text = conv("y", "x", channels, kernel).replace(f"pad: {kernel // 2}", f"pad: {pad}")
            path = write(
                folder, "force_backward: true\n", given("x", 2, channels, side, side), text
            )
            expected = _results(path, kind, "reference")
            for method in METHODS:
                os.environ["RECAFFE_CONVOLUTION"] = method
                first, *others = map(relative_error, _results(path, kind, device), expected)
                for column, error in (("Forward", first), ("Gradients", max(others))):
                    row[f"{column}, {method}"] = max(row[f"{column}, {method}"], 1e6 * error)
        table.rows[kind] = {**row}
    return table


def _small_vgg() -> str:
    text, top = given("data", _BATCH, 1, 28, 28) + given("label", _BATCH), "data"
    for width in (16, 32):
        for name in (f"a{width}", f"b{width}"):
            text, top = text + conv(name, top, width) + in_place("ReLU", f"{name}_relu", name), name
        text, top = text + pool(f"pool{width}", top), f"pool{width}"
    text += fc("scores", top, 10) + layer("SoftmaxWithLoss", "loss", "scores label")
    return text.replace('"xavier"', '"msra"').replace('type: "gaussian" std: 0.1', "value: 0")


def accuracy(folder: Path, device: str, data: Path, seed: int, iterations: int) -> float:
    settings = (
        f"net_param {{ {_small_vgg()} }} random_seed: {seed} base_lr: 0.02 momentum: 0.9 "
        f'lr_policy: "poly" power: 1 max_iter: {iterations}'
    )
    solver, files = caffe.get_solver(write(folder, settings), device=device), datasets.find(data)
    images, labels = idx.read_pair(*files[:2])
    for batch in np.random.default_rng(seed).integers(len(images), size=(iterations, _BATCH)):
        solver.net.blobs["data"].data[...] = images[batch, None] / 255
        solver.net.blobs["label"].data[...] = labels[batch]
        solver.step(1)
    images, labels = idx.read_pair(*files[2:])
    scores = solver.net.forward_all(
        ["scores"], data=images[:, None] / np.float32(255), label=labels
    )
    return float(np.mean(scores["scores"].argmax(1) == labels))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.winograd", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--data", type=Path, default=references.FASHION_MNIST, help="IDX files")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--iterations", type=int, default=300)
    flags = parser.parse_args()
    table = Table("Test accuracy, %", list(METHODS), digits=4)
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as name:
        print(errors(Path(name), flags.device).markdown(), flush=True)
        for seed in range(flags.seeds):
            row = table.rows[f"Seed {seed}"] = {}
            for method in METHODS:
                os.environ["RECAFFE_CONVOLUTION"] = method
                row[method] = 100 * accuracy(
                    Path(name), flags.device, flags.data, seed, flags.iterations
                )
    if rows := list(table.rows.values()):
        table.rows["Mean"] = {m: statistics.mean(row[m] or 0 for row in rows) for m in METHODS}
        print(table.markdown())


if __name__ == "__main__":
    main()
