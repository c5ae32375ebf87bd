"""A few rows times a large matrix whose rows are dense: InnerProduct at a small batch.

The time goes on reading the weights, so they are read once, in place, as several streams.
"""

from __future__ import annotations

from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.epilogue import Epilogue, epilogue_call
from recaffe.backends.cpu.kernels.launch import Call, Launch, Machine, ceil_div, round_up
from recaffe.backends.cpu.kernels.reduction import across
from recaffe.codegen.access import Access, read
from recaffe.codegen.builder import Builder, Value
from recaffe.codegen.jit import Kernel
from recaffe.graph.views import View

MOST_ROWS = 8
_BYTES_AHEAD = 512


def gemv_launch(machine: Machine, x: View, weights: View, epilogue: Epilogue) -> Launch:
    """The product of (rows, depth) and (columns, depth), both dense along the depth."""
    (rows, depth), columns = x.shape, weights.shape[0]
    streams = max(min((machine.multiplier().registers - 4) // (rows + 1), 8), 1)
    tasks = machine.tasks_for(columns * ceil_div(depth, machine.lanes) * max(rows, 4))
    block = round_up(min(ceil_div(columns, tasks), 1024), streams)
    arguments = {
        "x": x,
        "x_step": x.strides[0] * x.item_size,
        "weights": weights,
        "weights_step": weights.strides[0] * weights.item_size,
        "depth": depth,
        "columns": columns,
        "block": block,
        "epilogue": epilogue_call(epilogue, 0),
    }
    call = Call(Kernel(gemv_kernel, (rows, streams, x.dtype, weights.dtype)), arguments)
    return Launch(call, ceil_div(columns, block), "streamed product", rows * block * 4)


def gemv_kernel(k: Builder, rows: int, streams: int, x_type: str, weights_type: str) -> None:
    task, scratch = k.parameters(2)
    block = k.argument("block")
    first = task * block
    count = k.min(k.argument("columns") - first, block)
    x_kind, weights_kind = Access(x_type), Access(weights_type)
    xs = [k.argument("x") + k.argument("x_step") * row for row in range(rows)]
    # Each stream goes through adjacent rows of weights, so that it never jumps.
    length = (count + streams - 1) // streams

    with k.loop(0, length) as index:
        columns = [k.min(index + length * stream, count - 1) for stream in range(streams)]
        starts = [k.argument("weights") + (first + c) * k.argument("weights_step") for c in columns]
        totals = [[k.variable(k.floats(0)) for _ in starts] for _ in xs]

        def body(at: Value, mask: Value | None) -> None:
            def load(kind: Access, start: Value) -> Value:
                value = read(k, kind, start + at * kind.size)
                return value if mask is None else k.select(mask, value, 0)

            lines = [load(weights_kind, start) for start in starts]
            for start in starts:
                k.prefetch(start + at * weights_kind.size, _BYTES_AHEAD)
            for x, row in zip(xs, totals, strict=True):
                factor = load(x_kind, x)
                for total, line in zip(row, lines, strict=True):
                    total.set(k.fma(factor, line, total.get()))

        walk.vectors(k, k.integer(0), k.argument("depth"), body)
        for number, row in enumerate(totals):
            for column, total in zip(columns, row, strict=True):
                k.store(
                    across(k, total.get(), Value.__add__), scratch, (block * number + column) * 4
                )

    k.call(k.argument("epilogue"), scratch, block * 4, 0, rows, first, count, task)
