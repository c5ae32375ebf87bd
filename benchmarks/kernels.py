"""Time every algorithm of the CPU back end on each distinct convolution of the benchmark nets.

Shows what the untuned choice loses to the best, and how it compares with oneDNN, called through
PyTorch on channels-last arrays. Every run starts with cold caches. Weights are packed on each run
for training, and beforehand for inference.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from benchmarks import nets
from benchmarks.report import Row, Table
from recaffe.backends.base import Options
from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.cpu import algorithms, open_device
from recaffe.backends.cpu.trial import EVICTING_BYTES, time_convolution
from recaffe.graph.ops import Window

_DIRECTIONS: tuple[Literal["forward", "data", "weights"], ...] = ("forward", "data", "weights")


def problems(name: str, train: bool) -> Iterator[ConvolutionProblem]:
    shapes: dict[str, nets.Shape] = {}
    for layer in nets.layers(name, train):
        if layer.type == "Convolution":
            x, rank = shapes[layer.bottoms[0]], len(layer.shape) - 2
            window = Window(*((n,) * rank for n in (*layer.window, 1)))
            groups = x[1] // layer.parameters[0][1]
            for direction in _DIRECTIONS[: 3 if train else 1]:
                is_wanted = direction != "data" or layer.bottoms[0] != "data"
                if is_wanted and not groups == x[1] > 1:
                    yield ConvolutionProblem(
                        direction, x, layer.shape, window, groups, "float32", not train
                    )
        shapes[layer.top] = layer.shape


def onednn_seconds(problem: ConvolutionProblem) -> float:
    import torch

    layout = torch.channels_last if len(problem.x) == 4 else torch.channels_last_3d
    kernel, stride, pad, dilation = problem.window
    weights = (problem.y[1], problem.x[1] // problem.groups, *kernel)
    x, y, w = (
        torch.randn(s).contiguous(memory_format=layout) for s in (problem.x, problem.y, weights)
    )

    def run() -> Any:
        if problem.direction == "forward":
            return torch.mkldnn_convolution(x, w, None, pad, stride, dilation, problem.groups)
        wanted = [problem.direction == "data", problem.direction == "weights", False]
        settings = stride, pad, dilation, False, [0] * len(pad), problem.groups, wanted
        return torch.ops.aten.convolution_backward(y, x, w, None, *settings)

    evicting, times = np.zeros(EVICTING_BYTES, np.uint8), []
    for _ in range(4):
        evicting += 1
        x.sum()
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--nets", default=",".join(nets.NAMES), help="comma-separated")
    parser.add_argument("--infer", action="store_true", help="at batch 1, instead of training")
    parser.add_argument("--each", action="store_true", help="also print each convolution's times")
    flags, backend = parser.parse_args(), open_device(0)
    table = Table("All convolutions but the depthwise: milliseconds", ["untuned", "best", "oneDNN"])
    for name in flags.nets.split(","):
        listed = list(problems(name, not flags.infer))
        totals = dict.fromkeys(table.columns, 0.0)
        for problem in dict.fromkeys(listed):
            times = {}
            for algorithm in algorithms.candidates(backend.machine, problem):
                compiler = backend.compiler(Options())
                seconds, _ = time_convolution(
                    backend, compiler, backend.machine, problem, algorithm
                )
                times[tuple(algorithm)] = seconds
            figures = next(iter(times.values())), min(times.values()), onednn_seconds(problem)
            for column, seconds in zip(table.columns, figures, strict=True):
                totals[column] += 1e3 * seconds * listed.count(problem)
            if flags.each:
                each = " ".join(f"{key}: {1e3 * seconds:.3f}" for key, seconds in times.items())
                print(f"{problem}: {each}; oneDNN: {1e3 * figures[2]:.3f}", flush=True)
        row: Row = {**totals}
        table.rows[name] = row
    print(table.markdown())


if __name__ == "__main__":
    main()
