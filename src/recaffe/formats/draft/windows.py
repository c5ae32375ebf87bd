"""Convolutions and poolings, with their settings in the form that most toolchains read."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.formats.draft.model import Array, Draft, Value
from recaffe.graph.ops import Shape, Window


def window_of(kernel: Sequence[int], stride: Sequence[int] = (), pad: Sequence[int] = ()) -> Window:
    ones = (1,) * len(kernel)
    return Window(tuple(kernel), tuple(stride) or ones, tuple(pad) or (0,) * len(kernel), ones)


def window_settings(window: Window) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    names = ("kernel_size", "stride", "pad", "dilation")
    for name, default, sizes in zip(names, (None, 1, 0, 1), window, strict=True):
        if len(set(sizes)) == 1:
            settings |= {} if sizes[0] == default else {name: sizes[:1]}
        elif len(sizes) == 2 and name != "dilation":
            stem = name.removesuffix("_size")
            settings |= {f"{stem}_h": sizes[0], f"{stem}_w": sizes[1]}
        else:
            settings[name] = sizes
    return settings


def extents(window: Window) -> Shape:
    return tuple((k - 1) * d + 1 for k, d in zip(window.kernel, window.dilation, strict=True))


def convolve(
    draft: Draft,
    x: Value,
    weights: Sequence[Array],
    window: Window,
    groups: int = 1,
    *,
    transposed: bool = False,
    frozen: bool = False,
) -> Value:
    """A Convolution or a Deconvolution. `weights` are the kernels, and any bias."""
    axes = zip(x.shape[2:], extents(window), window.stride, window.pad, strict=True)
    if transposed:
        channels, size = (
            weights[0].shape[1] * groups,
            [s * (n - 1) + k - 2 * p for n, k, s, p in axes],
        )
    else:
        channels, size = len(weights[0]), [(n + 2 * p - k) // s + 1 for n, k, s, p in axes]
    return draft.add(
        "Deconvolution" if transposed else "Convolution",
        [x],
        (x.shape[0], channels, *size),
        weights,
        frozen,
        num_output=channels,
        group=groups,
        bias_term=len(weights) > 1,
        **window_settings(window),
    )


def pooled_shape(shape: Shape, window: Window, round_up: bool) -> Shape:
    """The top of a Pooling layer. Only one that pads drops a window that starts outside."""
    sizes = []
    for n, kernel, stride, pad, _ in zip(shape[2:], *window, strict=True):
        last = (n + 2 * pad - kernel + (stride - 1) * round_up) // stride
        sizes.append(last + 1 - (any(window.pad) and last * stride >= n + pad))
    return (*shape[:2], *sizes)


def pool(
    draft: Draft, x: Value, method: str, window: Window, round_up: bool = False, **settings: Any
) -> Value:
    mode = "CEIL" if round_up or set(window.stride) == {1} else "FLOOR"
    settings |= window_settings(window)
    shape = pooled_shape(x.shape, window, round_up)
    return draft.add("Pooling", [x], shape, pool=method, round_mode=mode, **settings)


def global_pool(draft: Draft, x: Value, method: str) -> Value:
    shape = x.shape[:2] + (1,) * (x.ndim - 2)
    return draft.add("Pooling", [x], shape, pool=method, global_pooling=True)


def window_areas(size: Shape, window: Window, starts: Sequence[int], ends: Sequence[int]) -> Array:
    """How much of each of `size` windows lies from `starts` to `ends`, where the image is at 0."""
    lengths = []
    for count, start, end, kernel, stride, pad, _ in zip(size, starts, ends, *window, strict=True):
        first = np.arange(count) * stride - pad
        lengths.append(np.maximum(np.minimum(first + kernel, end) - np.maximum(first, start), 1))
    return np.asarray(functools.reduce(np.multiply.outer, lengths))
