"""Gather, and its transpose."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.launch import Call, Launch, Machine, ceil_div
from recaffe.codegen.access import Access, gather, lane_offsets, read, write
from recaffe.codegen.builder import INT, Builder, Value
from recaffe.codegen.jit import Kernel
from recaffe.graph.ops import Shape
from recaffe.graph.views import View


def indexing_launch(
    machine: Machine, axes: Shape, table: View, indices: Sequence[View], flat: View, scatter: bool
) -> Launch:
    """Read `flat` from the indexed places of `table` or, with `scatter`, add it to them."""
    views = [table, flat, *indices]
    strides = [view.broadcast_strides(len(flat.shape)) for view in views]
    strides[0] = tuple(0 if axis in axes else stride for axis, stride in enumerate(strides[0]))
    loops, inner = walk.loops_over(flat.shape, strides, 1)
    kinds = walk.accesses(views, inner)
    tiling = walk.tile(machine, loops, inner, 40)
    one_by_one = False
    if scatter:
        # Tasks may only differ in coordinates that no index can bring together.
        loops.sort(key=lambda loop: not loop[1][0])
        rows, shared = (math.prod(n for n, s in loops if both or not s[0]) for both in (1, 0))
        rows_a_task = shared * ceil_div(tiling.rows_a_task, shared)
        chunk = tiling.chunk if inner[1][0] else inner[0]
        chunks = ceil_div(inner[0], chunk)
        tiling = walk.Tiling(rows_a_task, chunk, chunks, chunks * ceil_div(rows, rows_a_task))
        one_by_one = not inner[1][0] or any(inner[1][2:])
    arguments = walk.walk_arguments(views, loops, inner, tiling)
    for number, axis in enumerate(axes):
        arguments[f"limit{number}"] = table.shape[axis] - 1
        arguments[f"stride{number}"] = table.strides[axis] * table.item_size
    call = Call(Kernel(indexing_kernel, (kinds, scatter, one_by_one)), arguments)
    return Launch(call, tiling.tasks, "scatter" if scatter else "gather")


def indexing_kernel(k: Builder, kinds: tuple[Access, ...], scatter: bool, one_by_one: bool) -> None:
    task, _ = k.parameters(2)
    if one_by_one:
        k.lanes = 1
    first_row, last_row, first, last = walk.task_tile(k, task)
    starts, steps = walk.operand_steps(k, kinds)
    lanes_agree = one_by_one or all(kind.mode == "same" for kind in kinds[2:])

    with walk.rows(k, k.argument("loops"), first_row, last_row, starts) as addresses:

        def body(at: Value, mask: Value | None) -> None:
            table, flat, *indices = (a + at * s for a, s in zip(addresses, steps, strict=True))
            offsets = k.constant(k.vector(INT), 0)
            for number, address in enumerate(indices):
                index = read(k, kinds[number + 2], address, steps[number + 2], mask)
                whole = k.min(k.select(index > 0, index, 0), 2.0**30).cast("fptosi", "i32")
                clamped = k.min(whole.cast("zext", INT), k.splat(k.argument(f"limit{number}")))
                offsets = offsets + clamped * k.splat(k.argument(f"stride{number}"))
            if lanes_agree:
                table = table + k.emit(INT, f"extractelement {offsets}, i32 0")
                value = read(k, kinds[0], table, steps[0], mask)
            else:
                value = gather(k, kinds[0].dtype, table, offsets + lane_offsets(k, steps[0]), mask)
            if scatter:
                total = value + read(k, kinds[1], flat, steps[1], mask)
                write(k, kinds[0], total, table, steps[0], mask)
            else:
                write(k, kinds[1], value, flat, steps[1], mask)

        walk.vectors(k, first, last, body)
