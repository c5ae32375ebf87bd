"""A product whose A is read in place and whose B is already in panels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.backends.cpu.instruction_sets.amx import MatrixMultiplier
from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.block import block_call
from recaffe.backends.cpu.kernels.epilogue import Epilogue
from recaffe.backends.cpu.kernels.launch import Call, Launch, Machine, ceil_div
from recaffe.backends.cpu.kernels.matrix_tile import InPlace
from recaffe.backends.cpu.kernels.partition import Product, partition, reused_bytes
from recaffe.backends.cpu.kernels.rows import Rows, Run, spacing
from recaffe.backends.cpu.kernels.tile import NO_EPILOGUE, RUN_BYTES, Block
from recaffe.codegen.builder import Builder, Value
from recaffe.codegen.jit import Kernel
from recaffe.graph.views import View, merge_axes

# A matrix multiplier takes the depth whole, unless a tile of A and a panel would leave the cache.
_MOST_GATHERED_WORDS = 2048


def contraction_launch(
    machine: Machine, a: Rows, panels: View, epilogue: Epilogue, name: str, tasks: int = 0
) -> Launch:
    """Multiply A by packed panels, and apply the epilogue.

    `panels` is (groups, panels, ..., width), and the epilogue's columns are its last axis. Given
    `tasks`, each has about that share of the rows, with all their columns.
    """
    groups, panel_count, *_, width = panels.shape
    tile = machine.multiplier(a.starts.dtype).tile(width // machine.lanes)
    columns = epilogue.shape[-1] // groups
    starts, rows, grid, words = spacing(tile.multiplier, a, panels, columns)
    depth, most_words = sum(run.steps for run in a.runs), reused_bytes(machine) // tile.line_bytes
    if isinstance(tile.multiplier, MatrixMultiplier):
        most_words = _MOST_GATHERED_WORDS
    chunks = _chunks(a.runs, depth, most_words)
    loops = merge_axes(starts.shape, [starts.strides])
    pitch = loops[-1][1][0] * a.starts.item_size if loops else 0

    product = Product(groups, rows, columns, depth, len(chunks), pitch, words > 0)
    row_blocks, panel_blocks, by_panels, rows_outer = partition(machine, tile, product, tasks)
    tiles = ceil_div(rows, tile.rows)
    block = Block(
        rows=ceil_div(tiles, row_blocks) * tile.rows,
        panels=ceil_div(panel_count, panel_blocks),
        runs=max(map(len, chunks)),
        words=max(sum(run.steps for run in runs) for runs in chunks),
        is_carried=len(chunks) > 1,
    )
    multiply, c_bytes = block_call(
        tile,
        block,
        epilogue,
        row_counts=[rows],
        columns=columns,
        a_step=a.step,
        panel_bytes=panels.strides[1] * 4,
        rows_outer=rows_outer,
        a_ahead_step=ceil_div(tile.rows * pitch, a.runs[0].steps if a.runs else 1),
        in_place=InPlace(pitch, words) if words else None,
        grid=grid,
        run_lengths={run.steps for run in a.runs},
    )
    arguments = {
        "multiply": multiply,
        "a": a.starts,
        "a_group_step": a.group_step,
        "b": panels,
        "b_group_step": panels.strides[0] * 4,
        "panel_bytes": panels.strides[1] * 4,
        "loops": walk.loop_table(loops, [a.starts]),
        "chunks": [_run_table(runs, tile.line_bytes) for runs in chunks],
        "chunk_count": len(chunks),
        "rows": rows,
        "tile_rows": tile.rows,
        "tiles": tiles,
        "panels": panel_count,
        "columns": columns,
        "row_blocks": row_blocks,
        "panel_blocks": panel_blocks,
        "by_panels": int(by_panels),
        "groups": groups,
        # Groups share their pixels' cache lines, so they take turns, if all their weights can stay.
        "groups_inner": int(not by_panels and panels.size * 4 <= reused_bytes(machine)),
        "c_bytes": c_bytes,
    }
    tasks = math.prod((groups, row_blocks, panel_blocks))
    scratch_bytes = c_bytes + (block.rows + 2 * tile.rows) * 8
    return Launch(Call(Kernel(contraction_kernel), arguments), tasks, name, scratch_bytes)


def _run_table(runs: Sequence[Run], line_bytes: int) -> list[int]:
    """The number of runs, and then the words of each as the tile reads them."""
    table = [len(runs)]
    # An empty one ends it, since prefetching looks at the first even where there is none.
    for offset, line, steps in [*runs, Run(0, 0, 0)]:
        table += [offset, line * line_bytes, steps]
    return table


def _chunks(runs: Sequence[Run], depth: int, most: int) -> list[Sequence[Run]]:
    """Parts of the depth, for each of which a panel fits the cache."""
    if depth <= most * 3 // 2:
        return [runs]
    share = ceil_div(len(runs), ceil_div(depth, most))
    return [runs[first : first + share] for first in range(0, len(runs), share)]


def split_run(steps: int, step: int) -> list[Run]:
    """One long run as several, so that it can be shared among chunks."""
    return [Run(line * step, line, min(512, steps - line)) for line in range(0, steps, 512)]


def share(index: Value, parts: Value, total: Value) -> tuple[Value, Value]:
    """The first and the end of part `index` of `total` things, dealt evenly."""
    return total * index // parts, total * (index + 1) // parts


def contraction_kernel(k: Builder) -> None:
    task, scratch = k.parameters(2)
    row_blocks, panel_blocks = k.argument("row_blocks"), k.argument("panel_blocks")
    is_inner, groups = k.argument("groups_inner").differs(0), k.argument("groups")
    inner = k.select(is_inner, groups, row_blocks * panel_blocks)
    slow, fast = task // inner, task % inner
    group, block = k.select(is_inner, fast, slow), k.select(is_inner, slow, fast)
    by_panels = k.argument("by_panels").differs(0)
    row_block = k.select(by_panels, block % row_blocks, block // panel_blocks)
    panel_block = k.select(by_panels, block // row_blocks, block % panel_blocks)
    first_tile, last_tile = share(row_block, row_blocks, k.argument("tiles"))
    first_panel, last_panel = share(panel_block, panel_blocks, k.argument("panels"))
    first = first_tile * k.argument("tile_rows")
    last = k.min(last_tile * k.argument("tile_rows"), k.argument("rows"))

    table = scratch + k.argument("c_bytes")
    entry = k.variable(table)
    with walk.rows(k, k.argument("loops"), first, last, [k.integer(0)]) as (offset,):
        k.store(offset, entry.get())
        entry.add(8)
    with k.loop(0, k.argument("tile_rows")) as spare:
        k.set_word(entry.get(), spare, k.word(entry.get(), -1))

    a = k.argument("a") + group * k.argument("a_group_step")
    b = (
        k.argument("b")
        + group * k.argument("b_group_step")
        + first_panel * k.argument("panel_bytes")
    )
    with k.loop(0, k.argument("chunk_count")) as number:
        chunk = k.word(k.argument("chunks"), number)
        runs = chunk + 8, chunk + 8 + k.word(chunk, 0) * RUN_BYTES
        first_row = k.select((number + 1).equals(k.argument("chunk_count")), first, NO_EPILOGUE)
        block_of_c = table, last - first, a, b, scratch, first_panel, last_panel
        column = group * k.argument("columns")
        k.call(k.argument("multiply"), *block_of_c, *runs, number, first_row, column, task, 0)
