"""DeepLab's and PSPNet's bilinear resizing."""

from __future__ import annotations

import numpy as np

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor, replaced
from recaffe.layers.base import Call, Layer, Tops, register


@register("Interp")
class Interp(Layer):
    """(N, C, H, W) resized so that the corner pixels stay where they are.

    A negative `pad_beg` and `pad_end` crop first. The size is `height` and `width`; or that of a
    second bottom; or (in - 1) / shrink_factor * zoom_factor + 1, dividing toward zero.
    """

    bottom_count = (1, 2)
    differentiable_bottoms = 1

    def forward(self, call: Call) -> Tops:
        settings, x = self.definition.interp_param, call.bottoms[0]
        if settings.pad_beg > 0 or settings.pad_end > 0:
            raise DefinitionError("pad_beg and pad_end only crop, so must be 0 or negative")
        kept = tuple(n + settings.pad_beg + settings.pad_end for n in x.shape[2:])
        if any(bottom.ndim != 4 for bottom in call.bottoms) or min(kept) < 1:
            shapes = " and ".join(str(bottom.shape) for bottom in call.bottoms)
            raise ShapeError(f"it needs images (N, C, H, W) that outlast the crop, not {shapes}")
        size = call.bottoms[1].shape[2:] if len(call.bottoms) > 1 else self._size(kept)
        x = x.box((0, 0, -settings.pad_beg, -settings.pad_beg), (*x.shape[:2], *kept))
        return _stretched(_stretched(x, 3, size[1]), 2, size[0])

    def _size(self, kept: Shape) -> Shape:
        settings = self.definition.interp_param
        factors = settings.HasField("shrink_factor") + settings.HasField("zoom_factor")
        if factors != 1 and settings.height > 0 and settings.width > 0:
            return settings.height, settings.width
        if not factors or min(settings.shrink_factor, settings.zoom_factor) < 1:
            raise DefinitionError(
                "give a height and width, or a zoom_factor or shrink_factor, of 1 or more"
            )
        return tuple((n - 1) // settings.shrink_factor * settings.zoom_factor + 1 for n in kept)


def _stretched(x: Tensor, axis: int, size: int) -> Tensor:
    if size == x.shape[axis]:
        return x
    last = x.shape[axis] - 1
    places = np.linspace(0, last, size).reshape(replaced((1,) * x.ndim, axis, size))
    before = np.floor(places)
    start, end = (
        fn.gather(x, {axis: x.graph.constant(index)})
        for index in (before, np.minimum(before + 1, last))
    )
    return start + (end - start) * x.graph.constant(places - before)
