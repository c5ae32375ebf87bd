"""Layers that reorder or crop values, and CRNN's marker of where sequences begin."""

from __future__ import annotations

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.layers.arrange import Crop
from recaffe.layers.base import Call, Layer, Tops, register


@register("Permute")
class Permute(Layer):
    """The axes in `order`, then the others as they were."""

    def forward(self, call: Call) -> Tops:
        order, (x,) = list(self.definition.permute_param.order), call.bottoms
        if len(set(order)) != len(order) or max(order, default=-1) >= x.ndim:
            raise ShapeError(f"order {order} must name axes of the bottom {x.shape}, each once")
        return x.permute(order + [axis for axis in range(x.ndim) if axis not in order])


@register("ShuffleChannel")
class ShuffleChannel(Layer):
    """Channel j of group i becomes channel j * group + i."""

    def forward(self, call: Call) -> Tops:
        groups, (x,) = self.definition.shuffle_channel_param.group, call.bottoms
        if x.ndim < 2 or not groups or x.shape[1] % groups:
            raise ShapeError(f"group {groups} must divide the channels of the bottom {x.shape}")
        grouped = x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
        return grouped.permute((0, 2, 1, *range(3, grouped.ndim))).reshape(x.shape)


@register("Flip", replaceable=True)
class Flip(Layer):
    """Images (N, C, H, W) mirrored left to right, or as `flip_width` and `flip_height` say."""

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.flip_param, call.bottoms
        if x.ndim != 4:
            raise ShapeError(f"the bottom must be images (N, C, H, W), not {x.shape}")
        for axis, flips in ((2, settings.flip_height), (3, settings.flip_width)):
            if flips:
                x = fn.gather(x, {axis: x.shape[axis] - 1 - fn.positions(x, axis)})
        return x


@register("CropCenter", replaceable=True)
class CropCenter(Layer):
    """The bottom without a margin at both ends of each axis. `crop_size` lists the margins."""

    def forward(self, call: Call) -> Tops:
        margins, (x,) = list(self.definition.crop_center_param.crop_size), call.bottoms
        shape = [size - 2 * margin for size, margin in zip(x.shape, margins, strict=False)]
        if len(margins) != x.ndim or any(m and n < 1 for m, n in zip(margins, shape, strict=True)):
            raise ShapeError(f"crop_size {margins} must leave some of each axis of {x.shape}")
        return x.box(margins, shape)


@register("AutoCrop", replaceable=True)
class AutoCrop(Crop):
    """RCF's Crop, whose offsets line the two bottoms up, by the layers that made them."""


@register("ContinuationIndicator")
class ContinuationIndicator(Layer):
    """(time_step, batch_size): 0 at the first step and 1 after it, for a recurrent layer."""

    bottom_count = (0, 0)

    def forward(self, call: Call) -> Tops:
        settings = self.definition.continuation_indicator_param
        if not settings.time_step or not settings.batch_size:
            raise DefinitionError("time_step and batch_size must be 1 or more")
        ones = call.graph.full((settings.time_step, settings.batch_size), 1)
        return ones * (fn.positions(ones, 0) > 0)
