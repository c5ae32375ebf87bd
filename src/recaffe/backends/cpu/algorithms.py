"""The ways to compute one convolution, ranked by an estimate of their time."""

from __future__ import annotations

import math
from typing import NamedTuple

from recaffe.backends.convolution import winograd
from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.cpu.instruction_sets.amx import SIDE, MatrixMultiplier
from recaffe.backends.cpu.kernels.launch import Machine, ceil_div, round_up
from recaffe.backends.cpu.kernels.rows import even_part
from recaffe.backends.cpu.kernels.transforms import SIDES
from recaffe.backends.cpu.kernels.winograd_time import (
    TILE_OVERHEAD,
    VECTOR_PREFETCHED,
    WinogradWork,
)

# With fewer channels than this, runs go along the image's rows instead.
FEW_CHANNELS = 5
# Costs are in vector multiply-adds. These were fitted to `python -m benchmarks.kernels`.
_VECTOR_FROM_MEMORY = 20
_VECTOR_FROM_CACHE = 6
_CACHED_BYTES = 3 << 20
# Gathering one run of a window for a matrix multiplier, where the run is short.
_GATHERED_RUN = 16


class Algorithm(NamedTuple):
    # The side of a Winograd tile's output, or 0 for the direct product.
    outputs: int
    # The width of the weights' panels.
    vectors: int


def candidates(machine: Machine, problem: ConvolutionProblem) -> list[Algorithm]:
    """The algorithms that can compute this convolution, the likeliest to be fastest first."""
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
    if not sizes[0] and found[0].vectors > 2 and _wants_narrow_panels(machine, problem):
        found[0] = Algorithm(0, 2)
    widths = [n for n in multipliers[0].widths if 1 < n <= ceil_div(columns, machine.lanes)]
    return found + [Algorithm(sizes[0], n) for n in widths if n != found[0].vectors]


def _wants_narrow_panels(machine: Machine, problem: ConvolutionProblem) -> bool:
    """Whether to pack panels of two vectors.

    Many threads fetch least when each has about as many columns as rows.
    """
    _, columns, shape = problem.sides
    area = problem.groups * columns * shape[0] * math.prod(shape[2:]) / machine.threads
    has_few_panels = ceil_div(columns, machine.lanes) < 4 * machine.threads
    is_shared = problem.stable and machine.threads > 4
    return is_shared and has_few_panels and math.sqrt(area) < 3 * machine.lanes


def least_cost(machine: Machine, problem: ConvolutionProblem) -> float:
    """The estimated time of the likeliest algorithm, by which to compare types."""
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
    """The time that the whole team takes."""
    (channels, columns, shape), kernel = problem.sides, problem.window.kernel
    if outputs:
        tiles = math.prod((shape[0], *shape[2:-2], *(ceil_div(n, outputs) for n in shape[-2:])))
        planes, depth = (outputs + kernel[-1] - 1) ** 2, math.prod(kernel[:-2]) * channels
        work = WinogradWork(problem.groups, tiles, planes, depth, columns)
        if problem.stable:
            return min(work.fused(machine), work.staged(machine))
        weights, arithmetic = work.weights(machine), float(sum(work.arithmetic(machine)))
    else:
        multiplier = machine.multiplier(problem.dtype)
        words = ceil_div(math.prod(kernel) * channels, multiplier.per_word)
        vectors, ways = problem.groups * ceil_div(columns, machine.lanes), [(words, 0)]
        if isinstance(multiplier, MatrixMultiplier) and channels < SIDE * multiplier.per_word:
            runs = math.prod(kernel[:-1]) * (channels if channels < FEW_CHANNELS else 1)
            run = ceil_div(math.prod(kernel) * channels // runs, multiplier.per_word)
            gathered = round_up(words, SIDE), problem.groups * runs * _GATHERED_RUN
            ways = [gathered, (runs * run // even_part(run) * SIDE, 0)]
        pixel = min(vectors * (n * multiplier.cost + TILE_OVERHEAD) + more for n, more in ways)
        weights, arithmetic = words * vectors, shape[0] * math.prod(shape[2:]) * pixel
        if problem.stable:
            return math.hypot(arithmetic, weights * VECTOR_PREFETCHED) / machine.threads
    is_cached = weights * machine.lanes * 4 <= _CACHED_BYTES
    packing = 2 * weights * (_VECTOR_FROM_CACHE if is_cached else _VECTOR_FROM_MEMORY)
    return (arithmetic + packing) / machine.threads
