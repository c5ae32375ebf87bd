"""Reductions. A long one is split, and its partial results are reduced in turn.

That spreads it over the cores in a fixed order, and bounds the rounding error of a float32 sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal

from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.elementwise import cycles_a_vector, lifted, map_launch
from recaffe.backends.cpu.kernels.launch import (
    Call,
    Launch,
    Machine,
    NewScratch,
    ceil_div,
    round_up,
)
from recaffe.backends.cpu.kernels.scalars import evaluate, maximum, read_parameters
from recaffe.codegen.access import Access, read, write
from recaffe.codegen.builder import Builder, Value, Variable
from recaffe.codegen.jit import Kernel
from recaffe.graph import ops
from recaffe.graph.scalar import Expression, Instruction
from recaffe.graph.views import View

_NEUTRAL = {"sum": 0.0, "max": -math.inf}
_MOST_TERMS_A_LANE = 2048
# Rows are summed a block at a time. Like terms round alike, so one running total would drift.
_ROWS_A_BLOCK = 64


def reduce_launches(
    machine: Machine,
    op: ops.Reduce,
    inputs: Sequence[View],
    outputs: Sequence[View],
    new_scratch: NewScratch,
) -> list[Launch]:
    shape, count = op.shape, len(outputs)
    if 0 in shape:
        neutral = Expression((Instruction("const", (), _NEUTRAL[op.kind]),), (0,) * count)
        return [map_launch(machine, neutral, [], outputs)]
    strides = [view.broadcast_strides(len(shape)) for view in [*inputs, *outputs]]
    leader = max(range(len(strides)), key=lambda i: [*inputs, *outputs][i].size)
    loops, inner = walk.loops_over(shape, strides, leader)
    kept = [loop for loop in loops if loop[1][-1]]
    reduced = [loop for loop in loops if not loop[1][-1]]
    kept_rows, reduced_rows = (math.prod(n for n, _ in part) for part in (kept, reduced))
    kinds = walk.accesses([*inputs, *outputs], inner)
    general, parameters = lifted(op.expression)

    length, vectors = inner[0], ceil_div(inner[0], machine.lanes)
    wanted = machine.tasks_for(kept_rows * reduced_rows * vectors * cycles_a_vector(general, kinds))
    across_lanes = not inner[1][-1]
    chunk = min(length, _MOST_TERMS_A_LANE * machine.lanes if across_lanes else 1024)
    if kept_rows * reduced_rows < wanted:
        chunk = min(chunk, ceil_div(length, ceil_div(wanted, kept_rows * reduced_rows)))
    chunk = round_up(chunk, machine.lanes)
    chunks = ceil_div(length, chunk)
    most_rows = _MOST_TERMS_A_LANE // (chunk // machine.lanes if across_lanes else 1)
    share = min(most_rows, max(ceil_div(reduced_rows, ceil_div(wanted, kept_rows * chunks)), 16))
    splits = ceil_div(reduced_rows, share)
    rows_a_task = ceil_div(kept_rows, ceil_div(wanted, splits * chunks))

    parts = splits * (chunks if across_lanes else 1)
    targets, part_bytes = list(outputs), 0
    if parts > 1:
        # With the outputs' own layout, so that the loops hold for them too.
        part_bytes = 4 * round_up(max(view.span for view in outputs), machine.lanes)
        spaces = [new_scratch((parts, part_bytes // 4)) for _ in outputs]
        targets = [
            o._replace(memory=s.memory, offset=0) for o, s in zip(outputs, spaces, strict=True)
        ]
    views = [*inputs, *targets]
    tiling = walk.Tiling(rows_a_task, chunk, chunks, chunks * ceil_div(kept_rows, rows_a_task))
    arguments = walk.walk_arguments(views, kept, inner, tiling) | parameters
    arguments |= {
        "reduced_loops": walk.loop_table(reduced, views),
        "reduced_rows": reduced_rows,
        "share": share,
        "part_bytes": part_bytes,
    }
    in_blocks = op.kind == "sum" and not across_lanes and min(share, reduced_rows) > _ROWS_A_BLOCK
    call = Call(Kernel(reduce_kernel, (op.kind, general, kinds, in_blocks)), arguments)
    launches = [Launch(call, tiling.tasks * splits, op.kind, count * chunk * 8)]
    if parts > 1:
        whole = (parts, *outputs[0].shape)
        partial = [t._replace(shape=whole, strides=(part_bytes // 4, *t.strides)) for t in targets]
        launches += combining_launches(machine, op.kind, partial, outputs, new_scratch)
    return launches


def combining_launches(
    machine: Machine,
    kind: Literal["sum", "max"],
    parts: Sequence[View],
    results: Sequence[View],
    new_scratch: NewScratch,
) -> list[Launch]:
    """Reduce each of `parts` along its first axis, to the result in the same position."""
    numbers = tuple(range(len(parts)))
    loads = Expression(tuple(Instruction("load", (), n) for n in numbers), numbers)
    outputs = [v._replace(shape=(1, *v.shape), strides=(0, *v.strides)) for v in results]
    op = ops.Reduce(kind, parts[0].shape, loads)
    return reduce_launches(machine, op, parts, outputs, new_scratch)


def sum_launches(
    machine: Machine, parts: View, total: View, new_scratch: NewScratch
) -> list[Launch]:
    """Add up `parts` along their first axis."""
    return combining_launches(machine, "sum", [parts], [total], new_scratch)


def reduce_kernel(
    k: Builder, kind: str, expression: Expression, kinds: tuple[Access, ...], in_blocks: bool
) -> None:
    task, scratch = k.parameters(2)
    results = len(expression.results)
    count, across_lanes = len(kinds) - results, kinds[-1].mode == "same"
    combine = Value.__add__ if kind == "sum" else maximum
    neutral = k.floats(_NEUTRAL[kind])

    split, tile = task // k.argument("tasks"), task % k.argument("tasks")
    first_row, last_row, first, last = walk.task_tile(k, tile)
    first_term = split * k.argument("share")
    last_term = k.min(first_term + k.argument("share"), k.argument("reduced_rows"))
    part = split * k.argument("chunks") + tile % k.argument("chunks") if across_lanes else split
    starts, steps = walk.operand_steps(k, kinds)
    starts[count:] = [start + part * k.argument("part_bytes") for start in starts[count:]]
    parameters = read_parameters(k, expression)
    # Totals are registers when lanes are reduced, and otherwise a row of scratch each.
    totals = [Variable(neutral) for _ in range(results)]

    def slot(result: int, at: Value) -> Value:
        return scratch + ((at - first) * results + result * k.lanes) * 4

    def add_row(addresses: Sequence[Value]) -> None:
        places = list(zip(kinds[:count], addresses, steps, strict=False))

        def accumulate(at: Value, mask: Value | None) -> None:
            operands = [read(k, kind, a + at * step, step, mask) for kind, a, step in places]
            for result, term in enumerate(evaluate(k, expression, operands, parameters)):
                if across_lanes:
                    term = term if mask is None else k.select(mask, term, neutral)
                    totals[result].set(combine(totals[result].get(), term))
                else:
                    place = slot(result, at)
                    k.store(combine(k.load(k.vector(), place), term), place)

        walk.vectors(k, first, last, accumulate)

    def add_rows(start: Value, stop: Value, row: Sequence[Value]) -> None:
        with walk.rows(k, k.argument("reduced_loops"), start, stop, row) as addresses:
            add_row(addresses)

    def end_block(start: Value, stop: Value) -> None:
        """Add the earlier blocks' sums to this one's, and set them aside unless it is the last."""
        with k.loop(first, last, k.lanes) as at:
            for result in range(results):
                place = slot(result, at)
                aside = place + k.argument("chunk") * (results * 4)
                with k.when(start > first_term):
                    k.store(k.load(k.vector(), aside) + k.load(k.vector(), place), place)
                with k.when(stop < last_term):
                    k.store(k.load(k.vector(), place), aside)
                    k.store(neutral, place)

    with walk.rows(k, k.argument("loops"), first_row, last_row, starts) as row:
        for result, total in enumerate(totals):
            total.set(neutral)
            if not across_lanes:
                with k.loop(first, last, k.lanes) as at:
                    k.store(neutral, slot(result, at))

        if in_blocks:
            with k.loop(first_term, last_term, _ROWS_A_BLOCK) as start:
                stop = k.min(start + _ROWS_A_BLOCK, last_term)
                add_rows(start, stop, row)
                end_block(start, stop)
        else:
            add_rows(first_term, last_term, row)

        def store_totals(at: Value, mask: Value | None) -> None:
            for result in range(results):
                address, step = row[count + result], steps[count + result]
                total = k.load(k.vector(), slot(result, at))
                write(k, kinds[count + result], total, address + at * step, step, mask)

        if across_lanes:
            for total, address in zip(totals, row[count:], strict=True):
                k.store(across(k, total.get(), combine), address)
        else:
            walk.vectors(k, first, last, store_totals)


def across(k: Builder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes of a vector, by halves, into a scalar."""
    distance = k.lanes // 2
    while distance:
        vector = combine(vector, k.shuffle(vector, vector, [i ^ distance for i in range(k.lanes)]))
        distance //= 2
    return k.emit("float", f"extractelement {vector}, i32 0")
