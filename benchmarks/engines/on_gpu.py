"""recaffe on a GPU: from an array on the host to another, and a training step."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import recaffe
from benchmarks.files import Files, Job
from benchmarks.weights import Array
from recaffe.backends.base import Options, Timing
from recaffe.net.net import Net
from recaffe.solver.solver import Solver

# The first pass compiles, and cuDNN's benchmark mode and graph capture want a few more.
WARM_PASSES = 3
# They give random bytes a mean of 0 and a variance of 1.
MEAN, SCALE = 127.5, 1 / 74
# More than the processor's cache holds.
_STREAMED_PICTURES = 1024


@dataclass
class Engine:
    """`run(n)` makes n passes and waits for them. `result` is the probabilities or the loss."""

    run: Callable[[int], None]
    result: Array
    launches: Callable[[], list[Timing]] = list


def inputs(files: Files, job: Job) -> dict[str, NDArray[Any]]:
    """Ordinary arrays: floats in Caffe's order and, for a net that takes pictures, their bytes."""
    floats = np.load(files.data(job))
    if floats.ndim != 4:
        return {"floats": floats}
    return {"floats": floats, "uint8": _pictures(len(floats), floats.shape)}


def repeated(call: Callable[[], Any]) -> Engine:
    def run(count: int) -> None:
        for _ in range(count):
            call()

    run(WARM_PASSES)
    return Engine(run, call())


def calls(files: Files, job: Job, device: str, precision: str) -> dict[str, Engine]:
    """`model(array)`, for each kind of input."""
    model = _model(files, job, device, precision)
    return {kind: repeated(lambda x=x: model(x)) for kind, x in inputs(files, job).items()}


def streams(files: Files, job: Job, device: str, precision: str) -> dict[str, Engine]:
    """`model.stream`, where a pass is a batch of bytes, which come together or one by one."""
    model, shape = _model(files, job, device, precision), job.layers[0].shape
    batch = shape[0]
    pictures = _pictures(max(_STREAMED_PICTURES // batch, 1) * batch, shape)

    def engine(items: NDArray[Any], each: int) -> Engine:
        def results(count: int) -> Any:
            source = itertools.islice(itertools.cycle(items), count * each)
            return model.stream(source, batch=batch)

        deque(results(WARM_PASSES), maxlen=0)
        return Engine(
            lambda count: deque(results(count), maxlen=0).clear(), np.vstack([*results(1)])
        )

    batches = pictures.reshape(-1, batch, *pictures.shape[1:])
    return {"batches": engine(batches, 1), "pictures": engine(pictures, batch)}


def training(files: Files, job: Job, device: str, options: Options) -> dict[str, Engine]:
    """A step on a batch that is already on the device."""
    solver = Solver(files.solver(job), device=device, options=options, exposes_blobs=False)
    net = solver.net
    net.load_weights(files.caffemodel(job.name))
    net.blobs["label"].assign(np.load(files.label(job)))
    net.blobs["data"].assign(np.load(files.data(job)))

    def run(count: int) -> None:
        solver.step(count)
        net.backend.synchronize()

    run(1)
    loss = net.blobs["loss"].read()
    run(WARM_PASSES)
    return {"": Engine(run, loss, lambda: _launches(net, run))}


def _model(files: Files, job: Job, device: str, precision: str) -> recaffe.Model:
    paths, calibration = (files.model(job), files.caffemodel(job.name)), None
    if precision == "int8":
        calibration = files.path(job, f"{device.replace(':', '')}.calibration")
        recaffe.quantize(*paths, files.calibration_data(job), output=calibration, device=device)
    pictures = {"mean": MEAN, "scale": SCALE} if len(job.layers[0].shape) == 4 else {}
    return recaffe.load(
        *paths, device=device, precision=precision, calibration=calibration, **pictures
    )


def _pictures(count: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    return np.random.default_rng(0).integers(0, 256, (count, *shape[2:], shape[1]), np.uint8)


def _launches(net: Net, run: Callable[[int], None]) -> list[Timing]:
    timings: list[Timing] = []
    net.runner.timings = timings
    run(1)
    net.runner.timings = None
    return timings
