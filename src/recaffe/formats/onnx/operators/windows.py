"""Convolution and pooling. ONNX may pad each side differently, and Caffe's layers cannot."""

from __future__ import annotations

import math

import numpy as np

from recaffe.formats.draft.arithmetic import add, maximum, multiply
from recaffe.formats.draft.arranging import pad, take
from recaffe.formats.draft.model import Draft, NoExactForm, Value
from recaffe.formats.draft.windows import (
    convolve,
    extents,
    global_pool,
    pool,
    pooled_shape,
    window_areas,
)
from recaffe.formats.onnx.node import Node, operator
from recaffe.graph.ops import Shape, Window

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _window(node: Node, kernel: Shape) -> tuple[Window, Shape]:
    """The window, whose pad is that before the image, and the pad after the image."""
    rank = len(kernel)
    stride, dilation = (
        tuple(node.attribute(name, [1] * rank)) for name in ("strides", "dilations")
    )
    pads = tuple(node.attribute("pads", [0] * 2 * rank))
    window = Window(kernel, stride, pads[:rank], dilation)
    if node.require("auto_pad", *_AUTO_PADS).startswith("SAME") and node.kind != "ConvTranspose":
        axes = zip(node.x.shape[2:], extents(window), stride, strict=True)
        return _centred(node, window, [max((n - 1) // s * s + k - n, 0) for n, k, s in axes])
    return window, pads[rank:]


def _centred(node: Node, window: Window, totals: list[int]) -> tuple[Window, Shape]:
    less, more = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    if node.attribute("auto_pad", "") == "SAME_UPPER":
        return window._replace(pad=less), more
    return window._replace(pad=more), less


@operator("Conv")
def conv(draft: Draft, node: Node) -> Value:
    node.ignore("kernel_shape")
    x, kernels, bias = node.x, node.constant(1, "weight"), node.constant(2, "bias", None)
    window, after = _window(node, kernels.shape[2:])
    margins = np.array([window.pad, after])
    if padding := draft.made_by(x, "Pad"):
        settings = padding.definition.pad_param
        earlier = np.array([settings.before, settings.after])
        if settings.mode == settings.CONSTANT and not settings.value and not earlier[:, :2].any():
            x, margins = padding.bottoms[0], margins + earlier[:, 2:]
    even = np.maximum(margins.min(0), 0)
    x = pad(draft, x, *(margins - even).tolist())
    weights = [kernels] if bias is None else [kernels, bias]
    window = window._replace(pad=tuple(even.tolist()))
    return convolve(draft, x, weights, window, node.attribute("group", 1))


@operator("ConvTranspose")
def conv_transpose(draft: Draft, node: Node) -> Value:
    node.ignore("kernel_shape")
    x, kernels, bias = node.x, node.constant(1, "weight"), node.constant(2, "bias", None)
    window, after = _window(node, kernels.shape[2:])
    size, stride = np.array(x.shape[2:]), np.array(window.stride)
    extra = np.array(node.attribute("output_padding", [0] * len(size)))
    is_same = node.attribute("auto_pad", "").startswith("SAME")
    if (wanted := node.attribute("output_shape", size * stride if is_same else None)) is not None:
        totals = (size - 1) * stride + extents(window) + extra - wanted[-len(size) :]
        window, after = _centred(node, window, np.maximum(totals, 0).tolist())
        extra -= np.minimum(totals, 0)
    crops = np.array([window.pad, after - extra])
    even = np.maximum(crops.min(0), 0)
    # Places that are added after the product get the bias too.
    weights = [kernels] if bias is None or (crops < 0).any() else [kernels, bias]
    window = window._replace(pad=tuple(even.tolist()))
    y = convolve(draft, x, weights, window, node.attribute("group", 1), transposed=True)
    y = pad(draft, y, *(even - crops).tolist())
    if bias is not None and len(weights) == 1:
        return add(draft, y, bias.reshape(-1, *[1] * len(size)), False)
    return y


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pooling(draft: Draft, node: Node) -> Value:
    return global_pool(draft, node.x, "MAX" if node.kind == "GlobalMaxPool" else "AVE")


def _pooling(node: Node) -> tuple[Window, Shape, Shape, bool]:
    """The window, the pad after the image, the result's shape and whether that is rounded up."""
    window, after = _window(node, tuple(node.attribute("kernel_shape")))
    round_up = bool(node.attribute("ceil_mode", 0)) and node.attribute("auto_pad", "") != "VALID"
    sizes = []
    axes = zip(node.x.shape[2:], extents(window), window.stride, window.pad, after, strict=True)
    for n, extent, stride, start, end in axes:
        if not 0 <= min(start, end) <= max(start, end) < extent:
            raise NoExactForm("its pads must be smaller than its kernel")
        last = (n + start + end - extent + (stride - 1) * round_up) // stride
        sizes.append(last + 1 - (last * stride >= n + start))
    return window, after, (*node.x.shape[:2], *sizes), round_up


def _padded_pool(draft: Draft, x: Value, method: str, window: Window, shape: Shape) -> Value:
    """Pooling of an image that is first padded as far as the windows reach."""
    axes = zip(x.shape[2:], shape[2:], *window, strict=True)
    reach = [max((count - 1) * s + k - n - p, 0) for n, count, k, s, p, _ in axes]
    # Every window that sees the padding sees the edge, so copies of it change no maximum.
    x = pad(draft, x, window.pad, reach, "EDGE" if method == "MAX" else "CONSTANT")
    return pool(draft, x, method, window._replace(pad=(0,) * len(reach)))


@operator("MaxPool")
def max_pool(draft: Draft, node: Node) -> Value:
    node.ignore("storage_order")
    x, (window, _, shape, round_up) = node.x, _pooling(node)
    if extents(window) != window.kernel:
        return _dilated_maximum(draft, x, window, shape)
    for mode in (round_up, not round_up):
        if pooled_shape(x.shape, window, mode) == shape:
            return pool(draft, x, "MAX", window, mode)
    return _padded_pool(draft, x, "MAX", window, shape)


def _dilated_maximum(draft: Draft, x: Value, window: Window, shape: Shape) -> Value:
    for axis, (kernel, stride, start, dilation) in enumerate(zip(*window, strict=True), 2):
        taps = np.arange(shape[axis]) * stride - start + np.arange(kernel)[:, None] * dilation
        inside = (taps >= 0) & (taps < x.shape[axis])
        if not inside.any(0).all():
            raise NoExactForm("one of its windows sees only padding")
        # A tap outside the image repeats another of its window.
        taps = np.where(inside, taps, np.where(inside, taps, -1).max(0))
        x = maximum(draft, [take(draft, x, axis, row) for row in taps.tolist()])
    return x


@operator("AveragePool")
def average_pool(draft: Draft, node: Node) -> Value:
    x, (window, after, shape, round_up) = node.x, _pooling(node)
    counts_pad = bool(node.attribute("count_include_pad", 0))
    if extents(window) != window.kernel:
        raise NoExactForm("dilations are not supported")
    if window.pad == after and pooled_shape(x.shape, window, round_up) == shape:
        return pool(draft, x, "AVE", window, round_up, avg_include_pad=counts_pad or not any(after))
    starts = [-start * counts_pad for start in window.pad]
    ends = [n + end * counts_pad for n, end in zip(x.shape[2:], after, strict=True)]
    correction = math.prod(window.kernel) / window_areas(shape[2:], window, starts, ends)
    y = _padded_pool(draft, x, "AVE", window, shape)
    return y if (correction == 1).all() else multiply(draft, y, correction)
