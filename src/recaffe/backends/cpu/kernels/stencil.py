"""Windows that keep channels apart: pooling, depthwise convolution, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from recaffe.backends.cpu.kernels.epilogue import Epilogue, epilogue_call
from recaffe.backends.cpu.kernels.launch import (
    Call,
    Launch,
    Machine,
    NewScratch,
    ceil_div,
    round_up,
)
from recaffe.backends.cpu.kernels.reduction import sum_launches
from recaffe.backends.cpu.kernels.stencil_kernel import Kind, Unrolled, slot_count, window_kernel
from recaffe.codegen.jit import Kernel
from recaffe.graph.ops import Window
from recaffe.graph.views import View

_MOST_UNROLLED = 64
_PIXELS_AT_ONCE = 4
_BUFFER_BYTES = 8 << 10
_NAMES = {"sum": "pool", "max": "pool", "select": "pool"}


def window_launch(
    machine: Machine,
    kind: Kind,
    window: Window,
    transposed: bool,
    source: View,
    other: View | None,
    epilogue: Epilogue,
) -> Launch:
    """Pool or convolve each channel alone. Channels are innermost in `source` and `other`."""
    launch = _launch(machine, kind, window, transposed, source, other, epilogue.shape, {})
    fused_map = epilogue_call(epilogue.by_pixel(), launch.call.arguments["batch"])
    return launch._replace(
        call=Call(launch.call.kernel, {**launch.call.arguments, "epilogue": fused_map})
    )


def depthwise_gradient_launches(
    machine: Machine, window: Window, x: View, y: View, output: View, new_scratch: NewScratch
) -> list[Launch]:
    """A depthwise convolution's weight gradient.

    `output` is (taps, channels). Each task sums its own lines first.
    """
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
    counts = [slot_count(*span, transposed) for span in spans]
    # A gradient's taps repeat with the stride, so whole strides have them in fixed places.
    period = window.stride[-1] if transposed else 1
    group = round_up(_PIXELS_AT_ONCE if math.prod(counts) <= 9 else 1, period)
    if group * math.prod(counts) <= _MOST_UNROLLED:
        plan = Unrolled(tuple(spans), window.pad[-1] % period, group)
    else:
        plan, group = None, 1
    is_clipped = plan is None and max(window.dilation) == 1
    if is_clipped:
        counts = [*map(min, counts, source.shape[2:])]
    lines, row_bytes = batch * math.prod(size[:-1]), round_up(channels, machine.lanes) * 4
    cycles = lines * size[-1] * (row_bytes // 64 + 1) * (math.prod(counts) + 4)
    pixels = round_up(max(_BUFFER_BYTES // row_bytes, 1), group)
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
    for axis, numbers in enumerate(zip(size, source.shape[2:], counts, *window, strict=True)):
        names = ("size", "limit", "slots", "kernel", "stride", "pad", "dilation")
        arguments |= {f"{name}{axis}": n for name, n in zip(names, numbers, strict=True)}
    arguments |= extra
    types = source.dtype, other.dtype if other else None
    settings = (kind, len(size), plan, is_clipped, transposed, *types)
    call = Call(Kernel(window_kernel, settings), arguments)
    return Launch(call, arguments["tasks"], _NAMES.get(kind, "depthwise"), (pixels + 2) * row_bytes)
