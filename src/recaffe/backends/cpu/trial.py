"""Timing one convolution by one algorithm, for the tuner."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Compiler
from recaffe.backends.cpu.algorithms import Algorithm, ConvolutionProblem
from recaffe.backends.cpu.kernels.launch import Machine
from recaffe.backends.cpu.select import convolve
from recaffe.backends.host import HostBackend, as_array
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function, Graph

Trial = tuple[float, NDArray[Any]]
_RUNS = 3
# In a net, the other layers push a layer's weights out of the caches.
EVICTING_BYTES = 48 << 20


def time_convolution(
    backend: HostBackend,
    compiler: Compiler,
    machine: Machine,
    problem: ConvolutionProblem,
    algorithm: Algorithm,
) -> Trial:
    """The least time and the result, on inputs that are always the same."""
    weights = (problem.y[1], problem.x[1] // problem.groups, *problem.window.kernel)
    first, second = {
        "forward": (problem.x, weights),
        "data": (problem.y, weights),
        "weights": (problem.x, problem.y),
    }[problem.direction]
    is_integer = "int8" in problem.dtype
    graph, random = Graph(), np.random.default_rng(0)
    sources, operands, views = [], [], []
    for shape, dtype in ((first, problem.dtype), (second, "int8")):
        is_image = shape is not weights and shape[1] > 3
        stored = (shape[0], *shape[2:], shape[1]) if is_image else shape
        views.append(backend.empty(stored, dtype if is_integer else "float32"))
        values = random.integers(0, 9, stored, np.int8)
        backend.upload(views[-1], values if is_integer else values - 4)
        sources.append(graph.input(stored, views[-1].dtype))
        axes = (0, len(shape) - 1, *range(1, len(shape) - 1))
        operands.append(sources[-1].permute(axes) if is_image else sources[-1])
    output = convolve(machine, problem, algorithm, operands[0], operands[1], "float32")
    function = Function(sources, graph.nodes, [output], [], frozenset(sources[1:] * problem.stable))
    program = compiler.compile(prune(function), views)

    total = sources[0].sum()
    waker = compiler.compile(prune(Function(sources[:1], graph.nodes, [total])), views[:1])

    (result,) = program.run(views)
    evicting, times = np.zeros(EVICTING_BYTES, np.uint8), []
    for _ in range(_RUNS):
        evicting += 1
        # The net's previous layer would have left the threads awake.
        waker.run(views[:1])
        started = time.perf_counter()
        program.run(views)
        times.append(time.perf_counter() - started)
    return min(times), as_array(result).copy()
