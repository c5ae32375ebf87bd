"""The ways to compute a product, ranked by a model of their cost.

Costs are in cycles of a compute unit that does 128 multiply-adds in each. The constants were
fitted on an NVIDIA H100; where a device differs, `recaffe tune` races the leaders.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.gpu.kernel import ceil_div
from recaffe.backends.opencl.hardware import Engine, Hardware
from recaffe.backends.opencl.kernels import winograd
from recaffe.backends.opencl.kernels.gemm import Tile

_LOCAL_TILES: dict[Engine, list[Tile]] = {
    "float": [
        Tile(128, 128, 8, 8, 16),
        Tile(128, 128, 8, 8, 8),
        Tile(128, 64, 8, 8, 16),
        Tile(128, 64, 8, 8, 8),
        Tile(64, 128, 8, 8, 16),
        Tile(128, 96, 8, 12, 8),
        Tile(64, 64, 8, 8, 8),
        Tile(64, 64, 8, 4, 16),
        Tile(128, 32, 8, 4, 16),
        Tile(32, 32, 4, 4, 16),
        Tile(16, 64, 4, 4, 16),
        # For products too small to fill the device, in which every step waits for memory.
        Tile(32, 32, 4, 4, 64, slices=4),
        Tile(16, 32, 4, 4, 64, slices=8),
    ],
    # Partial sums need registers of their own.
    "half": [
        Tile(128, 64, 8, 4, 16),
        Tile(64, 64, 8, 4, 16),
        Tile(128, 32, 8, 4, 16),
        Tile(32, 32, 4, 4, 16),
        Tile(16, 64, 4, 4, 16),
    ],
    "tensor": [
        Tile(128, 128, 8, 8, 16),
        Tile(128, 64, 8, 8, 16),
        Tile(64, 64, 4, 8, 16),
        Tile(128, 32, 4, 8, 16),
        Tile(32, 64, 4, 8, 16),
    ],
}
_LOCAL_TILES |= {"dot": _LOCAL_TILES["float"], "byte tensor": _LOCAL_TILES["tensor"]}
# By lanes. An Intel thread has 128 registers, each a word for 8 lanes, and its compiler may want
# two for every sum.
_SUB_GROUP_TILES = {
    8: [Tile(8, 32, 8, 4, 8, True), Tile(1, 32, 1, 4, 4, True)],
    16: [Tile(8, 64, 8, 4, 4, True), Tile(1, 64, 1, 4, 4, True)],
}
_SPEEDS = {"float": 1.0, "half": 1.6, "dot": 3.2, "tensor": 6.0, "byte tensor": 10.0}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_LEAST_TERMS_A_SPLIT = 64
_LEAST_WINOGRAD_CHANNELS = 16
# The transforms of a larger one spill.
_LARGEST_PATCH_ON_INTEL = 6
# About this many threads run on a unit at once, and no launch can be cut shorter than they take.
_THREADS_AT_ONCE = 512
_MOST_RACED = 8

_LANES = 128
_BYTES_A_CYCLE = 18
_LAUNCH_CYCLES = 9600
_LEAST_STEP_CYCLES, _SLICE_CYCLES = 1100, 60
_LOCAL_READ_COST, _GLOBAL_READ_COST = 0.17, 15.0
# Of sub-groups, which is an estimate: no Intel GPU was at hand.
_LANE_READ_COST = 4.0
_THREADS_TO_FILL_A_UNIT = 360
# Larger tiles leave registers for too few groups to hide each other's waits.
_ROOMY_TILE, _CROWDING_COST = 8192, 0.23
# Winograd's planes may take this share of the device's memory.
_SCRATCH_SHARE = 1 / 16


class Plan(NamedTuple):
    tile: Tile
    # Among how many work-groups each sum is split.
    splits: int = 1
    # The side of Winograd's patches, or 0 for the direct product.
    patch: int = 0

    def __str__(self) -> str:
        words = [f"winograd{self.patch}" if self.patch else "gemm", str(self.tile)]
        return " ".join(words + [f"split {self.splits}"] * (self.splits > 1))


class Product(NamedTuple):
    """`batch` products of `rows` by `terms` and `terms` by `columns`: one way to do an op."""

    batch: int
    rows: int
    columns: int
    terms: int
    patch: int = 0
    # What Winograd's transforms read and write.
    moved_bytes: int = 0


def _products(hardware: Hardware, problem: ConvolutionProblem) -> Iterator[Product]:
    window, groups, for_weights = problem.window, problem.groups, problem.direction == "weights"
    inputs, outputs, image = problem.sides

    def product(planes: int, places: int, taps: int, *rest: int) -> Product:
        if for_weights:
            return Product(planes * groups, outputs, taps * inputs, places, *rest)
        return Product(planes * groups, places, outputs, taps * inputs, *rest)

    phases = math.prod(window.stride) if problem.direction == "data" else 1
    places = image[0] * math.prod(image[2:])
    yield product(1, ceil_div(places, phases), ceil_div(math.prod(window.kernel), phases))
    # In FP16 the planes would be too coarse, or else take the memory that it is to save.
    if problem.dtype == "float32" and places and min(inputs, outputs) >= _LEAST_WINOGRAD_CHANNELS:
        for patch in winograd.patches(window):
            if hardware.lanes and patch > _LARGEST_PATCH_ON_INTEL:
                continue
            count = image[0] * math.prod(winograd.tile_counts(image, patch, window))
            moved = (2 * patch**2 * count + places) * (inputs + outputs) * groups
            moved += patch**2 * image[1] * inputs * (1 if problem.stable else 2)
            yield product(patch**2, count, 1, patch, 4 * moved)


def tiles(hardware: Hardware, engine: Engine) -> list[Tile]:
    if hardware.lanes:
        return _SUB_GROUP_TILES[hardware.lanes]
    return [
        tile
        for tile in _LOCAL_TILES[engine]
        if tile.threads <= hardware.group_size and tile.local_bytes(engine) <= hardware.local_bytes
    ]


def ranked(hardware: Hardware, problem: ConvolutionProblem) -> list[Plan]:
    """The likeliest plans, best first. Those that differ only in their splits come last."""
    return _ranked(hardware, hardware.engine(problem.dtype), tuple(_products(hardware, problem)))


@functools.lru_cache(1024)
def _ranked(hardware: Hardware, engine: Engine, products: tuple[Product, ...]) -> list[Plan]:
    room = min(hardware.memory_bytes * _SCRATCH_SHARE, hardware.largest_buffer)
    costs = {
        plan: cost(hardware, engine, product, plan)
        for product in products
        if product.moved_bytes <= room
        for plan in _plans(hardware, engine, product)
    }
    handicapped: dict[Plan, float] = {}
    for plan in sorted(costs, key=costs.__getitem__)[: 8 * _MOST_RACED]:
        alike = [other for other in handicapped if other.patch == plan.patch]
        same_tile = sum(other.tile == plan.tile for other in alike)
        handicapped[plan] = costs[plan] * (1 + 0.04 * len(alike) + 0.15 * same_tile)
    return sorted(handicapped, key=handicapped.__getitem__)[:_MOST_RACED]


def _plans(hardware: Hardware, engine: Engine, product: Product) -> Iterator[Plan]:
    result_bytes = max(4 * product.batch * product.rows * product.columns, 1)
    most = min(product.terms // _LEAST_TERMS_A_SPLIT, hardware.largest_buffer // result_bytes) or 1
    possible = [splits for splits in _SPLITS if splits <= most]
    for tile in tiles(hardware, engine):
        each = 2 * tile.own_rows * tile.own_columns * product.terms
        at_once = each * _THREADS_AT_ONCE * hardware.units
        short = [splits for splits in possible if at_once / splits <= hardware.longest_launch]
        yield from (Plan(tile, splits, product.patch) for splits in short or possible[-1:])


def cost(hardware: Hardware, engine: Engine, product: Product, plan: Plan) -> float:
    (batch, rows, columns, terms, patch, moved), (tile, splits, _) = product, plan
    groups = batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * splits
    turns = max(ceil_div(groups, hardware.units), 1)
    step = tile.step(engine)
    length = max(ceil_div(terms, splits * step), 1) * step
    if tile.is_sub_group:
        reads = 1 / tile.rows + 1 / tile.columns
        each = 1 / _SPEEDS[engine] + _LANE_READ_COST * reads * tile.depth / step
    else:
        each = (1 + _LOCAL_READ_COST * (1 / tile.own_rows + 1 / tile.own_columns)) / _SPEEDS[engine]
        each += _GLOBAL_READ_COST * (1 / tile.rows + 1 / tile.columns) * tile.depth / step
    each *= 1 + _CROWDING_COST * max(tile.rows * tile.columns / _ROOMY_TILE - 1, 0)
    idleness = max(_THREADS_TO_FILL_A_UNIT / (turns * tile.threads), 1) ** 0.5
    cycles = turns * tile.rows * tile.columns * length * each * idleness / _LANES
    if not tile.is_sub_group:
        cycles = max(cycles, length // step * _LEAST_STEP_CYCLES)
    cycles += turns * (tile.slices - 1) * _SLICE_CYCLES
    launches = 1 + 2 * bool(patch)
    if splits > 1:
        moved, launches = moved + 8 * splits * batch * rows * columns, launches + 1
    return float(cycles + moved / (_BYTES_A_CYCLE * hardware.units) + launches * _LAUNCH_CYCLES)
