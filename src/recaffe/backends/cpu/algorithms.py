"""The ways to compute one convolution, ranked by an estimate of their time."""

from __future__ import annotations

import math
from typing import NamedTuple

from recaffe.backends.convolution import winograd
from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.cpu.kernels.launch import Machine, ceil_div
from recaffe.backends.cpu.kernels.transforms import SIDES

# Costs are in vector multiply-adds. These were fitted to `python -m benchmarks.kernels`.
_VECTOR_FROM_MEMORY = 20
_VECTOR_PREFETCHED = 13
_VECTOR_FROM_CACHE = 6
_CACHED_BYTES = 3 << 20
_INPUT_TRANSFORM = 9
_OUTPUT_TRANSFORM = 8
# What a tile loses at its start and end, in steps.
_TILE_OVERHEAD = 4


class Algorithm(NamedTuple):
    # The side of a Winograd tile's output, or 0 for the direct product.
    outputs: int
    # The width of the weights' panels.
    vectors: int


def candidates(machine: Machine, problem: ConvolutionProblem) -> list[Algorithm]:
    """The likeliest first."""
    columns = problem.sides[1]
    sizes = [0, *_winograd_sizes(machine, problem)]
    sizes.sort(key=lambda outputs: _cost(machine, problem, outputs))
    multipliers = [machine.multiplier("float32" if n else problem.dtype) for n in sizes]
    found = [
        Algorithm(outputs, multiplier.best_tile(columns).vectors)
        for outputs, multiplier in zip(sizes, multipliers, strict=True)
    ]
    if problem.direction == "weights":
        return found
    widths = [n for n in multipliers[0].widths if 1 < n <= ceil_div(columns, machine.lanes)]
    return found + [Algorithm(sizes[0], n) for n in widths if n != found[0].vectors]


def least_cost(machine: Machine, problem: ConvolutionProblem) -> float:
    """That of the likeliest algorithm, by which to compare types."""
    return min(_cost(machine, problem, n) for n in [0, *_winograd_sizes(machine, problem)])


def _winograd_sizes(machine: Machine, problem: ConvolutionProblem) -> list[int]:
    kernel, stride, _, dilation = problem.window
    channels, columns, _ = problem.sides
    if (
        len(kernel) not in (2, 3)
        or kernel[-2:] not in ((3, 3), (5, 5))
        or {*stride, *dilation} != {1}
    ):
        return []
    if problem.groups > 1 and (channels % machine.lanes or columns % machine.lanes):
        return []
    if channels < 8 or "int8" in problem.dtype or not winograd.is_allowed():
        return []
    return [side - kernel[-1] + 1 for side in SIDES if side > kernel[-1]]


def _cost(machine: Machine, problem: ConvolutionProblem, outputs: int) -> float:
    """For one group."""
    channels, columns, shape = problem.sides
    kernel = problem.window.kernel
    vectors = ceil_div(columns, machine.lanes)
    if outputs:
        layers, planes = math.prod(kernel[:-2]), (outputs + kernel[-1] - 1) ** 2
        tiles = (
            shape[0] * math.prod(shape[2:-2]) * math.prod(ceil_div(n, outputs) for n in shape[-2:])
        )
        transforms = layers * ceil_div(channels, machine.lanes) * _INPUT_TRANSFORM
        transforms += vectors * _OUTPUT_TRANSFORM
        weights = planes * layers * channels * vectors
        products: float = tiles * (weights + planes * vectors * _TILE_OVERHEAD)
        rest = tiles * planes * transforms
    else:
        multiplier = machine.multiplier(problem.dtype)
        weights = math.prod(kernel) * channels * vectors // multiplier.per_word
        pixel = weights * multiplier.cost + vectors * _TILE_OVERHEAD
        products, rest = shape[0] * math.prod(shape[2:]) * pixel, 0
    if problem.stable:
        # Reading the weights overlaps the products, though never wholly.
        return rest + math.hypot(products, weights * _VECTOR_PREFETCHED)
    is_cached = weights * problem.groups * machine.lanes * 4 <= _CACHED_BYTES
    return (
        rest + products + 2 * weights * (_VECTOR_FROM_CACHE if is_cached else _VECTOR_FROM_MEMORY)
    )
