"""Resizing by the rules of PyTorch and ONNX."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.tensor import replaced
from recaffe.layers.base import Call, Layer, Tops, register


class Taps(NamedTuple):
    """Output o of an axis is the sum over t of weights[t, o] * x[sources[t, o]]."""

    sources: NDArray[np.int64]
    weights: NDArray[np.float64]


def interpolation_taps(settings: Message, axis: int, length: int) -> Taps:
    """The taps of spatial axis number `axis`, which has `length` places in the bottom."""
    size = settings.size[axis] if settings.size else math.floor(length * settings.scale[axis])
    if min(size, length) < 1:
        raise ShapeError(f"an axis of {length} cannot be resized to {size}")
    scale = size / length if settings.size else settings.scale[axis]
    # Which pixel is nearest can hang on the last bit, and the other runtimes work in float32.
    steps = np.arange(size, dtype=np.float32 if settings.mode == settings.NEAREST else np.float64)
    if settings.coordinates == settings.ALIGN_CORNERS:
        places = steps * (length - 1) / max(size - 1, 1)
    elif settings.coordinates == settings.ASYMMETRIC:
        places = steps / scale
    else:
        places = (steps + 0.5) / scale - 0.5

    if settings.mode == settings.NEAREST:
        sources = {
            settings.FLOOR: np.floor(places),
            settings.CEIL: np.ceil(places),
            settings.HALF_DOWN: np.ceil(places - 0.5),
            settings.HALF_UP: np.floor(places + 0.5),
        }[settings.rounding][None]
        weights = np.ones(sources.shape)
    elif settings.mode == settings.LINEAR:
        sources = np.floor(places) + np.arange(2)[:, None]
        weights = 1 - np.abs(sources - places)
    else:
        sources = np.floor(places) + np.arange(-1, 3)[:, None]
        d, a = np.abs(sources - places), settings.cubic_coefficient
        weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
    return Taps(np.clip(sources, 0, length - 1).astype(np.int64), weights)


@register("Interpolate", replaceable=True)
class Interpolate(Layer):
    """(N, C, *in) resized to `size`, or to floor(in * `scale`): NEAREST, LINEAR or CUBIC.

    Output o lies at (o + 1/2) / scale - 1/2 for HALF_PIXEL `coordinates`, at o / scale for
    ASYMMETRIC, and at o * (in - 1) / (out - 1) for ALIGN_CORNERS. Beyond an edge, the edge repeats.
    """

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.interpolate_param, call.bottoms
        if bool(settings.size) == bool(settings.scale) or not all(
            map(math.isfinite, settings.scale)
        ):
            raise DefinitionError("give size, or a finite scale, but not both")
        if len(settings.size or settings.scale) != x.ndim - 2:
            raise ShapeError(
                f"give one size or scale for each spatial axis of the bottom {x.shape}"
            )
        for axis in reversed(range(2, x.ndim)):
            sources, weights = interpolation_taps(settings, axis - 2, x.shape[axis])
            shape = replaced((1,) * x.ndim, axis, sources.shape[1])
            terms = [fn.gather(x, {axis: x.graph.constant(row.reshape(shape))}) for row in sources]
            if len(terms) > 1:
                shares = [x.graph.constant(row.reshape(shape)) for row in weights]
                terms = [term * share for term, share in zip(terms, shares, strict=True)]
            x = sum(terms[1:], terms[0])
        return x
