"""A sum of outer products: both operands have the depth outermost, as in a weight gradient.

Each task copies a stretch of both into panels in its cache, and multiplies them there. When the
result is too small to share out, the depth is split and the parts are added in order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from recaffe.backends.cpu.instruction_sets.amx import MatrixMultiplier
from recaffe.backends.cpu.instruction_sets.base import Tile
from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.block import block_call
from recaffe.backends.cpu.kernels.contraction import share
from recaffe.backends.cpu.kernels.elementwise import map_launch
from recaffe.backends.cpu.kernels.epilogue import Epilogue
from recaffe.backends.cpu.kernels.launch import (
    Call,
    Launch,
    Machine,
    NewScratch,
    apart,
    ceil_div,
    round_up,
)
from recaffe.backends.cpu.kernels.packing import per_word
from recaffe.backends.cpu.kernels.partition import OuterPartition, Product, outer_partition
from recaffe.backends.cpu.kernels.reduction import sum_launches
from recaffe.backends.cpu.kernels.tile import NO_EPILOGUE, RUN_BYTES, Block
from recaffe.codegen.access import Access, read, transpose
from recaffe.codegen.builder import Builder, Value
from recaffe.codegen.jit import Kernel
from recaffe.graph.scalar import COPY
from recaffe.graph.views import View, merge_axes

_BLOCK_ELEMENTS = 64 << 10
_PACKED_BYTES = 256 << 10
# A panel should stay in the first-level cache while the tiles of rows pass it.
_MOST_LINES, _PANEL_BYTES = 256, 32 << 10
_PIXELS_AHEAD = 6
# A is read where it lies if its runs are so long, and its pixels no more bytes apart than this.
_LEAST_RUN, _MOST_PITCH = 8, 256


class Factor(NamedTuple):
    """One operand of a sum of outer products.

    At each place in `depth`, `length` adjacent elements from each of `offsets` further on.
    """

    depth: View
    offsets: Sequence[int]
    length: int
    group_step: int = 0


def outer_launches(
    machine: Machine,
    a: Factor,
    b: Factor,
    groups: int,
    dtype: str,
    epilogue: Epilogue,
    new_scratch: NewScratch,
    name: str,
) -> list[Launch]:
    """Sum the outer products of `a` and `b` over their depth.

    The result is (groups, ...rows of `a`, columns of `b`). `b` has one offset, which is 0.
    """
    lanes, columns = machine.lanes, b.length
    tile = machine.multiplier(dtype).best_tile(columns)
    rows, panels, depth = len(a.offsets) * a.length, ceil_div(columns, tile.width), a.depth.size
    # A strip is as many rows as one vector holds: its offset, and its first row.
    strips = [
        ((offset + first) * a.depth.item_size, number * a.length + first)
        for number, offset in enumerate(a.offsets)
        for first in range(0, a.length, lanes)
    ]
    block_rows = min(rows, max(_BLOCK_ELEMENTS // columns, 240 if depth > 64 else 48))
    block_panels = min(max(_BLOCK_ELEMENTS // max(block_rows, 48) // tile.width, 1), panels)
    row_blocks = min(ceil_div(rows, block_rows), len(strips))
    panel_blocks = ceil_div(panels, block_panels)
    least = OuterPartition(row_blocks, panel_blocks)
    sizes = Product(groups, rows, columns, ceil_div(depth, per_word(dtype)), 1, 0, False)
    row_blocks, panel_blocks, parts = outer_partition(machine, tile, sizes, least, len(strips))
    # Sums that run on and on lose digits.
    parts = max(parts, min(depth >> 17, 64))

    views = [a.depth, b.depth]
    loops = merge_axes(a.depth.shape, [view.strides for view in views])
    run_length, (a_pitch, _) = loops[-1] if loops else (1, (0, 0))
    is_float = a.depth.dtype == dtype == "float32"
    in_place = is_float and run_length >= _LEAST_RUN and 0 < a_pitch * 4 <= _MOST_PITCH
    block_strips, block_panels = ceil_div(len(strips), row_blocks), ceil_div(panels, panel_blocks)
    line_bytes = (0 if in_place else block_strips * lanes * 4) + block_panels * tile.line_bytes
    words = ceil_div(ceil_div(depth, parts), per_word(dtype))
    most = min(max(_PACKED_BYTES // line_bytes, 32), _PANEL_BYTES // tile.line_bytes, _MOST_LINES)
    lines = round_up(ceil_div(words, ceil_div(words, most)), _lines_at_once(tile))
    strip_bytes, panel_bytes = apart(lines * lanes * 4), apart(lines * tile.line_bytes)
    padded_rows = round_up(block_strips * lanes, tile.rows)

    partial = new_scratch((parts, *epilogue.shape)) if parts > 1 else None
    edges = [first for _, first in strips] + [rows]
    cuts = [edges[len(strips) * block // row_blocks] for block in range(row_blocks + 1)]
    multiply, c_bytes = block_call(
        tile,
        Block(padded_rows, block_panels, runs=1, words=lines, is_carried=words > lines),
        Epilogue.into(partial) if partial else epilogue,
        row_counts={high - low for low, high in itertools.pairwise(cuts)},
        columns=columns,
        a_step=(a_pitch if in_place else lanes) * 4,
        panel_bytes=panel_bytes,
        # With little depth the time goes on the result, which is best written row by row.
        rows_outer=words <= 64,
    )
    b_start = c_bytes + block_strips * strip_bytes
    table_start = b_start + block_panels * panel_bytes
    places_start = table_start + (padded_rows + tile.rows) * 8
    arguments = {
        "multiply": multiply,
        "a": a.depth,
        "b": b.depth,
        "a_group_step": a.group_step * a.depth.item_size,
        "b_group_step": b.group_step * b.depth.item_size,
        "loops": walk.loop_table(loops, views),
        "strip_offsets": [offset for offset, _ in strips],
        "strip_rows": edges,
        "strips": len(strips),
        "rows": rows,
        "columns": columns,
        "panels": panels,
        "depth": depth,
        "stretch": lines * per_word(dtype),
        "groups": groups,
        "parts": parts,
        "row_blocks": row_blocks,
        "panel_blocks": panel_blocks,
        "strip_bytes": strip_bytes,
        "panel_bytes": panel_bytes,
        "a_start": c_bytes,
        "b_start": b_start,
        "table_start": table_start,
        "places_start": places_start,
    }
    kernel = Kernel(outer_kernel, (tile, a.depth.dtype, b.depth.dtype, in_place))
    scratch_bytes = (
        places_start + (max(lines, line_bytes // 16, block_strips) * per_word(dtype) + 4) * 16
    )
    tasks = math.prod((parts, groups, row_blocks, panel_blocks))
    launches = [Launch(Call(kernel, arguments), tasks, name, scratch_bytes)]
    if partial:
        is_plain = epilogue.expression == COPY and epilogue.outputs[0].dtype == "float32"
        total = epilogue.outputs[0] if is_plain else new_scratch(epilogue.shape)
        launches += sum_launches(machine, partial, total, new_scratch)
        if not is_plain:
            operands = [total, *epilogue.operands]
            launches.append(map_launch(machine, epilogue.expression, operands, epilogue.outputs))
    return [launch._replace(name=name) for launch in launches]


def _lines_at_once(tile: Tile) -> int:
    """How many lines a step of the tile takes.

    A matrix multiplier reads squares of words, whose rows run along the depth.
    """
    return tile.lanes if isinstance(tile.multiplier, MatrixMultiplier) else 1


def outer_kernel(k: Builder, tile: Tile, a_type: str, b_type: str, in_place: bool) -> None:
    task, scratch = k.parameters(2)
    vectors, square = tile.vectors, _lines_at_once(tile)
    indices = []
    for count in map(k.argument, ("row_blocks", "panel_blocks", "groups")):
        indices.append(task % count)
        task = task // count
    (row_block, panel_block, group), part = indices, task
    first_strip, last_strip = share(row_block, k.argument("row_blocks"), k.argument("strips"))
    first_panel, last_panel = share(panel_block, k.argument("panel_blocks"), k.argument("panels"))
    first, last = share(part, k.argument("parts"), k.argument("depth"))
    a, b, table, places = (
        scratch + k.argument(f"{n}_start") for n in ("a", "b", "table", "places")
    )
    size, pack = k.lanes * 4, tile.multiplier.per_word

    first_row = k.word(k.argument("strip_rows"), first_strip)
    count = k.word(k.argument("strip_rows"), last_strip) - first_row
    with k.loop(first_strip, last_strip) as strip:
        low, high = (k.word(k.argument("strip_rows"), strip + end) for end in (0, 1))
        with k.loop(low, high) as row:
            offset = (strip - first_strip) * k.argument("strip_bytes")
            offset = k.word(k.argument("strip_offsets"), strip) if in_place else offset
            k.set_word(table, row - first_row, offset + (row - low) * 4 * square)
    with k.loop(0, tile.rows) as spare:
        k.set_word(table, count + spare, 0)

    with k.loop(first, last, k.argument("stretch")) as start:
        stop = k.min(start + k.argument("stretch"), last)
        entry = k.variable(places)
        starts = [k.argument(n) + group * k.argument(f"{n}_group_step") for n in "ab"]
        with walk.rows(k, k.argument("loops"), start, stop, starts) as addresses:
            for index, address in enumerate(addresses):
                # The second copy is for the last word, if it is half empty.
                k.set_word(entry.get(), index, address)
                k.set_word(entry.get(), index + 2, address)
            entry.add(16)
        lines = (stop - start + pack - 1) // pack
        ahead = [k.word(k.argument("loops"), 2 + index) * _PIXELS_AHEAD for index in (0, 1)]

        with k.loop(0, lines) as line:
            is_whole = (line + 1) * pack <= stop - start
            sources = [
                [k.word(places, (line * pack + i) * 2 + f) for i in range(pack)] for f in (0, 1)
            ]
            with k.loop(first_strip, first_strip if in_place else last_strip) as strip:
                offset = k.word(k.argument("strip_offsets"), strip)
                word = _words(k, a_type, [s + offset for s in sources[0]], is_whole, ahead[0])
                k.store(word, a + (strip - first_strip) * k.argument("strip_bytes"), line * size)
            with k.loop(first_panel, last_panel) as panel:
                target = (
                    b + (panel - first_panel) * k.argument("panel_bytes") + line * (vectors * size)
                )
                for vector in range(vectors):
                    offset = (panel * vectors + vector) * (k.lanes * Access(b_type).size)
                    word = _words(k, b_type, [s + offset for s in sources[1]], is_whole, ahead[1])
                    k.store(word, target, vector * size)

        if square > 1:
            _as_squares(k, lines, a, last_strip - first_strip, b, last_panel - first_panel, vectors)

        # While these are multiplied, the next stretch is fetched, a column of cache lines a tile.
        prefetches, next_prefetch = places, k.variable(places + 8)
        with walk.rows(k, k.argument("loops"), stop, k.min(stop + 1, last), starts) as following:
            steps = [k.word(k.argument("loops"), 2 + index) for index in (0, 1)]

            def add_prefetch(factor: int, offset: Value) -> None:
                for half in range(pack):
                    k.set_word(
                        next_prefetch.get(),
                        0,
                        following[factor] + offset + steps[factor] * lines * half,
                    )
                    k.set_word(next_prefetch.get(), 1, steps[factor])
                    next_prefetch.add(16)

            span = vectors * k.lanes * Access(b_type).size
            with k.loop(first_panel * span, last_panel * span, 64) as offset:
                add_prefetch(1, offset)
            with k.loop(first_strip, last_strip, 64 // (k.lanes * Access(a_type).size)) as strip:
                add_prefetch(0, k.word(k.argument("strip_offsets"), strip))
        k.set_word(prefetches, 0, (next_prefetch.get() - prefetches) // 16)

        # Read in place, the strips leave their room to the runs, whose offsets are addresses.
        runs = a if in_place else k.stack(RUN_BYTES)
        run, done = k.variable(runs), k.variable(k.integer(0))

        def add_run(offset: Value, steps: Value) -> None:
            for index, number in enumerate((offset, done.get() * tile.line_bytes, steps)):
                k.set_word(run.get(), index, number)
            run.add(RUN_BYTES)
            done.add(steps)

        if in_place:
            with walk.runs(k, k.argument("loops"), start, stop, starts) as (firsts, _, length):
                add_run(firsts[0], length)
        else:
            add_run(k.integer(0), lines)
        place = (part * k.argument("groups") + group) * k.argument("rows") + first_row
        block = (
            table,
            count,
            0 if in_place else a,
            b,
            scratch,
            first_panel,
            last_panel,
            runs,
            run.get(),
        )
        epilogue_row = k.select(stop.equals(last), place, NO_EPILOGUE)
        k.call(k.argument("multiply"), *block, start - first, epilogue_row, 0, 0, prefetches)


def _as_squares(
    k: Builder, lines: Value, a: Value, strips: Value, b: Value, panels: Value, vectors: int
) -> None:
    """Transpose each square of the strips, and fill up the panels' last square with zeros."""
    size, end = k.lanes * 4, (lines + k.lanes - 1) // k.lanes * k.lanes
    with k.loop(0, strips) as strip, k.loop(0, end, k.lanes) as line:
        corner = a + strip * k.argument("strip_bytes") + line * size
        rows = [k.load(k.vector("i32"), corner, n * size) for n in range(k.lanes)]
        for number, row in enumerate(transpose(k, rows)):
            k.store(row, corner, number * size)
    with k.loop(0, panels) as panel, k.loop(lines * vectors, end * vectors) as vector:
        k.store(k.floats(0), b + panel * k.argument("panel_bytes"), vector * size)


def _words(k: Builder, dtype: str, sources: list[Value], is_whole: Value, ahead: Value) -> Value:
    """A vector of float32s from one source, or of pairs of bfloat16s from two."""
    for source in sources:
        k.prefetch(source, ahead, nearest=False)
    if len(sources) == 1:
        return read(k, Access(dtype), sources[0])
    low, high = (k.load(k.vector("i16"), source).cast("zext", "i32") for source in sources)
    return low | k.select(is_whole, high << 16, 0)
