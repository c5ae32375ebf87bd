"""Walking strided operands together: the loops that maps, reductions and indexing share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from recaffe.backends.cpu.kernels.launch import Machine, ceil_div, round_up
from recaffe.codegen.access import Access, first_lanes
from recaffe.codegen.builder import Builder, Operand, Value, Variable
from recaffe.graph.ops import Shape
from recaffe.graph.views import View, merge_axes

# A count, and each operand's stride in elements.
Loop = tuple[int, Shape]
# With a strided operand, rows this short reuse its cache lines before they are evicted.
_STRIDED_CHUNK = 128


def loops_over(shape: Shape, strides: Sequence[Shape], leader: int) -> tuple[list[Loop], Loop]:
    """The outer loops and the one along which vectors lie, in the order of operand `leader`."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[leader][axis])
    loops = merge_axes(shape, strides, order) or [(1, (1,) * len(strides))]
    inner = loops.pop()
    if loops and inner[0] <= 4 and loops[-1][0] >= 4 * inner[0]:
        # Strided vectors beat nearly empty ones.
        loops[-1], inner = inner, loops[-1]
    return loops, inner


def accesses(views: Sequence[View], inner: Loop) -> tuple[Access, ...]:
    return tuple([Access.of(view.dtype, step) for view, step in zip(views, inner[1], strict=True)])


def loop_table(loops: Sequence[Loop], views: Sequence[View]) -> list[int]:
    """For `rows`: the number of loops, then from the innermost out a count and byte strides."""
    table = [len(loops) or 1]
    sizes = [view.item_size for view in views]
    for count, strides in reversed(loops or [(1, (0,) * len(views))]):
        table += [count, *[stride * size for stride, size in zip(strides, sizes, strict=True)]]
    return table


def operand_arguments(views: Sequence[View], inner: Loop) -> dict[str, Any]:
    arguments: dict[str, Any] = {"length": inner[0]}
    for index, (view, stride) in enumerate(zip(views, inner[1], strict=True)):
        arguments[f"operand{index}"] = view
        arguments[f"step{index}"] = stride * view.item_size
    return arguments


class Tiling(NamedTuple):
    """Each task takes so many rows, and a chunk of each."""

    rows_a_task: int
    chunk: int
    chunks: int
    tasks: int


def tile(machine: Machine, loops: Sequence[Loop], inner: Loop, cycles_a_vector: float) -> Tiling:
    rows, length = math.prod(count for count, _ in loops), inner[0]
    wanted = machine.tasks_for(rows * ceil_div(length, machine.lanes) * cycles_a_vector)
    chunk = round_up(ceil_div(length, ceil_div(wanted, rows)), 4 * machine.lanes)
    if rows > 1 and max(inner[1]) > 4:
        chunk = min(chunk, _STRIDED_CHUNK)
    chunks = ceil_div(length, chunk)
    rows_a_task = ceil_div(rows, ceil_div(wanted, chunks))
    return Tiling(rows_a_task, chunk, chunks, chunks * ceil_div(rows, rows_a_task))


@contextmanager
def runs(
    k: Builder, table: Value, first: Value, last: Value, starts: Sequence[Value], most: int = 0
) -> Iterator[tuple[list[Value], list[Value], Value]]:
    """Rows `first` to before `last` of the loops in `table`, as runs that are evenly spaced.

    Yields each operand's first address, its step, and the number of rows, which `most` limits.
    """
    width = len(starts) + 1
    steps = [k.word(table, 2 + i) for i in range(len(starts))]
    row, more = Variable(first), Variable(first < last)
    with k.when(more.get()), k.repeat_while(more):
        addresses, rest = [Variable(start) for start in starts], Variable(row.get())
        entry, run = Variable(table + 8), Variable(last - row.get())
        # The outermost loop needs no division, and most often it is the only one.
        with k.loop(1, k.word(table, 0)) as level:
            count = k.word(entry.get(), 0)
            index = rest.get() % count
            rest.set(rest.get() // count)
            run.set(k.select(level.equals(1), k.min(run.get(), count - index), run.get()))
            for i, address in enumerate(addresses):
                address.add(index * k.word(entry.get(), i + 1))
            entry.add(width * 8)
        length = k.min(run.get(), most) if most else run.get()
        outermost = [rest.get() * k.word(entry.get(), i + 1) for i in range(len(starts))]
        yield [a.get() + b for a, b in zip(addresses, outermost, strict=True)], steps, length
        row.add(length)
        more.set(row.get() < last)


@contextmanager
def rows(
    k: Builder, table: Value, first: Value, last: Value, starts: Sequence[Value]
) -> Iterator[list[Value]]:
    """For rows `first` to before `last` of the loops in `table`, each operand's address."""
    with runs(k, table, first, last, starts) as (firsts, steps, length):
        addresses = [Variable(address) for address in firsts]
        with k.loop(0, length):
            yield [address.get() for address in addresses]
            for address, step in zip(addresses, steps, strict=True):
                address.add(step)


def vectors(
    k: Builder,
    first: Value,
    last: Value,
    body: Callable[[Value, Value | None], None],
) -> None:
    """Calls `body(position, mask)` for whole vectors, and again for what is left."""
    whole = last - (last - first) % k.lanes
    with k.loop(first, whole, k.lanes) as position:
        body(position, None)
    with k.when(whole < last):
        body(whole, first_lanes(k, last - whole))


def task_tile(k: Builder, task: Value) -> tuple[Value, Value, Value, Value]:
    """The first and last row and element of a task, from the arguments that `Tiling` names."""
    first_row = (task // k.argument("chunks")) * k.argument("rows_a_task")
    first = (task % k.argument("chunks")) * k.argument("chunk")
    last_row = k.min(first_row + k.argument("rows_a_task"), k.argument("rows"))
    return first_row, last_row, first, k.min(first + k.argument("chunk"), k.argument("length"))


def operand_steps(k: Builder, kinds: Sequence[Access]) -> tuple[list[Value], list[Operand]]:
    starts = [k.argument(f"operand{index}") for index in range(len(kinds))]
    return starts, [kind.step(k, f"step{index}") for index, kind in enumerate(kinds)]


def walk_arguments(
    views: Sequence[View], loops: Sequence[Loop], inner: Loop, tiling: Tiling
) -> dict[str, Any]:
    return {
        **operand_arguments(views, inner),
        **tiling._asdict(),
        "loops": loop_table(loops, views),
        "rows": math.prod(count for count, _ in loops),
    }
