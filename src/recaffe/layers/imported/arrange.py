"""Padding, and the regrouping that ends a super-resolution net."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.graph import functions as fn
from recaffe.graph.tensor import replaced
from recaffe.layers.base import Call, Layer, Tops, register


def padding_sources(settings: Message, axis: int, size: int) -> NDArray[np.int64]:
    """Where each place of a padded axis is copied from, in any mode but CONSTANT."""
    mode = pb.PadParameter.Mode.Name(settings.mode).lower()
    return np.pad(np.arange(size), (settings.before[axis], settings.after[axis]), mode)


@register("Pad", replaceable=True)
class Pad(Layer):
    """The bottom, with `before` and `after` more places on each axis.

    They hold `value`, or by `mode` the EDGE repeated, the bottom REFLECTed about its edge, or
    what WRAPs round from the other side.
    """

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.pad_param, call.bottoms
        if not len(settings.before) == len(settings.after) == x.ndim:
            raise ShapeError(f"give before and after once for each axis of the bottom {x.shape}")
        shape = tuple(map(sum, zip(x.shape, settings.before, settings.after, strict=True)))
        if settings.mode == settings.CONSTANT:
            y = fn.pad(x, settings.before, shape)
            if not settings.value:
                return y
            inside = fn.pad(x.graph.full(x.shape, 1), settings.before, shape)
            return fn.where(inside, y, float(settings.value))
        for axis, (size, padded) in enumerate(zip(x.shape, shape, strict=True)):
            if padded > size:
                if not size:
                    raise ShapeError(f"axis {axis} of the bottom {x.shape} has nothing to copy")
                sources = padding_sources(settings, axis, size)
                index = x.graph.constant(sources.reshape(replaced((1,) * x.ndim, axis, padded)))
                x = fn.gather(x, {axis: index})
        return x


@register("PixelShuffle", replaceable=True)
class PixelShuffle(Layer):
    """(N, C * r * r, H, W) to (N, C, H * r, W * r), where r is `upscale_factor`."""

    def forward(self, call: Call) -> Tops:
        r, (x,) = self.definition.pixel_shuffle_param.upscale_factor, call.bottoms
        if not r:
            raise DefinitionError("upscale_factor must be 1 or more")
        if x.ndim != 4 or x.shape[1] % r**2:
            raise ShapeError(
                f"the bottom {x.shape} must be images of a multiple of {r * r} channels"
            )
        n, c, h, w = x.shape
        blocks = x.reshape((n, c // r**2, r, r, h, w)).permute((0, 1, 4, 2, 5, 3))
        return blocks.reshape((n, c // r**2, h * r, w * r))
