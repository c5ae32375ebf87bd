"""Windows that keep channels apart: pooling, depthwise convolution, and their gradients.

Every output pixel gathers from a fixed number of slots. A slot that falls outside the image
points at a row of neutral values, so the loop over channels has no branch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from recaffe.backends.cpu.codegen.access import Access, from_float, read, write
from recaffe.backends.cpu.codegen.builder import Builder, Operand, Value
from recaffe.backends.cpu.codegen.jit import Kernel
from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.finish import Epilogue, finish_call
from recaffe.backends.cpu.kernels.launch import (
    Call,
    Launch,
    Machine,
    NewScratch,
    ceil_div,
    round_up,
)
from recaffe.backends.cpu.kernels.reduction import sum_launches
from recaffe.graph.ops import Window
from recaffe.graph.views import View

# What `other` is: for "max", the tap numbers to write; for "select", those to read; for "weigh",
# the (taps, channels) weights; for "correlate", the gradient of the convolution's output.
Kind = Literal["sum", "max", "select", "weigh", "correlate"]
_LOWEST = float(np.finfo(np.float32).min)
_MOST_UNROLLED = 27
_BUFFER_BYTES = 8 << 10
_NAMES = {"sum": "pool", "max": "pool", "select": "pool"}


class _Axis(NamedTuple):
    """What is baked in about one spatial axis. A large window's size is an argument instead."""

    kernel: int | None
    stride: int | None
    dilation: int


class _Slot(NamedTuple):
    is_inside: Value
    source: Value
    # For "select", the address of the tap numbers.
    other: Value
    tap: Value


def _slot_count(kernel: int, stride: int, dilation: int, transposed: bool) -> int:
    return ceil_div(kernel, stride) if transposed and dilation == 1 else kernel


def window_launch(
    machine: Machine,
    kind: Kind,
    window: Window,
    transposed: bool,
    source: View,
    other: View | None,
    epilogue: Epilogue,
) -> Launch:
    """Channels are innermost in `source` and `other`."""
    launch = _launch(machine, kind, window, transposed, source, other, epilogue.shape, {})
    finish = finish_call(epilogue.by_pixel(), launch.call.arguments["batch"])
    return launch._replace(
        call=Call(launch.call.kernel, {**launch.call.arguments, "finish": finish})
    )


def depthwise_gradient_launches(
    machine: Machine, window: Window, x: View, y: View, output: View, new_scratch: NewScratch
) -> list[Launch]:
    """`output` is (taps, channels). Each task sums its own lines first."""
    lines = y.size // (y.shape[1] * y.shape[-1])
    tasks = min(max(machine.tasks_for(y.size), ceil_div(lines * y.shape[-1], 8192)), lines)
    partial = new_scratch((tasks, output.shape[0], round_up(output.shape[1], machine.lanes)))
    extra = {"partial": partial, "partial_bytes": partial.strides[0] * 4, "tasks": tasks}
    launch = _launch(machine, "correlate", window, False, x, y, y.shape, extra)
    used = partial.box((0, 0, 0), (tasks, *output.shape))
    launches = [launch, *sum_launches(machine, used, output, new_scratch)]
    return [each._replace(name=launch.name) for each in launches]


