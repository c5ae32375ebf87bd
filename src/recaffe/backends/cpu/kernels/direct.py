"""Convolution and its gradients as products. Inputs are padded as far as a window reaches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from recaffe.backends.cpu.kernels.contraction import contraction_launch, split_run
from recaffe.backends.cpu.kernels.epilogue import Epilogue
from recaffe.backends.cpu.kernels.launch import Launch, Machine, NewScratch, ceil_div, interleaved
from recaffe.backends.cpu.kernels.outer import Factor, outer_launches
from recaffe.backends.cpu.kernels.rows import Rows, Run
from recaffe.graph.ops import Shape, Window
from recaffe.graph.views import View

_LONGEST_RUN = 1024
_NARROW_PIXEL = 128
_INTERLEAVED_ELEMENTS = 32 << 10


def _pixels(x: View, size: Shape, stride: Shape) -> View:
    """Channel 0 at every `stride`th pixel."""
    steps = [step * s for step, s in zip(x.strides[2:], stride, strict=True)]
    return x._replace(shape=(x.shape[0], *size), strides=(x.strides[0], *steps))


def _tap_offsets(x: View, window: Window) -> list[int]:
    axes = zip(window.kernel, window.dilation, x.strides[2:], strict=True)
    return [*map(sum, itertools.product(*([t * d * s for t in range(n)] for n, d, s in axes)))]


def _joined(runs: Iterable[Run], step: int) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        if joined and joined[-1].steps + run.steps <= _LONGEST_RUN:
            offset, line, steps = joined[-1]
            if (run.offset, run.line) == (offset + steps * step, line + steps):
                joined[-1] = Run(offset, line, steps + run.steps)
                continue
        joined.append(run)
    return joined


def _channel_rows(x: View, starts: View, taps: Iterable[tuple[int, int]], panels: View) -> Rows:
    """The windows of x as rows of A, given each tap's number and offset. Channels are innermost."""
    words = panels.shape[3]
    runs = (
        Run(offset * x.item_size + part.offset, tap * words + part.line, part.steps)
        for tap, offset in taps
        for part in split_run(words, 4)
    )
    return Rows(starts, _joined(runs, 4), 4, words * 4)


def forward_launch(
    machine: Machine, window: Window, planar: bool, x: View, panels: View, epilogue: Epilogue
) -> Launch:
    """A convolution as one product.

    With `planar`, x is dense along its rows, and the panels' lines are in Caffe's order.
    """
    starts = _pixels(x, epilogue.shape[2:], window.stride)
    offsets = _tap_offsets(x, window)
    if planar:
        lines, words = offsets[:: window.kernel[-1]], panels.shape[3]
        channels, plane = panels.shape[2] // len(lines), x.strides[1] * x.item_size
        firsts = [c * plane + line * x.item_size for c in range(channels) for line in lines]
        runs = [Run(first, number * words, words) for number, first in enumerate(firsts)]
        rows = Rows(starts, runs, 4, channels * plane)
    else:
        rows = _channel_rows(x, starts, enumerate(offsets), panels)
    return contraction_launch(machine, rows, panels, epilogue.by_pixel(), _name("direct", x))


def transposed_launches(
    machine: Machine, window: Window, y: View, panels: View, epilogue: Epilogue
) -> list[Launch]:
    """A convolution's data gradient, which is also a deconvolution.

    Outputs that are a whole number of strides apart see the same taps: a convolution each.
    """
    size, launches = epilogue.shape[2:], []
    # Narrow pixels of different phases share cache lines, so one task writes them all.
    tasks, written = 0, epilogue.outputs[0]
    if math.prod(window.stride) > 1 and written.shape[1] <= _NARROW_PIXEL:
        tasks = max(machine.tasks_for(written.size), written.size // _INTERLEAVED_ELEMENTS)
    numbers = [math.prod(window.kernel[axis + 1 :]) for axis in range(len(size))]
    for phase in itertools.product(*map(range, map(min, window.stride, size))):
        axes = []
        for at, n, s, p, d, step, number in zip(
            phase, *window, y.strides[2:], numbers, strict=True
        ):
            places = [(tap, at + p - tap * d) for tap in range(n)]
            axes.append([(tap * number, i // s * step) for tap, i in places if i % s == 0])
        taps = [(sum(t for t, _ in c), sum(o for _, o in c)) for c in itertools.product(*axes)]
        counts = tuple(
            ceil_div(n - at, s) for n, at, s in zip(size, phase, window.stride, strict=True)
        )

        def sampled(view: View, phase: Shape = phase, counts: Shape = counts) -> View:
            steps = [step * s for step, s in zip(view.strides[2:], window.stride, strict=True)]
            box = view.box((0, 0, *phase), (*view.shape[:2], *counts))
            return box._replace(strides=(*view.strides[:2], *steps))

        rows = _channel_rows(y, _pixels(y, counts, (1,) * len(size)), taps, panels)
        outputs = epilogue.viewed(sampled).by_pixel()
        launches.append(
            contraction_launch(machine, rows, panels, outputs, _name("direct", y), tasks)
        )
    return [interleaved(launches)] if tasks else launches


def weight_gradient_launches(
    machine: Machine,
    window: Window,
    groups: int,
    planar: bool,
    x: View,
    y: View,
    epilogue: Epilogue,
    new_scratch: NewScratch,
) -> list[Launch]:
    """A convolution's weight gradient, as a sum of outer products.

    Only a kernel of one tap comes out in Caffe's order; others have the outputs innermost.
    """
    size, (outputs, channels) = y.shape[2:], epilogue.shape[:2]
    outputs //= groups
    offsets: Sequence[int] = _tap_offsets(x, window)
    pixels = _pixels(x, size, window.stride)
    left = Factor(pixels, offsets, channels, channels)
    right = Factor(_pixels(y, size, (1,) * len(size)), [0], outputs, outputs)
    spatial = range(3, 3 + len(size))
    order = (0, *spatial, 2, 1)
    if len(offsets) == 1:
        left, right, order = right, left, (0, 1, *spatial, 2)
    elif planar:
        across = window.kernel[-1]
        firsts = [c * x.strides[1] + o for c in range(channels) for o in offsets[::across]]
        left, order = Factor(pixels, firsts, across, channels * x.strides[1]), (0, 2, *spatial, 1)

    def arranged(view: View) -> View:
        strides = (view.strides[0] * outputs, *view.strides)
        return view._replace(shape=(groups, outputs, *view.shape[1:]), strides=strides).permute(
            order
        )

    dtype = x.dtype if x.dtype == y.dtype else "float32"
    name = "direct" if dtype == "float32" else _name("direct", x)
    result = epilogue.viewed(arranged)
    return outer_launches(machine, left, right, groups, dtype, result, new_scratch, name)


def _name(kernel: str, x: View) -> str:
    return kernel + {"float32": "", "bfloat16": " bf16"}.get(x.dtype, " int8")
