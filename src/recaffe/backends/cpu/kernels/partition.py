"""Dividing a product's rows and panels among tasks."""

from __future__ import annotations

import functools
from typing import NamedTuple

from recaffe.backends.cpu.instruction_sets.amx import MatrixMultiplier
from recaffe.backends.cpu.instruction_sets.base import Tile
from recaffe.backends.cpu.kernels.launch import Machine, ceil_div, round_up

_MOST_ROWS_A_TASK = 1024
_ROWS_A_READING = 64
# For a matrix multiplier, in cycles: a word of depth gathered for a tile, fetched for a panel, and
# multiplied in a tile; and what a tile and a task cost besides.
_GATHER, _FETCH, _MULTIPLY, _TILE, _TASK = 8, 16, 6, 400, 1500


class Product(NamedTuple):
    """The sizes of each group's product. A pass is the part of the depth that one call takes."""

    groups: int
    rows: int
    columns: int
    words: int
    passes: int
    # The bytes from one row of A to the next.
    pitch: int


class Partition(NamedTuple):
    row_blocks: int
    panel_blocks: int
    # Whether neighbouring tasks, which one thread is likely to run, share panels and not rows.
    by_panels: bool = False
    # Whether a task takes each tile of rows through all its panels.
    rows_outer: bool = False


def reused_bytes(machine: Machine) -> int:
    """What a task reuses should stay in the second-level cache, beside what streams through."""
    return machine.cache_bytes * 9 // 32


@functools.lru_cache(1024)
def partition(machine: Machine, tile: Tile, product: Product, tasks: int = 0) -> Partition:
    """Given `tasks`, each has about that share of the rows, with all their columns."""
    if isinstance(tile.multiplier, MatrixMultiplier) and not tasks:
        return _for_matrices(machine, tile, product)
    groups, rows, columns, words, passes, pitch = product
    tiles, panels = ceil_div(rows, tile.rows), ceil_div(columns, tile.width)
    rows_outer = panels * words * tile.line_bytes <= reused_bytes(machine) and tiles > 8
    row_bytes = max(min(pitch, words * 4 // passes), 4)
    most_rows = _MOST_ROWS_A_TASK if rows_outer else min(reused_bytes(machine) // row_bytes, 384)
    cycles = groups * rows * panels * tile.vectors * (words * tile.multiplier.cost // 2 + 4)
    wanted = ceil_div(machine.tasks_for(cycles), groups)
    row_blocks = ceil_div(tiles, max(most_rows // tile.rows, 8))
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


def _for_matrices(machine: Machine, tile: Tile, product: Product) -> Partition:
    """Each task gathers its rows and fetches its panels, which can cost more than multiplying."""
    groups, rows, columns, words, passes, _ = product
    tiles, panels = ceil_div(rows, tile.rows), ceil_div(columns, tile.width)
    most_panels = max(machine.cache_bytes // 2 // max(words // passes * tile.line_bytes, 1), 1)
    least_blocks = ceil_div(rows, _MOST_ROWS_A_TASK // (4 if passes > 1 else 1))

    def cycles(choice: Partition) -> float:
        high, wide = ceil_div(tiles, choice.row_blocks), ceil_div(panels, choice.panel_blocks)
        task = words * (high * _GATHER + wide * _FETCH + high * wide * _MULTIPLY)
        task += high * wide * _TILE + _TASK
        rounds = ceil_div(groups * choice.row_blocks * choice.panel_blocks, machine.threads)
        # Some thread is always late, by a part of its last task.
        return task * (rounds + 0.2 * (machine.threads > 1))

    counts = {ceil_div(panels, wide) for wide in range(1, min(panels, most_panels) + 1)}
    choices = [
        Partition(min(max(machine.threads * rounds // (groups * n), least_blocks), tiles), n)
        for n in sorted(counts)
        for rounds in (1, 2, 4, 8)
    ]
    best = min(choices, key=cycles)
    return best._replace(by_panels=columns // best.panel_blocks > rows // best.row_blocks)
