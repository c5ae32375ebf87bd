"""The loops over a block of tiles, for a multiplier whose registers are matrices.

Where `rows` finds no good way to load A in place, each tile is first gathered: its runs are laid
end to end, with zeros to make them up.
"""

from __future__ import annotations

from typing import NamedTuple

from recaffe.backends.cpu.instruction_sets.amx import SIDE, MatrixMultiplier
from recaffe.backends.cpu.instruction_sets.base import Tile
from recaffe.backends.cpu.kernels.launch import CACHE_LINE, Call, apart, ceil_div
from recaffe.backends.cpu.kernels.tile import NO_EPILOGUE, RUN_BYTES, Block
from recaffe.codegen.builder import Builder, Value
from recaffe.codegen.jit import Kernel

_ROW_BYTES = SIDE * 4
_LINE_BYTES = 2 * _ROW_BYTES
# The epilogue takes so many panels at once: enough for long rows, and few enough to stay in cache.
_PANELS_A_BATCH = 4
_C_STEP = _PANELS_A_BATCH * _LINE_BYTES
_BATCH_BYTES = 2 * SIDE * _C_STEP
_BYTES_AHEAD = 4096
# The registers: four of sums, then two of A and two of B.
_A, _B = 4, 6

# Weights of more bytes than this would only push A out of the first-level cache.
_MOST_KEPT_BYTES = 24 << 10


class InPlace(NamedTuple):
    """A register's rows are `pitch` bytes apart in A, and have so many `words`."""

    pitch: int
    words: int


def matrix_multiply_call(
    tile: Tile,
    block: Block,
    *,
    columns: int,
    a_step: int,
    panel_bytes: int,
    in_place: InPlace | None,
    epilogue: Call,
) -> tuple[Call, int]:
    """A kernel with the parameters of `multiply_kernel`, and the bytes that it needs at C.

    A register's row is 16 adjacent words of A, and the next 16 are 16 times `a_step` further on.
    """
    rows, panels = (block.rows, block.panels) if block.is_carried else (1, 1)
    tile_bytes = ceil_div(panels, _PANELS_A_BATCH) * _BATCH_BYTES
    c_bytes = ceil_div(rows, tile.rows) * tile_bytes
    most_steps = block.words // (in_place.words if in_place else SIDE) + block.runs
    pitch, words = in_place or (apart((most_steps + 1) * _ROW_BYTES), SIDE)
    tables_bytes = apart(16 * most_steps + 8 * block.runs + 8)
    keeps_b = ceil_div(columns, tile.width) * panel_bytes <= _MOST_KEPT_BYTES
    arguments = {
        "columns": columns,
        "a_step": a_step * SIDE,
        "panel_bytes": panel_bytes,
        "c_tile_step": tile_bytes * block.is_carried,
        "c_batch_step": _BATCH_BYTES * block.is_carried,
        "places_start": c_bytes,
        "gathered_start": c_bytes + tables_bytes,
        "pitch": pitch,
        "words": words,
        "epilogue": epilogue,
    }
    kernel = Kernel(matrix_multiply_kernel, (tile.multiplier, bool(in_place), keeps_b))
    return Call(kernel, arguments), c_bytes + tables_bytes + (0 if in_place else tile.rows * pitch)


def matrix_multiply_kernel(
    k: Builder, multiplier: MatrixMultiplier, in_place: bool, keeps_b: bool
) -> None:
    table, count, a, b, c, first_panel, last_panel, *rest = k.parameters(14)
    runs, runs_end, accumulate, first_row, first_column, task, _ = rest
    places = c + k.argument("places_start")
    lines = places + (runs_end - runs) // RUN_BYTES * 8 + 8
    words = k.argument("words")
    if in_place:
        steps = lines, _cut_runs(k, runs, runs_end, lines)
    else:
        steps = lines, _place_runs(k, runs, runs_end, places, lines)

    def multiply(left: list[Value], row: Value, rows: Value, panel: Value, sums: Value) -> None:
        operands = left, b + (panel - first_panel) * k.argument("panel_bytes"), sums
        for is_tall in k.either(rows > SIDE):
            for is_wide in k.either(k.argument("columns") > (panel * 2 + 1) * SIDE):
                shape = 1 + is_tall, 1 + is_wide
                _tile(k, multiplier, shape, operands, steps, accumulate, row.equals(0), keeps_b)

    with k.loop(0, count, 2 * SIDE) as row:
        rows = k.min(count - row, 2 * SIDE)
        with k.when(row.equals(0) | (rows < 2 * SIDE)):
            upper, lower = k.min(rows, SIDE), k.max(rows - SIDE, 1)
            heights = {0: upper, 1: upper, _A: upper, 2: lower, 3: lower, _A + 1: lower}
            multiplier.begin(k, heights | {_B: words, _B + 1: words}, {_A: words, _A + 1: words})
        if in_place:
            left = [a + k.word(table, row + half) for half in (0, SIDE)]
        else:
            left = [c + k.argument("gathered_start") + k.argument("pitch") * n for n in (0, SIDE)]
            _gather(k, table + row * 8, rows, a, runs, runs_end, places, left[0])
        tile = c + row // (2 * SIDE) * k.argument("c_tile_step")
        with k.loop(first_panel, last_panel, _PANELS_A_BATCH) as first:
            batch = tile + (first - first_panel) // _PANELS_A_BATCH * k.argument("c_batch_step")
            last = k.min(first + _PANELS_A_BATCH, last_panel)
            with k.loop(first, last) as panel:
                multiply(left, row, rows, panel, batch + (panel - first) * _LINE_BYTES)
            with k.when(first_row.differs(NO_EPILOGUE)):
                column = first * (2 * SIDE)
                columns = k.min(k.argument("columns"), last * (2 * SIDE)) - column
                where = first_row + row, rows, first_column + column, columns
                k.call(k.argument("epilogue"), batch, _C_STEP, *where, task)
    multiplier.end(k)