def _launch(
    machine: Machine,
    kind: Kind,
    window: Window,
    transposed: bool,
    source: View,
    other: View | None,
    shape: Sequence[int],
    extra: dict[str, Any],
) -> Launch:
    batch, channels, *size = shape
    spans = list(zip(window.kernel, window.stride, window.dilation, strict=True))
    counts = [_slot_count(*span, transposed) for span in spans]
    is_small = math.prod(counts) <= _MOST_UNROLLED
    axes = tuple(_Axis(*span) if is_small else _Axis(None, None, span[2]) for span in spans)
    lines, row_bytes = batch * math.prod(size[:-1]), round_up(channels, machine.lanes) * 4
    cycles = lines * size[-1] * (row_bytes // 64 + 1) * (math.prod(counts) + 4)
    pixels = max(_BUFFER_BYTES // row_bytes, 1)
    arguments: dict[str, Any] = {
        "source": source,
        "other": other or 0,
        "lines": lines,
        "tasks": min(machine.tasks_for(cycles), lines),
        "channels": channels,
        "row_bytes": row_bytes,
        "batch": pixels,
        "taps": math.prod(window.kernel),
    }
    for name, view in (("source", source), ("other", other)):
        steps = [step * view.item_size for step in view.strides] if view else [0]
        steps += [0] * (len(shape) - len(steps))
        arguments[f"{name}_step"] = steps[0]
        arguments |= {f"{name}_step{axis}": step for axis, step in enumerate(steps[2:])}
    for axis, numbers in enumerate(zip(size, source.shape[2:], counts, *window[:3], strict=True)):
        names = ("size", "limit", "slots", "kernel", "stride", "pad")
        arguments |= {f"{name}{axis}": n for name, n in zip(names, numbers, strict=True)}
    arguments |= extra
    settings = (kind, axes, transposed, source.dtype, other.dtype if other else None)
    call = Call(Kernel(window_kernel, settings), arguments)
    return Launch(call, arguments["tasks"], _NAMES.get(kind, "depthwise"), (pixels + 1) * row_bytes)


def window_kernel(
    k: Builder,
    kind: Kind,
    axes: tuple[_Axis, ...],
    transposed: bool,
    source_type: str,
    other_type: str | None,
) -> None:
    task, neutral = k.parameters(2)
    last, row_bytes = len(axes) - 1, k.argument("row_bytes")
    source, other = Access(source_type), Access(other_type or "float32")
    buffer, is_small = neutral + row_bytes, axes[0].kernel is not None
    start = k.floats(_LOWEST if kind == "max" else 0)
    # In bfloat16 the lowest float32 would round to this anyway.
    filler = from_float(k.floats(-math.inf if kind == "max" else 0), source_type)
    with k.loop(0, k.argument("channels"), k.lanes) as at:
        k.store(filler, neutral, at * source.size)
    if kind == "correlate":
        partial = k.argument("partial") + task * k.argument("partial_bytes")
        with k.loop(0, k.argument("partial_bytes"), k.lanes * 4) as at:
            k.store(start, partial, at)

    def moved(slot: _Slot, axis: int, position: Value, number: Operand) -> _Slot:
        """`slot`, with its place on one more axis."""
        baked, number = axes[axis], k.integer(number)
        kernel = baked.kernel or k.argument(f"kernel{axis}")
        stride = baked.stride or k.argument(f"stride{axis}")
        pad, is_inside, tap = k.argument(f"pad{axis}"), slot.is_inside, number
        if not transposed:
            index = position * stride - pad + number * baked.dilation
        elif baked.dilation == 1:
            index, tap = (
                (position + pad) // stride - number,
                (position + pad) % stride + number * stride,
            )
            is_inside = is_inside & (tap < kernel)
        else:
            reach = position + pad - number * baked.dilation
            index = reach // stride
            is_inside = is_inside & (reach >= 0) & (reach % stride).equals(0)
        return _Slot(
            is_inside & index.within(k.argument(f"limit{axis}")),
            slot.source + index * k.argument(f"source_step{axis}"),
            slot.other + index * k.argument(f"other_step{axis}"),
            slot.tap * kernel + tap,
        )

    def unrolled(slots: list[_Slot], axis: int, position: Value) -> list[_Slot]:
        kernel, stride, dilation = axes[axis]
        numbers = range(_slot_count(kernel or 0, stride or 1, dilation, transposed))
        return [moved(slot, axis, position, n) for slot, n in itertools.product(slots, numbers)]

    def resolved(slot: _Slot) -> _Slot:
        # A tap that does not exist multiplies zeros, and so may use any weights that do.
        tap = k.select(slot.tap < k.argument("taps"), slot.tap, 0) if transposed else slot.tap
        places = [k.select(slot.is_inside, place, neutral) for place in slot[1:3]]
        return _Slot(slot.is_inside, places[0], places[1], tap)

    def rolled(slot: _Slot, positions: list[Value], visit: Callable[[_Slot], None]) -> None:
        axis = len(axes) - len(positions)
        if not positions:
            return visit(resolved(slot))
        with k.loop(0, k.argument(f"slots{axis}")) as number:
            rolled(moved(slot, axis, positions[0], number), positions[1:], visit)

    def pixel(
        visit_slots: Callable[[Callable[[_Slot], None]], None], own: Value, target: Value
    ) -> None:
        """`own` is this pixel in `other`."""

        def body(at: Value, mask: Value | None) -> None:
            total = k.variable(start)
            winner = k.variable(k.splat(k.argument("taps").cast("sitofp", "float")))
            factor = read(k, other, own + at * other.size) if kind == "correlate" else start

            def visit(slot: _Slot) -> None:
                value = read(k, source, slot.source + at * source.size)
                number = k.splat(slot.tap.cast("sitofp", "float"))
                if kind == "sum":
                    total.add(value)
                elif kind == "max":
                    better = value > total.get()
                    if other_type:
                        winner.set(k.select(better, number, winner.get()))
                    total.set(k.select(better, value, total.get()))
                elif kind == "select":
                    chosen = read(k, other, slot.other + at * other.size).equals(number)
                    total.add(k.select(chosen, value, 0))
                elif kind == "weigh":
                    weights = k.argument("other") + slot.tap * k.argument("other_step")
                    total.set(k.fma(value, k.load(k.vector(), weights, at * 4), total.get()))
                else:
                    place = partial + slot.tap * row_bytes + at * 4
                    k.store(k.fma(value, factor, k.load(k.vector(), place)), place)

            visit_slots(visit)
            if kind != "correlate":
                k.store(total.get(), target, at * 4)
            if kind == "max" and other_type:
                write(k, other, winner.get(), own + at * other.size, mask=mask)

        if kind == "max" and other_type:
            walk.vectors(k, k.integer(0), k.argument("channels"), body)
        else:
            with k.loop(0, k.argument("channels"), k.lanes) as at:
                body(at, None)

    lines, tasks, width = k.argument("lines"), k.argument("tasks"), k.argument(f"size{last}")
    with k.loop(lines * task // tasks, lines * (task + 1) // tasks) as line:
        image, positions = line, list[Value]()
        for axis in reversed(range(last)):
            positions.insert(0, image % k.argument(f"size{axis}"))
            image = image // k.argument(f"size{axis}")
        bases = [k.argument(n) + image * k.argument(f"{n}_step") for n in ("source", "other")]
        origin = _Slot(k.constant("i1", 1), bases[0], bases[1], k.integer(0))
        own, outer = origin.other, [origin]
        for axis, position in enumerate(positions):
            own = own + position * k.argument(f"other_step{axis}")
            outer = unrolled(outer, axis, position)

        with k.loop(0, width, k.argument("batch")) as first:
            count = k.min(width - first, k.argument("batch"))
            with k.loop(first, first + count) as x:
                slots = [resolved(slot) for slot in unrolled(outer, last, x)]

                def visit_slots(visit: Callable[[_Slot], None]) -> None:
                    for slot in slots:
                        visit(slot)
                    if not is_small:
                        rolled(origin, [*positions, x], visit)

                here = own + x * k.argument(f"other_step{last}")
                pixel(visit_slots, here, buffer + (x - first) * row_bytes)
            if kind != "correlate":
                where = line * width + first, count, 0, k.argument("channels")
                k.call(k.argument("finish"), buffer, row_bytes, *where)
