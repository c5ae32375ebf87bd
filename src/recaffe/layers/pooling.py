"""Pooling, over any number of spatial axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import pb
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape, Window
from recaffe.graph.tensor import Tensor, replaced
from recaffe.layers.base import Call, Layer, Tops, Weight, register
from recaffe.layers.kernel_geometry import patches, per_axis, trimmed
from recaffe.layers.reduction import top_indices, value_at

# Taps are numbered in float32, which counts exactly up to here.
_MOST_TAPS = 1 << 24
# Of an average's divisors. A larger top is divided an axis at a time.
_LARGEST_TABLE = 1 << 22


def pooled_size(spatial: Shape, window: Window, round_up: bool = True) -> Shape:
    sizes = []
    for n, kernel, stride, pad, _ in zip(spatial, *window, strict=True):
        slack = n + 2 * pad - kernel
        size = (-(-slack // stride) if round_up else slack // stride) + 1
        # Only a padded layer drops a last window that starts outside the image.
        if any(window.pad) and (size - 1) * stride >= n + pad:
            size -= 1
        if size < 1 or n < 1:
            raise ShapeError(
                f"kernel {window.kernel} with pad {window.pad} does not fit the bottom's "
                f"{spatial}; use a larger input, a smaller kernel or global_pooling"
            )
        sizes.append(size)
    return tuple(sizes)


def average_pool(x: Tensor, window: Window, size: Shape, count_padding: bool = True) -> Tensor:
    """The mean of each window, or 0 if it is empty. Padding counts, but not what overhangs it."""
    if window.kernel == x.shape[2:] and not any(window.pad):
        return x.sum(range(2, x.ndim)) * (1 / math.prod(window.kernel))
    lengths = []
    for n, count, kernel, stride, pad, _ in zip(x.shape[2:], size, *window, strict=True):
        starts, margin = np.arange(count) * stride - pad, pad * count_padding
        ends = np.minimum(starts + kernel, n + margin)
        lengths.append(np.maximum(ends - np.maximum(starts, -margin), 1))
    total = fn.sum_pool(x, trimmed(window, x.shape[2:], size), size)
    if all(each.min() == each.max() for each in lengths):
        return total * (1 / math.prod(int(each[0]) for each in lengths))
    if math.prod(size) <= _LARGEST_TABLE:
        return total * x.graph.constant(1 / functools.reduce(np.multiply.outer, lengths))
    for along_axis in np.ix_(*lengths):
        total = total * x.graph.constant(1 / along_axis)
    return total


def _stochastic_pool(call: Call, window: Window, size: Shape, training: bool) -> Tensor:
    (x,) = call.bottoms
    if not training:
        weight = fn.sum_pool(x, window, size)
        return fn.sum_pool(x * x, window, size) / fn.where(weight > 0, weight, math.inf)
    seen = patches(x, window, size)
    # In a race of exponential waits at these rates, each wins in proportion to its rate.
    speeds = fn.relu(seen) / -fn.log(call.uniform(seen.shape))
    # With nothing positive, the first tap is taken: it lies inside the image.
    (winner,) = top_indices(fn.where(speeds > 0, speeds, -fn.positions(seen, 2)), 2, 1)
    return value_at(seen, 2, fn.stop_gradient(winner)).reshape((*x.shape[:2], *size))


def _pool(call: Call, method: int, window: Window, size: Shape, training: bool) -> Tensor:
    (x,) = call.bottoms
    if method == pb.PoolingParameter.AVE:
        return average_pool(x, window, size)
    window = trimmed(window, x.shape[2:], size)
    if method == pb.PoolingParameter.STOCHASTIC:
        return _stochastic_pool(call, window, size, training)
    if math.prod(window.kernel) > _MOST_TAPS:
        # The last axis first, so that the first in row order still wins a tie.
        ones, zeros = (1,) * len(size), (0,) * len(size)
        rows = Window(
            *(p[:-1] + w[-1:] for p, w in zip((ones, ones, zeros, ones), window, strict=True))
        )
        x = fn.max_pool(x, rows, replaced(x.shape[2:], -1, size[-1]))[0]
        window = Window(*(replaced(w, -1, p) for p, w in zip((1, 1, 0, 1), window, strict=True)))
    return fn.max_pool(x, window, size)[0]


def _spatial(shape: Shape) -> Shape:
    if len(shape) < 3 or 0 in shape[2:]:
        raise ShapeError(f"the bottom {shape} needs spatial axes after its batch and channels")
    return shape[2:]


@register("Pooling")
class Pooling(Layer):
    """The maximum, the mean or a random element of each window: (N, C, *in) to (N, C, *out).

    out = ceil((in + 2 * pad - kernel) / stride) + 1. With MAX, a second top gives the position
    of each maximum in its plane. STOCHASTIC draws an element in proportion to its value in
    training, and otherwise gives the expectation, sum(x^2) / sum(x).
    """

    top_count = (1, 2)
    fork_fields = tuple(
        f"pooling_param.{name}"
        for name in ("kernel_size_3d", "stride_3d", "pad_3d", "avg_include_pad")
    )

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.pooling_param
        if len(self.definition.top) == 2 and settings.pool != settings.MAX:
            raise DefinitionError("only MAX pooling has a second top")
        return ()

    def window(self, shape: Shape) -> Window:
        settings, rank = self.definition.pooling_param, len(_spatial(shape))

        def read(field: str, default: int | None) -> Shape:
            intel = f"{field}_3d"
            return per_axis(settings, intel if getattr(settings, intel) else field, rank, default)

        stride, pad = read("stride", 1), read("pad", 0)
        if not settings.global_pooling:
            kernel = read("kernel_size", None)
        elif settings.kernel_size or settings.kernel_h or any(pad) or max(stride) > 1:
            raise DefinitionError("global_pooling takes no kernel size, stride or pad")
        else:
            kernel = shape[2:]
        if any(p and p >= k for p, k in zip(pad, kernel, strict=True)):
            raise DefinitionError(f"pad {pad} must be smaller than the kernel {kernel}")
        return Window(kernel, stride, pad, (1,) * rank)

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.pooling_param, call.bottoms
        window = self.window(x.shape)
        round_up = settings.round_mode == settings.CEIL
        if settings.HasField("ceil_mode"):
            round_up = settings.ceil_mode
        size = pooled_size(x.shape[2:], window, round_up)
        if settings.pool == settings.AVE:
            return average_pool(x, window, size, settings.avg_include_pad)
        if len(self.definition.top) == 1:
            return _pool(call, settings.pool, window, size, self.context.training)
        window = trimmed(window, x.shape[2:], size)
        y, taps = fn.max_pool(x, window, size)
        return y, _plane_positions(taps, window, x.shape[2:])


@register("SPP")
class SPP(Layer):
    """Pooling to 1, 2, 4 ... bins a side, flattened and joined: (N, C, *in) to (N, C * bins).

    kernel = stride = ceil(in / bins). With a `pyramid_height` of 1 the top is (N, C, 1, 1).
    """

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.spp_param, call.bottoms
        if not settings.pyramid_height:
            raise DefinitionError("pyramid_height must be 1 or more")
        spatial, levels = _spatial(x.shape), []
        for level in range(settings.pyramid_height):
            bins = 2**level
            kernel = tuple(-(-n // bins) for n in spatial)
            pad = tuple((k * bins - n + 1) // 2 for n, k in zip(spatial, kernel, strict=True))
            if any(p >= k for p, k in zip(pad, kernel, strict=True)):
                raise ShapeError(
                    f"the bottom {x.shape} is too small to fill {bins} bins a side; use a larger "
                    "input or a lower pyramid_height"
                )
            window = Window(kernel, kernel, pad, (1,) * len(spatial))
            size = (bins,) * len(spatial)
            levels.append(_pool(call, settings.pool, window, size, self.context.training))
        if len(levels) == 1:
            return levels[0]
        return fn.concatenate([y.reshape((y.shape[0], math.prod(y.shape[1:]))) for y in levels], 1)


def _plane_positions(taps: Tensor, window: Window, spatial: Shape) -> Tensor:
    """From tap numbers to Caffe's mask, where -1 marks a window with no maximum."""
    coordinates, is_missing = fn.tap_coordinates(taps, window)
    first, *others = (at * math.prod(spatial[axis + 1 :]) for axis, at in enumerate(coordinates))
    return fn.stop_gradient(fn.where(is_missing, -1, sum(others, first)))
