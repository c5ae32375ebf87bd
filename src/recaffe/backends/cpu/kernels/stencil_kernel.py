"""The kernel for windows that keep channels apart.

Every output pixel gathers from a fixed number of slots. A slot that falls outside the image
points at a row of neutral values, so the loop over channels has no branch. A small window is
unrolled over a group of adjacent pixels, which share their loads. A large one, unless it is
dilated, is clipped to the image instead.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.launch import ceil_div
from recaffe.codegen.access import Access, from_float, read, write
from recaffe.codegen.builder import Builder, Operand, Value

# What `other` is: for "max", the tap numbers to write; for "select", those to read; for "weigh",
# the (taps, channels) weights; for "correlate", the gradient of the convolution's output.
Kind = Literal["sum", "max", "select", "weigh", "correlate"]
_LOWEST = float(np.finfo(np.float32).min)


class Unrolled(NamedTuple):
    # The kernel size, stride and dilation on each axis.
    spans: tuple[tuple[int, int, int], ...]
    # For a gradient, the last axis's padding modulo its stride.
    phase: int
    group: int


class _Slot(NamedTuple):
    is_inside: Value
    source: Value
    # For "select", the address of the tap numbers.
    other: Value
    tap: Value


# One tap: its number, and the slot from which each pixel of the group that has it reads.
_Visit = Callable[[Value, dict[int, _Slot]], None]


def slot_count(kernel: int, stride: int, dilation: int, transposed: bool) -> int:
    return ceil_div(kernel, stride) if transposed and dilation == 1 else kernel


class _Slots:
    """Where the taps of an output lie."""

    def __init__(self, k: Builder, plan: Unrolled | None, transposed: bool, neutral: Value) -> None:
        self.k, self.plan, self.transposed, self.neutral = k, plan, transposed, neutral

    def _at(self, slot: _Slot, axis: int, index: Value, is_inside: Value, tap: Value) -> _Slot:
        k = self.k
        return _Slot(
            is_inside & index.within(k.argument(f"limit{axis}")),
            slot.source + index * k.argument(f"source_step{axis}"),
            slot.other + index * k.argument(f"other_step{axis}"),
            tap,
        )

    def _moved(self, slot: _Slot, axis: int, position: Value, number: Value) -> _Slot:
        """`slot`, with its place on one more axis."""
        k, pad = self.k, self.k.argument(f"pad{axis}")
        span: Sequence[Operand] = [
            k.argument(f"{n}{axis}") for n in ("kernel", "stride", "dilation")
        ]
        kernel, stride, dilation = map(k.integer, self.plan.spans[axis] if self.plan else span)
        if not self.transposed:
            index = position * stride - pad + number * dilation
            return self._at(slot, axis, index, slot.is_inside, slot.tap * kernel + number)
        # Undilated, only every `stride`th tap can reach this position, and only those have slots.
        tap = k.select(dilation.equals(1), (position + pad) % stride + number * stride, number)
        reach = position + pad - tap * dilation
        is_inside = slot.is_inside & (tap < kernel) & (reach >= 0) & (reach % stride).equals(0)
        # A tap that does not exist meets only zeros, and so may use any weights that do.
        return self._at(
            slot, axis, reach // stride, is_inside, slot.tap * kernel + k.min(tap, kernel - 1)
        )

    def _resolved(self, slot: _Slot) -> _Slot:
        source, other = (self.k.select(slot.is_inside, at, self.neutral) for at in slot[1:3])
        return slot._replace(source=source, other=other)

    def lines(self, origin: _Slot, positions: Sequence[Value]) -> list[_Slot]:
        """The slots on all axes but the last, if they are unrolled."""
        slots = [origin]
        for axis, position in enumerate(positions if self.plan else ()):
            assert self.plan
            numbers = map(
                self.k.integer, range(slot_count(*self.plan.spans[axis], self.transposed))
            )
            slots = [
                self._moved(s, axis, position, n) for s, n in itertools.product(slots, numbers)
            ]
        return slots

    def taps(self, lines: list[_Slot], positions: Sequence[Value]) -> Callable[[_Visit], None]:
        """Finds the addresses for the group at `positions`, and returns what visits its taps."""
        if self.plan is None:
            return lambda visit: self._rolled(lines[0], 0, positions, visit)
        axis, x = len(positions) - 1, positions[-1]
        (kernel, stride, dilation), pad = self.plan.spans[axis], self.k.argument(f"pad{axis}")
        first = (x + pad) // stride if self.transposed else x * stride - pad
        found = []
        for line in lines:
            columns: dict[int, _Slot] = {}
            for tap in range(kernel):
                pixels = {}
                for pixel in range(self.plan.group):
                    column, rest = pixel * stride + tap * dilation, 0
                    if self.transposed:
                        column, rest = divmod(pixel + self.plan.phase - tap * dilation, stride)
                    if not rest:
                        if column not in columns:
                            slot = self._at(line, axis, first + column, line.is_inside, line.tap)
                            columns[column] = self._resolved(slot)
                        pixels[pixel] = columns[column]
                found.append((line.tap * kernel + tap, pixels))

        def visit_all(visit: _Visit) -> None:
            for number, pixels in found:
                visit(number, pixels)

        return visit_all

    def coming(self, lines: list[_Slot], x: Value) -> list[Value]:
        """The pixels that the group below this one will be the first to read."""
        if self.plan is None or len(self.plan.spans) < 2:
            return []
        (_, down, _), (_, across, _) = self.plan.spans[-2:]
        below, beside = (self.k.argument(f"source_step{len(self.plan.spans) - n}") for n in (2, 1))
        if self.transposed:
            first = lines[0].source + below + x // across * beside
            return [first + beside * n for n in range(self.plan.group // across)]
        first = lines[-1].source + x * across * beside
        places = itertools.product(
            range(1, min(down, 2) + 1), range(self.plan.group * min(across, 2))
        )
        return [first + below * row + beside * column for row, column in places]

    def _rolled(self, slot: _Slot, axis: int, positions: Sequence[Value], visit: _Visit) -> None:
        if axis == len(positions):
            return visit(slot.tap, {0: self._resolved(slot)})
        with self.k.loop(0, self.k.argument(f"slots{axis}")) as number:
            self._rolled(
                self._moved(slot, axis, positions[axis], number), axis + 1, positions, visit
            )


class _ClippedSlots(_Slots):
    """Visits only the pixels that exist, so a window costs no more than the part that it sees."""

    def lines(self, origin: _Slot, positions: Sequence[Value]) -> list[_Slot]:
        self._ranges = [self._range(axis, position) for axis, position in enumerate(positions)]
        return [origin]

    def taps(self, lines: list[_Slot], positions: Sequence[Value]) -> Callable[[_Visit], None]:
        k, ranges = self.k, [*self._ranges, self._range(len(positions) - 1, positions[-1])]

        def walk_axis(slot: _Slot, axis: int, visit: _Visit) -> None:
            if axis == len(ranges):
                return visit(slot.tap, {0: slot})
            first, last, origin = ranges[axis]
            with k.loop(first, last) as index:
                stride, kernel = k.argument(f"stride{axis}"), k.argument(f"kernel{axis}")
                tap = origin - index * stride if self.transposed else index - origin
                moved = self._at(slot, axis, index, slot.is_inside, slot.tap * kernel + tap)
                walk_axis(moved, axis + 1, visit)

        return lambda visit: walk_axis(lines[0], 0, visit)

    def _range(self, axis: int, position: Value) -> tuple[Value, Value, Value]:
        """The first pixel to read, the one after the last, and where taps are counted from."""
        k, names = self.k, ("kernel", "stride", "pad", "limit")
        kernel, stride, pad, limit = (k.argument(f"{name}{axis}") for name in names)
        if self.transposed:
            origin = position + pad
            first = k.max(origin - kernel + stride, 0) // stride
            return first, k.min(origin // stride + 1, limit), origin
        origin = position * stride - pad
        return k.max(origin, 0), k.min(origin + kernel, limit), origin


def window_kernel(
    k: Builder,
    kind: Kind,
    rank: int,
    plan: Unrolled | None,
    is_clipped: bool,
    transposed: bool,
    source_type: str,
    other_type: str | None,
) -> None:
    task, neutral = k.parameters(2)
    last, row_bytes, group = rank - 1, k.argument("row_bytes"), plan.group if plan else 1
    source, other = Access(source_type), Access(other_type or "float32")
    buffer = neutral + row_bytes
    slots = (_ClippedSlots if is_clipped else _Slots)(k, plan, transposed, neutral)
    start, writes_taps = k.floats(_LOWEST if kind == "max" else 0), kind == "max" and other_type
    filler = from_float(k.floats(-math.inf if kind == "max" else 0), source_type)
    with k.loop(0, k.argument("channels"), k.lanes) as at:
        k.store(k.floats(0), neutral, at * 4)
    with k.loop(0, k.argument("channels"), k.lanes) as at:
        k.store(filler, neutral, at * source.size)
    if kind == "correlate":
        partial = k.argument("partial") + task * k.argument("partial_bytes")
        with k.loop(0, k.argument("partial_bytes"), k.lanes * 4) as at:
            k.store(start, partial, at)

    def channels(
        visit_taps: Callable[[_Visit], None], owns: list[Value], target: Value, coming: list[Value]
    ) -> None:
        """`owns` are the group's pixels in `other`. `coming` are pixels to prefetch."""

        def body(at: Value, mask: Value | None) -> None:
            totals = [k.variable(start) for _ in owns]
            no_tap = k.splat(k.argument("taps").cast("sitofp", "float"))
            winners = [k.variable(no_tap) for _ in owns]
            factors = [read(k, other, own + at * other.size) for own in owns if kind == "correlate"]
            loaded: dict[str, Value] = {}

            def load(access: Access, address: Value) -> Value:
                if address.text not in loaded:
                    loaded[address.text] = read(k, access, address + at * access.size)
                return loaded[address.text]

            def visit(tap: Value, pixels: dict[int, _Slot]) -> None:
                number = k.splat(tap.cast("sitofp", "float"))
                if kind == "weigh":
                    weights = load(other, k.argument("other") + tap * k.argument("other_step"))
                elif kind == "correlate":
                    place = partial + tap * row_bytes + at * 4
                    correlation = k.load(k.vector(), place)
                for pixel, slot in pixels.items():
                    value, total = load(source, slot.source), totals[pixel]
                    if kind == "sum":
                        total.add(value)
                    elif kind == "max":
                        better = value > total.get()
                        winners[pixel].set(k.select(better, number, winners[pixel].get()))
                        total.set(k.max(total.get(), value))
                    elif kind == "select":
                        total.add(k.select(load(other, slot.other).equals(number), value, 0))
                    elif kind == "weigh":
                        total.set(k.fma(value, weights, total.get()))
                    else:
                        correlation = k.fma(value, factors[pixel], correlation)
                if kind == "correlate":
                    k.store(correlation, place)

            visit_taps(visit)
            for place in coming:
                k.prefetch(place, at * source.size)
            for pixel, own in enumerate(owns):
                if kind != "correlate":
                    k.store(totals[pixel].get(), target + row_bytes * pixel, at * 4)
                if writes_taps:
                    write(k, other, winners[pixel].get(), own + at * other.size, mask=mask)

        if writes_taps:
            walk.vectors(k, k.integer(0), k.argument("channels"), body)
        else:
            with k.loop(0, k.argument("channels"), k.lanes) as at:
                body(at, None)

    count, tasks, width = k.argument("lines"), k.argument("tasks"), k.argument(f"size{last}")
    # Where pixels past the end of a line write their taps, or read a gradient of zero.
    nowhere = buffer + k.argument("batch") * row_bytes if writes_taps else neutral
    with k.loop(count * task // tasks, count * (task + 1) // tasks) as line:
        image, positions = line, list[Value]()
        for axis in reversed(range(last)):
            positions.insert(0, image % k.argument(f"size{axis}"))
            image = image // k.argument(f"size{axis}")
        bases = [k.argument(n) + image * k.argument(f"{n}_step") for n in ("source", "other")]
        lines = slots.lines(_Slot(k.constant("i1", 1), bases[0], bases[1], k.integer(0)), positions)
        own = bases[1]
        for axis, position in enumerate(positions):
            own = own + position * k.argument(f"other_step{axis}")

        with k.loop(0, width, k.argument("batch")) as first:
            pixels = k.min(width - first, k.argument("batch"))
            with k.loop(first, first + pixels, group) as x:
                step = k.argument(f"other_step{last}")
                owns = [
                    k.select(x + n < width, own + (x + n) * step, nowhere) for n in range(group)
                ]
                target = buffer + (x - first) * row_bytes
                channels(slots.taps(lines, [*positions, x]), owns, target, slots.coming(lines, x))
            if kind != "correlate":
                where = line * width + first, pixels, 0, k.argument("channels")
                k.call(k.argument("epilogue"), buffer, row_bytes, *where, task)
