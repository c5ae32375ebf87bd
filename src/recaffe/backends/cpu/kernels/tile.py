"""The register tile under every convolution and product, and the loops over a block of tiles.

C = A B. Each element of A is broadcast from wherever it lies: its address is that of its row plus
an offset along the depth, and the depth is a list of evenly spaced runs. So a window is read in
place, with no im2col. B is in panels of a few vectors, with one line for each word of the depth.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from recaffe.backends.cpu.instruction_sets.base import Multiplier, Tile
from recaffe.backends.cpu.kernels.launch import CACHE_LINE, Call, ceil_div
from recaffe.codegen.builder import Builder, Value, Variable
from recaffe.codegen.jit import Kernel
from recaffe.graph.ops import Shape

# A run is three words: its offset in A, its offset in a panel of B, and its number of steps.
RUN_BYTES = 24
# In place of a first row: leave the results in C.
NO_EPILOGUE = -1
_MOST_UNROLLED = 8


class Block(NamedTuple):
    """The most that one call multiplies."""

    rows: int
    panels: int
    runs: int
    words: int
    # Whether the depth takes several calls, which carry the sums from one to the next.
    is_carried: bool


def tile_kernel(
    k: Builder, multiplier: Multiplier, rows: int, vectors: int, line_bytes: int, unrollings: Shape
) -> None:
    """Multiply one tile in registers, and store it or add it to C.

    Each step prefetches one address: from `ahead`, plus word `ahead_word` of the run.
    """
    table, a, b, c, runs, runs_end, accumulate, ahead, ahead_step, ahead_word = k.parameters(10)
    size, line_type = k.lanes * 4, k.vector("float" if multiplier.per_word == 1 else "i32")
    totals = multiplier.new_totals(k, rows, vectors)
    starts = [k.word(table, row) for row in range(rows)]

    with k.loop(runs, runs_end, RUN_BYTES) as run:
        offset, first = Variable(a + k.word(run, 0)), b + k.word(run, 1)
        wanted, steps = Variable(ahead + k.word(run, ahead_word)), k.word(run, 2)
        for words in unrollings:
            last = first + (steps - steps % words) * line_bytes
            with k.loop(first, last, words * line_bytes) as line:
                addresses = [start + offset.get() for start in starts]
                if vectors == 1 and words == _MOST_UNROLLED:
                    # Intel splits a multiply-add in two if its address has an index.
                    addresses = [*map(k.opaque, addresses)]
                for word in range(0, words, multiplier.words_a_step):
                    lines = [
                        [k.load(line_type, line, n * line_bytes + v * size) for v in range(vectors)]
                        for n in range(word, min(word + multiplier.words_a_step, words))
                    ]
                    multiplier.step(k, totals, [at + word * 4 for at in addresses], lines)
                    for _ in lines:
                        k.prefetch(wanted.get(), nearest=False)
                        wanted.add(ahead_step)
                offset.set(k.opaque(offset.get() + k.argument("a_step") * words))
            first, steps = last, steps % words

    c_step, results = k.late_argument("c_step"), multiplier.results(k, totals)[:rows]
    for adding in k.either(accumulate.differs(0)):
        for number, row in enumerate(results):
            place = c + c_step * number
            for v, total in enumerate(row):
                value = total + k.load(total.type, place, v * size) if adding else total
                k.store(value, place, v * size)


def multiply_call(
    tile: Tile,
    *,
    row_counts: Iterable[int],
    columns: int,
    a_step: int,
    panel_bytes: int,
    c_steps: tuple[int, int, int],
    epilogue: Call | None = None,
    rows_outer: bool = False,
    a_ahead_step: int = 0,
    batch: int = 0,
    run_lengths: Collection[int] = (),
) -> Call:
    """A kernel for blocks with so many rows; others are rounded up to whole tiles.

    `c_steps` are the bytes between C's rows, its tiles of rows, and its panels. With `rows_outer`,
    the next tile's rows are prefetched, `a_ahead_step` bytes a line. Otherwise the next panel is.
    With a `batch`, C holds only so many tiles of the inner loop, and the epilogue takes them all.
    """
    panels = ceil_div(columns, tile.width)
    last_vectors = ceil_div(columns - (panels - 1) * tile.width, tile.lanes)
    heights = {count % tile.rows or tile.rows for count in row_counts} | {tile.rows}
    steps = {"a_step": a_step, "c_step": c_steps[0]}
    loop = tile.line_bytes, _unrollings(tile, run_lengths) if a_step == 4 else (1,)
    calls = {
        (rows, vectors): Call(Kernel(tile_kernel, (tile.multiplier, rows, vectors, *loop)), steps)
        for rows in heights
        for vectors in {tile.vectors, last_vectors}
    }
    fitting = [min(h for h in heights if h > rows) for rows in range(tile.rows)]
    arguments: dict[str, Any] = {
        "tiles": [calls[rows, n] for n in (tile.vectors, last_vectors) for rows in fitting],
        "tile_rows": tile.rows,
        "width": tile.width,
        "panels": panels,
        "columns": columns,
        "panel_bytes": panel_bytes,
        "c_step": c_steps[0],
        "c_tile_step": c_steps[1],
        "c_panel_step": c_steps[2],
        "batch": batch or 1,
        "reuses_c": int(batch > 0),
        "epilogue": epilogue or 0,
        "a_ahead_step": min(a_ahead_step, CACHE_LINE),
    }
    return Call(Kernel(multiply_kernel, (rows_outer,)), arguments)


def _unrollings(tile: Tile, run_lengths: Collection[int]) -> Shape:
    """The words that a turn takes, in the loop over a run and in any loop over what is left."""
    # In a short run or a small tile, the loop's own instructions would hold up the products.
    if len(run_lengths) == 1 and 1 < min(run_lengths) < _MOST_UNROLLED:
        return (*run_lengths,)
    multiplier = tile.multiplier
    words = (
        4 if multiplier.registers == 16 and multiplier.per_word == 1 else multiplier.words_a_step
    )
    if tile.vectors == 1 and multiplier.registers == 32:
        words = _MOST_UNROLLED
    is_whole = run_lengths and not any(length % words for length in run_lengths)
    return (words,) if is_whole or words == 1 else (words, 1)


def multiply_kernel(k: Builder, rows_outer: bool) -> None:
    """Multiply a block tile by tile, and hand the results to the epilogue.

    `table` has each row's offset from `a`, and a tile of spare entries that can be read. `b` and
    `c` are at the first panel. `first_row` and `first_column` tell the epilogue where the block's
    first row and the column of panel 0 belong. `prefetches`, unless it is 0, lists what the first
    tiles prefetch instead: their number, then each one's address and step.
    """
    table, count, a, b, c, first_panel, last_panel, *rest = k.parameters(14)
    runs, runs_end, accumulate, first_row, first_column, task, prefetches = rest
    next_prefetch, prefetches_left = k.variable(prefetches + 8), k.variable(k.integer(0))
    with k.when(prefetches.differs(0)):
        prefetches_left.set(k.word(prefetches, 0))
    height, width = k.argument("tile_rows"), k.argument("width")
    tiles = (count + height - 1) // height
    share = k.min((width * 4 + tiles - 1) // tiles, CACHE_LINE)
    ranges = [(k.integer(0), tiles), (first_panel, last_panel)][:: 1 if rows_outer else -1]

    def multiply(tile: Value, panel: Value, place: Value) -> None:
        row = tile * height
        rows, lines = (
            k.min(count - row, height),
            b + (panel - first_panel) * k.argument("panel_bytes"),
        )
        if rows_outer:
            ahead, ahead_step = a + k.word(table, row + rows), k.argument("a_ahead_step")
        else:
            # Each tile fetches its share of every run.
            ahead = lines + k.argument("panel_bytes") + tile * share * k.word(runs, 2)
            ahead_step = share
        wanted = [k.variable(ahead), k.variable(ahead_step)]
        with k.when(prefetches_left.get() > 0):
            for index, variable in enumerate(wanted):
                variable.set(k.word(next_prefetch.get(), index))
            next_prefetch.add(16)
            prefetches_left.add(-1)
        variant = k.select((panel + 1).equals(k.argument("panels")), height, 0) + rows - 1
        kernel = k.word(k.argument("tiles"), variant)
        prefetch = wanted[0].get(), wanted[1].get(), int(not rows_outer)
        k.call(kernel, table + row * 8, a, lines, place, runs, runs_end, accumulate, *prefetch)

    with k.loop(*ranges[0]) as outer, k.loop(*ranges[1], k.argument("batch")) as first:
        last = k.min(first + k.argument("batch"), ranges[1][1])
        spans = [(outer, outer + 1), (first, last)][:: 1 if rows_outer else -1]
        (top, bottom), (left, right) = spans
        steps = k.argument("c_tile_step"), k.argument("c_panel_step")
        own = top * steps[0] + (left - first_panel) * steps[1]
        corner = c + k.select(k.argument("reuses_c").differs(0), 0, own)
        with k.loop(first, last) as inner:
            tile, panel = (outer, inner) if rows_outer else (inner, outer)
            multiply(tile, panel, corner + (inner - first) * steps[rows_outer])
        with k.when(first_row.differs(NO_EPILOGUE)):
            rows = k.min(count, bottom * height) - top * height
            columns = k.min(k.argument("columns"), right * width) - left * width
            where = first_row + top * height, rows, first_column + left * width, columns
            k.call(k.argument("epilogue"), corner, k.argument("c_step"), *where, task)
