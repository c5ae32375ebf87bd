"""Dividing a product's rows and panels among tasks."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from recaffe.backends.cpu.instruction_sets.amx import MatrixMultiplier
from recaffe.backends.cpu.instruction_sets.base import Tile
from recaffe.backends.cpu.kernels.launch import CACHE_LINE, Machine, ceil_div, round_up

_MOST_ROWS_A_TASK = 1024
_ROWS_A_READING = 64
# In cycles, for a matrix multiplier: a word of a tile's depth multiplied, and gathered.
_MULTIPLY, _GATHER = 6, 8
# What a tile's vector costs besides its depth, and what a task does.
_VECTOR, _TASK = 6, 1500
# Fetching a cache line from beyond the second level, and what a large chip adds to that.
_LINE, _REMOTE_LINE = 10, 16
# The launches that add up the parts of a sum.
_ADDING = 20_000


class Product(NamedTuple):
    """The sizes of each group's product. A pass is the part of the depth that one call takes."""

    groups: int
    rows: int
    columns: int
    words: int
    passes: int
    # The bytes from one row of A to the next.
    pitch: int
    # Whether a matrix multiplier can do without gathering.
    in_place: bool


class Partition(NamedTuple):
    row_blocks: int
    panel_blocks: int
    # Whether neighbouring tasks, which one thread is likely to run, share panels and not rows.
    by_panels: bool = False
    # Whether a task takes each tile of rows through all its panels.
    rows_outer: bool = False


class OuterPartition(NamedTuple):
    """The blocks of a sum of outer products, and the parts into which its depth is cut."""

    row_blocks: int
    panel_blocks: int
    parts: int = 1


def reused_bytes(machine: Machine) -> int:
    """How much a task may reuse and still find in the second-level cache, beside what streams."""
    return machine.cache_bytes * 9 // 32


