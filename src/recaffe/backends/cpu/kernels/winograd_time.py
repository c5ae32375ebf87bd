"""Estimates of the time that a team takes over a Winograd convolution, in each of its two forms.

Times are in vector multiply-adds. The constants were fitted to `python -m benchmarks.kernels` on
two cores, and those of many cores to the steps of whole nets on sixteen.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from recaffe.backends.cpu.kernels.launch import Machine, ceil_div

VECTOR_PREFETCHED = 13
# What a tile loses at its start and end, in steps.
TILE_OVERHEAD = 4
_INPUT_TRANSFORM = 9
_OUTPUT_TRANSFORM = 8
# What a row of a plane costs, however few its channels. A group's rows lie far apart.
_PLANE_OVERHEAD = 16
_GROUPED_PLANE_OVERHEAD = 64
# On a large chip: a vector that one core writes and another reads, and a wait for all threads.
_VECTOR_BETWEEN_CORES = 100
_BARRIER = 4000


class WinogradWork(NamedTuple):
    """The sizes from which to estimate the time of Winograd's method.

    Channels and columns are those of one group. Taps before the last two axes are channels.
    """

    groups: int
    tiles: int
    planes: int
    channels: int
    columns: int

    def weights(self, machine: Machine) -> int:
        """The size of the transformed weights, in vectors."""
        return self.groups * self.planes * self.channels * ceil_div(self.columns, machine.lanes)

    def arithmetic(self, machine: Machine) -> tuple[int, int]:
        """The time of the products, and that of the transforms."""
        read, written = self._vectors(machine)
        rows = self.groups * self.tiles * self.planes
        overhead = _PLANE_OVERHEAD if self.groups == 1 else _GROUPED_PLANE_OVERHEAD
        transforms = read * _INPUT_TRANSFORM + written * _OUTPUT_TRANSFORM + overhead
        return rows * written * (self.channels + TILE_OVERHEAD), rows * transforms

    def fused(self, machine: Machine) -> float:
        """The time if each task takes its tiles through all stages, reading all the weights."""
        row_tiles = ceil_div(self.tiles, machine.multiplier().best_tile(self.columns).rows)
        share = ceil_div(row_tiles, machine.threads) / row_tiles
        products, transforms = (share * part for part in self.arithmetic(machine))
        return transforms + math.hypot(products, self.weights(machine) * VECTOR_PREFETCHED)

    def staged(self, machine: Machine) -> float:
        """The time if the threads share each stage, so that the planes pass between their cores."""
        products, transforms = self.arithmetic(machine)
        # Reading the weights overlaps the products, though never wholly.
        work = transforms + math.hypot(products, self.weights(machine) * VECTOR_PREFETCHED)
        passed = self.groups * self.tiles * self.planes * sum(self._vectors(machine))
        waiting = passed * _VECTOR_BETWEEN_CORES / machine.threads + 2 * _BARRIER
        return work / machine.threads + machine.remoteness * waiting

    def _vectors(self, machine: Machine) -> tuple[int, int]:
        return ceil_div(self.channels, machine.lanes), ceil_div(self.columns, machine.lanes)
