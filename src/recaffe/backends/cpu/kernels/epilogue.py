"""The last part of every heavy kernel: from a block of results in the cache, through the fused
map, to the outputs. It is a function of its own, so that no heavy kernel is compiled twice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.elementwise import lifted
from recaffe.backends.cpu.kernels.launch import Call
from recaffe.backends.cpu.kernels.partial_sums import PartialSums, add_to_sums
from recaffe.backends.cpu.kernels.scalars import evaluate, read_parameters
from recaffe.codegen.access import Access, read, write
from recaffe.codegen.builder import Builder, Value
from recaffe.codegen.jit import Kernel
from recaffe.graph.ops import Shape
from recaffe.graph.scalar import COPY, Expression
from recaffe.graph.views import View, channels_last, merge_axes

# More, if a power of two apart, would evict each other from the first-level cache.
_ROWS_AT_ONCE = 8


class Epilogue(NamedTuple):
    """A map whose operand 0 is a kernel's result. The other operands have the outputs' shape."""

    expression: Expression
    operands: Sequence[View]
    outputs: Sequence[View]
    # If the last results are added up by column, where each task does so.
    sums: PartialSums | None = None

    @classmethod
    def of(
        cls, expression: Expression, operands: Sequence[View], outputs: Sequence[View]
    ) -> Epilogue:
        shape = outputs[0].shape
        spread = [
            v._replace(shape=shape, strides=v.broadcast_strides(len(shape))) for v in operands
        ]
        return cls(expression, spread, outputs)

    @classmethod
    def into(cls, output: View) -> Epilogue:
        return cls(COPY, (), [output])

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    @property
    def sum_count(self) -> int:
        return len(self.expression.results) - len(self.outputs)

    def viewed(self, change: Callable[[View], View]) -> Epilogue:
        return self._replace(
            operands=[*map(change, self.operands)], outputs=[*map(change, self.outputs)]
        )

    def by_pixel(self) -> Epilogue:
        """The same, with the channels, which are a kernel's columns, on the last axis."""
        order = channels_last(len(self.shape))
        return self.viewed(lambda view: view.permute(order))


def epilogue_call(epilogue: Epilogue, rows_ahead: int, source: str = "float32") -> Call:
    """The kernel that takes a block of results through the fused map.

    Columns are the last axis, and rows are the others in order. While it works on one row, the
    kernel prefetches the row so many further on. `source` is the type of the results.
    """
    views = [*epilogue.operands, *epilogue.outputs]
    *shape, columns = epilogue.shape
    loops = merge_axes(tuple(shape), [view.strides for view in views])
    inner = columns, tuple([view.strides[-1] if columns > 1 else 1 for view in views])
    general, parameters = lifted(epilogue.expression)
    steps = loops[-1][1] if loops else (0,) * len(views)
    arguments = walk.operand_arguments(views, inner) | parameters
    arguments |= epilogue.sums.arguments() if epilogue.sums else {}
    arguments["loops"] = walk.loop_table(loops, views)
    for index, (view, step) in enumerate(zip(views, steps, strict=True)):
        arguments[f"ahead{index}"] = rows_ahead * step * view.item_size
    streams = tuple([step > 0 for step in steps])
    settings = general, walk.accesses(views, inner), streams, source, epilogue.sum_count
    return Call(Kernel(epilogue_kernel, settings), arguments)


def epilogue_kernel(
    k: Builder,
    expression: Expression,
    kinds: tuple[Access, ...],
    streams: tuple[bool, ...],
    dtype: str,
    sums: int,
) -> None:
    source, source_step, first_row, rows, first_column, columns, task = k.parameters(7)
    stored = len(expression.results) - sums
    count = len(kinds) - stored
    starts, steps = walk.operand_steps(k, kinds)
    starts = [start + first_column * step for start, step in zip(starts, steps, strict=True)]
    parameters = read_parameters(k, expression)
    line = k.variable(source)

    span = k.argument("loops"), first_row, first_row + rows
    with walk.runs(k, *span, starts, _ROWS_AT_ONCE) as (firsts, row_steps, length):

        def column(at: Value, mask: Value | None) -> None:
            """Map one vector of columns down the rows, so that a bias is read only once."""
            places = [k.variable(a + at * s) for a, s in zip(firsts, steps, strict=True)]

            def operand(n: int) -> Value:
                return read(k, kinds[n], places[n].get(), steps[n], mask)

            fixed = {n: operand(n) for n in range(count) if not streams[n]}
            top, again = line.get() + at * 4, k.variable(k.constant("i1", 1))
            result, end = k.variable(top), top + length * source_step
            totals = [k.variable(k.floats(0)) for _ in range(sums)]
            with k.repeat_while(again):
                operands = [fixed[n] if n in fixed else operand(n) for n in range(count)]
                operands.insert(0, read(k, Access(dtype), result.get()))
                values = evaluate(k, expression, operands, parameters)
                for n, value in enumerate(values[:stored], count):
                    write(k, kinds[n], value, places[n].get(), steps[n], mask)
                for total, term in zip(totals, values[stored:], strict=True):
                    total.add(term)
                for n, place in enumerate(places):
                    if streams[n] and kinds[n].mode == "dense":
                        k.prefetch(place.get(), k.argument(f"ahead{n}"), False, n >= count)
                    if streams[n]:
                        place.add(row_steps[n])
                result.add(source_step)
                again.set(result.get() < end)
            add_to_sums(k, task, first_column + at, totals, mask)

        walk.vectors(k, k.integer(0), columns, column)
        line.add(length * source_step)


def cropping_call(epilogue: Call, grid: Shape, size: Shape) -> Call:
    """The epilogue for images of `size`, given results for the larger `grid` that they begin."""
    names = "grid_height", "grid_width", "height", "width"
    arguments = dict(zip(names, (*grid, *size), strict=True))
    return Call(Kernel(cropping_kernel), {"epilogue": epilogue, **arguments})


def cropping_kernel(k: Builder) -> None:
    source, source_step, first_row, rows, *rest = k.parameters(7)
    grid_height, grid_width = k.argument("grid_height"), k.argument("grid_width")
    end, first_line = first_row + rows, first_row // grid_width
    image, y = k.variable(first_line // grid_height), k.variable(first_line % grid_height)
    with k.loop(first_line * grid_width, end, grid_width) as start:
        first, last = k.max(start, first_row), k.min(start + k.argument("width"), end)
        with k.when((y.get() < k.argument("height")) & (first < last)):
            line = image.get() * k.argument("height") + y.get()
            where = line * k.argument("width") + first - start, last - first
            results = source + (first - first_row) * source_step
            k.call(k.argument("epilogue"), results, source_step, *where, *rest)
        y.add(1)
        with k.when(y.get().equals(grid_height)):
            y.set(0)
            image.add(1)