@functools.lru_cache(1024)
def partition(machine: Machine, tile: Tile, product: Product, tasks: int = 0) -> Partition:
    """Divide a product among tasks.

    Given `tasks`, each has about that share of the rows, with all their columns.
    """
    if not tasks and (isinstance(tile.multiplier, MatrixMultiplier) or machine.threads > 4):
        return _by_traffic(machine, tile, product)
    groups, rows, columns, words, passes, *_ = product
    tiles, panels = ceil_div(rows, tile.rows), ceil_div(columns, tile.width)
    rows_outer = panels * words * tile.line_bytes <= reused_bytes(machine) and tiles > 8
    cycles = groups * rows * panels * tile.vectors * (words * tile.multiplier.cost // 2 + 4)
    wanted = ceil_div(machine.tasks_for(cycles), groups)
    row_blocks = _least_row_blocks(machine, tile, product, rows_outer)
    # A thread that keeps its rows from layer to layer finds them in its own cache. But it reads
    # all the weights, and with few rows that takes longer than the arithmetic.
    by_panels = not rows_outer and columns > rows and rows < _ROWS_A_READING * machine.threads
    if tasks:
        row_blocks, panel_blocks = min(max(tasks, row_blocks), tiles), 1
    elif by_panels:
        panel_blocks = min(panels, ceil_div(wanted, row_blocks))
        if panel_blocks * row_blocks * groups < 2 * machine.threads:
            row_blocks = max(row_blocks, min(ceil_div(wanted, panel_blocks), ceil_div(tiles, 4)))
    else:
        shared = min(wanted, tiles // 2) if rows_outer else min(wanted // panels, tiles // 8)
        row_blocks = min(round_up(max(row_blocks, shared), min(wanted, machine.threads)), tiles)
        panel_blocks = min(panels, ceil_div(wanted, row_blocks))
    if passes > 1:
        panel_blocks = max(panel_blocks, ceil_div(panels, 4))
    return Partition(row_blocks, panel_blocks, by_panels, rows_outer)


def _least_row_blocks(machine: Machine, tile: Tile, product: Product, rows_outer: bool) -> int:
    """The fewest blocks into which to cut the rows.

    Unless rows are outermost, a task's rows must stay in the cache from panel to panel.
    """
    row_bytes = max(min(product.pitch, product.words * 4 // product.passes), 4)
    most_rows = _MOST_ROWS_A_TASK if rows_outer else min(reused_bytes(machine) // row_bytes, 384)
    return ceil_div(ceil_div(product.rows, tile.rows), max(most_rows // tile.rows, 8))


def _by_traffic(machine: Machine, tile: Tile, product: Product) -> Partition:
    """The partition whose arithmetic and fetching together take least time.

    With many threads or a fast multiplier, fetching operands can outlast multiplying them.
    """
    groups, rows, columns, words, passes, pitch, in_place = product
    tiles, panels = ceil_div(rows, tile.rows), ceil_div(columns, tile.width)
    is_matrix, panel_bytes = isinstance(tile.multiplier, MatrixMultiplier), words * tile.line_bytes
    vectors, line = tile.rows * tile.vectors, _LINE + _REMOTE_LINE * machine.remoteness
    a_tile = vectors * (_VECTOR + words * tile.multiplier.cost / 2)
    most_panels, gathering = 4 if passes > 1 else panels, 0
    if is_matrix:
        a_tile, gathering = vectors * _VECTOR + words * _MULTIPLY, words * _GATHER * (not in_place)
        most_panels = max(machine.cache_bytes // 2 * passes // max(panel_bytes, 1), 1)
    threads = min(machine.tasks_for(groups * tiles * panels * a_tile), machine.threads)

    def choice(panel_blocks: int, rounds: int) -> tuple[float, Partition]:
        wide = ceil_div(panels, panel_blocks)
        rows_outer = wide * panel_bytes <= reused_bytes(machine) and tiles > 8
        least = _least_row_blocks(machine, tile, product, passes == 1 and (rows_outer or is_matrix))
        sharers = max(threads // (groups * panel_blocks), 1)
        row_blocks = min(round_up(max(sharers * rounds, least), sharers), tiles)
        high = ceil_div(tiles, row_blocks)
        own = ceil_div(groups * row_blocks * panel_blocks, threads)
        # A thread that has all the columns of its rows probably wrote most of those rows itself.
        row_lines = min(pitch, words * 4) / CACHE_LINE * (1 if panel_blocks > 1 else 0.5)
        task = high * (wide * a_tile + gathering + tile.rows * row_lines * line) + _TASK
        fetched = wide * panel_bytes / CACHE_LINE * line * ceil_div(groups * panel_blocks, threads)
        # Some thread is always late, by a part of its last task.
        cycles = task * (own + 0.2 * (threads > 1)) + fetched
        return cycles, Partition(row_blocks, panel_blocks, panel_blocks > 1, rows_outer)

    counts = {ceil_div(panels, wide) for wide in range(1, min(panels, most_panels) + 1)}
    return min(choice(count, rounds) for count in counts for rounds in (1, 2, 4, 8))[1]


@functools.lru_cache(1024)
def outer_partition(
    machine: Machine, tile: Tile, product: Product, least: OuterPartition, strips: int
) -> OuterPartition:
    """Divide a sum of outer products among tasks, more finely than `least`.

    Its rows can be cut into `strips` at most.
    """
    groups, rows, columns, words, *_ = product
    panels, depth = ceil_div(columns, tile.width), words * tile.multiplier.per_word
    wanted = machine.tasks_for(groups * depth * rows * panels * tile.vectors // 2)
    if machine.threads > 4 and wanted >= machine.threads:
        return _outer_by_traffic(machine, tile, product, least, strips)
    wanted, (row_blocks, panel_blocks, _) = min(wanted, 4 * machine.threads), least

    def shortfall(parts: int) -> int:
        return ceil_div(wanted, groups * row_blocks * panel_blocks * parts)

    # A part must be worth the writing and adding of its result.
    parts = min(shortfall(1), max(depth // 1024, 1))
    panel_blocks = min(panel_blocks * shortfall(parts), panels)
    return OuterPartition(min(row_blocks * shortfall(parts), strips), panel_blocks, parts)


def _outer_by_traffic(
    machine: Machine, tile: Tile, product: Product, least: OuterPartition, strips: int
) -> OuterPartition:
    """As `_by_traffic`. Each task fetches both its operands, so large square blocks cost least."""
    groups, rows, columns, words, *_ = product
    panels, line = ceil_div(columns, tile.width), _LINE + _REMOTE_LINE * machine.remoteness

    def cycles(choice: OuterPartition) -> float:
        high = ceil_div(strips, choice.row_blocks) * rows / strips
        wide = ceil_div(panels, choice.panel_blocks) * columns / panels
        a_word = high * wide / tile.lanes * tile.multiplier.cost / 2
        a_word += (high + wide) * 4 / CACHE_LINE * line
        result = high * wide * 4 / CACHE_LINE * line * (3 if choice.parts > 1 else 1)
        own = ceil_div(groups * math.prod(choice), machine.threads)
        task = words / choice.parts * a_word + result + _TASK
        return task * (own + 0.2) + _ADDING * (choice.parts > 1)

    factors = 1, 2, 4, 8, 16
    choices = {
        OuterPartition(min(least.row_blocks * a, strips), min(least.panel_blocks * b, panels), c)
        for a, b, c in itertools.product(factors, factors, (*factors, 32, 64))
        if c == 1 or words // c >= 128
    }
    return min(sorted(choices), key=cycles)
