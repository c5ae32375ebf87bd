"""Convolution and pooling. Every overhang is written as padding, on which runtimes agree."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.convert.to_onnx.builder import Builder, Value
from recaffe.errors import DefinitionError
from recaffe.graph.ops import Shape, Window

_LOWEST = float(np.finfo(np.float32).min)


def convolution(
    g: Builder, inputs: Sequence[Value], window: Window, groups: int, inner: Shape, outer: Shape
) -> Value:
    pads = [*window.pad, *_end_pads(window, inner, outer)]
    return g.Conv(*inputs, group=groups, pads=pads, **_attributes(window))


def deconvolution(
    g: Builder, inputs: Sequence[Value], window: Window, groups: int, inner: Shape, outer: Shape
) -> Value:
    """A ConvTranspose from `outer` sizes to `inner` ones."""
    overhangs = _overhangs(window, inner, outer)
    return g.ConvTranspose(
        *inputs,
        group=groups,
        pads=[*window.pad, *(max(n, 0) for n in overhangs)],
        output_padding=[max(-n, 0) for n in overhangs],
        **_attributes(window),
    )


def mean_pool(g: Builder, x: Value, window: Window, inner: Shape, outer: Shape) -> Value:
    """An AveragePool whose divisor is always the size of the kernel."""
    x, attributes = _pooling(g, x, window, inner, outer, 0.0)
    return g.AveragePool(x, count_include_pad=1, **attributes)


def max_pool(g: Builder, x: Value, window: Window, inner: Shape, outer: Shape) -> Value:
    x, attributes = _pooling(g, x, window, inner, outer, _LOWEST)
    return g.MaxPool(x, **attributes)


def winning_taps(
    g: Builder, x: Value, maxima: Value, window: Window, inner: Shape, outer: Shape
) -> Value:
    """The first tap that sees each maximum. Runtimes disagree on MaxPool's own indices."""
    x = _padded(g, x, window.pad, _end_pads(window, inner, outer), -math.inf)
    axes = list(range(2, 2 + len(inner)))
    winners = g.value(float(math.prod(window.kernel)))
    for number, tap in reversed(list(enumerate(np.ndindex(window.kernel)))):
        stops = np.add(tap, np.multiply(np.subtract(outer, 1), window.stride)) + 1
        seen = g.Slice(x, tap, stops, axes, window.stride)
        winners = g.Where(g.Equal(seen, maxima), float(number), winners)
    return winners


def _pooling(
    g: Builder, x: Value, window: Window, inner: Shape, outer: Shape, outside: float
) -> tuple[Value, dict[str, Any]]:
    if len(inner) > 3:
        raise DefinitionError(f"ONNX runtimes pool over at most 3 axes, and this has {len(inner)}")
    attributes: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.stride}
    ends = _end_pads(window, inner, outer)
    # Runtimes refuse a window that lies wholly in the padding.
    if any(pad >= size for pad, size in zip(ends, window.kernel, strict=True)):
        return _padded(g, x, window.pad, ends, outside), attributes
    return x, attributes | {"pads": [*window.pad, *ends]}


def _padded(g: Builder, x: Value, starts: Shape, ends: Shape, fill: float) -> Value:
    return g.Pad(x, [0, 0, *starts, 0, 0, *ends], fill) if any(starts + ends) else x


def _overhangs(window: Window, inner: Shape, outer: Shape) -> Shape:
    """How far the last window reaches past the end of each axis."""
    return tuple(
        (count - 1) * stride + (kernel - 1) * dilation + 1 - pad - n
        for n, count, kernel, stride, pad, dilation in zip(inner, outer, *window, strict=True)
    )


def _end_pads(window: Window, inner: Shape, outer: Shape) -> Shape:
    """The padding after each axis: the same as before it, wherever that gives the same windows."""
    overhangs = _overhangs(window, inner, outer)
    return tuple(
        pad if overhang <= pad < overhang + stride else max(overhang, 0)
        for overhang, pad, stride in zip(overhangs, window.pad, window.stride, strict=True)
    )


def _attributes(window: Window) -> dict[str, Shape]:
    return {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}