def _cut_runs(k: Builder, runs: Value, runs_end: Value, lines: Value) -> Value:
    """List each step's offsets in A, as it lies, and in B. Returns the end of the list."""
    entry = k.variable(lines)
    with (
        k.loop(runs, runs_end, RUN_BYTES) as run,
        k.loop(0, k.word(run, 2), k.argument("words")) as word,
    ):
        k.set_word(entry.get(), 0, k.word(run, 0) + word * 4)
        k.set_word(entry.get(), 1, k.word(run, 1) + word * _LINE_BYTES)
        entry.add(16)
    return entry.get()


def _place_runs(k: Builder, runs: Value, runs_end: Value, places: Value, lines: Value) -> Value:
    """List where each run goes in a gathered row, and each step's offsets in A and B.

    Returns the end of the second list. A run whose lines follow the last one's follows it in the
    row. Any other begins a new step.
    """
    place, next_line = k.variable(k.integer(0)), k.variable(k.integer(-1))
    entry = k.variable(lines)
    with k.loop(runs, runs_end, RUN_BYTES) as run:
        line, words, covered = k.word(run, 1), k.word(run, 2), (entry.get() - lines) * 4
        start = k.select(line.equals(next_line.get()), place.get(), covered)
        k.set_word(places, (run - runs) // RUN_BYTES, start)
        place.set(start + words * 4)
        next_line.set(line + words * _LINE_BYTES)
        with k.loop(covered, place.get(), _ROW_BYTES) as step:
            k.set_word(entry.get(), 0, step)
            k.set_word(entry.get(), 1, line + (step - start) * (_LINE_BYTES // 4))
            entry.add(16)
    k.set_word(lines, -1, -1)
    return entry.get()


def _gather(
    k: Builder,
    table: Value,
    rows: Value,
    a: Value,
    runs: Value,
    runs_end: Value,
    places: Value,
    gathered: Value,
) -> None:
    """Copy a tile's windows into dense rows.

    Runs are copied in order, as whole vectors, so each mends what the one before it overran.
    """
    words, place = k.vector("i32"), k.variable(places)
    with k.loop(runs, runs_end, RUN_BYTES) as run:
        size, start = k.word(run, 2) * 4, k.word(place.get(), 0)
        whole, end = size - size % _ROW_BYTES, start + size
        inside = k.lane_numbers("i32") < k.splat((size % _ROW_BYTES // 4).cast("trunc", "i32"))
        origin = a + k.word(run, 0)
        place.add(8)
        # Zeros must reach the end of the step, which only a run that began within one can miss.
        needs_zeros = (start % _ROW_BYTES).differs(0) & k.word(place.get(), 0).differs(end)
        with k.loop(0, rows) as row:
            source = k.variable(origin + k.word(table, row))
            target = gathered + row * k.argument("pitch") + start
            with k.loop(target, target + whole, _ROW_BYTES) as vector:
                k.store(k.load(words, source.get()), vector)
                source.add(k.argument("a_step"))
            with k.when(whole < size):
                k.store(k.select(inside, k.load(words, source.get()), 0), target, whole)
            with k.when(needs_zeros):
                k.store(k.constant(words, 0), target, size)


def _tile(
    k: Builder,
    multiplier: MatrixMultiplier,
    shape: tuple[int, int],
    operands: tuple[list[Value], Value, Value],
    steps: tuple[Value, Value],
    accumulate: Value,
    is_first: Value,
    keeps_b: bool,
) -> None:
    """Multiply one tile in the matrix registers.

    `shape` counts registers. The first tile to read a panel also fetches it from memory.
    """
    (high, wide), (a, b, c), pitch = shape, operands, k.argument("pitch")
    sums = {
        i * 2 + j: c + (i * SIDE * _C_STEP + j * _ROW_BYTES)
        for i in range(high)
        for j in range(wide)
    }
    for adding in k.either(accumulate.differs(0)):
        for register, place in sums.items():
            if adding:
                multiplier.load(k, register, place, _C_STEP)
            else:
                multiplier.zero(k, register)
    with k.loop(*steps, 16) as entry:
        offset, line = k.word(entry, 0), b + k.word(entry, 1)
        for i in range(high):
            multiplier.load(k, _A + i, a[i] + offset, pitch)
            for j in range(wide):
                if i == 0:
                    multiplier.load(k, _B + j, line + j * _ROW_BYTES, _LINE_BYTES, keeps_b)
                multiplier.multiply(k, i * 2 + j, _A + i, _B + j)
        with k.when(is_first):
            for distance in range(0, SIDE * _LINE_BYTES, CACHE_LINE):
                k.prefetch(line, _BYTES_AHEAD + distance, nearest=False)
    for register, place in sums.items():
        multiplier.store(k, register, place, _C_STEP)
