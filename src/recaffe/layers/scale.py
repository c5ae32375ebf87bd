"""Multiplying and adding by a tensor that covers some of the bottom's axes."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Layer, Tops, Weight, canonical_axis, register


def _covered_shape(settings: Message, shapes: Sequence[Shape]) -> Shape:
    if len(shapes) == 2:
        return shapes[1]
    if settings.num_axes == 0:
        return ()
    rest = shapes[0][canonical_axis(settings.axis, shapes[0]) :]
    if not -1 <= settings.num_axes <= len(rest):
        raise DefinitionError(
            f"num_axes is {settings.num_axes}, but the bottom {shapes[0]} has {len(rest)} axes "
            f"from axis {settings.axis} on; -1 takes them all"
        )
    return rest if settings.num_axes == -1 else rest[: settings.num_axes]


def _aligned(operand: Tensor, x: Tensor, axis: int) -> Tensor:
    """`operand`, shaped so that its first axis meets `axis` of x."""
    if not operand.shape:
        return operand
    rest = x.shape[canonical_axis(axis, x.shape) :]
    if rest[: operand.ndim] != operand.shape:
        raise ShapeError(f"{operand.shape} does not match the bottom {x.shape} from axis {axis} on")
    return operand.reshape(operand.shape + (1,) * (len(rest) - operand.ndim))


@register("Scale")
class Scale(Layer):
    """y = x * scale + bias. The scale is a second bottom or a weight; the bias is optional."""

    bottom_count = (1, 2)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.scale_param
        shape = _covered_shape(settings, shapes)
        weights = []
        if len(shapes) == 1:
            weights.append(Weight(shape, settings.filler if settings.HasField("filler") else 1.0))
        if settings.bias_term:
            weights.append(Weight(shape, settings.bias_filler))
        return weights

    def forward(self, call: Call) -> Tops:
        x, *operands = call.bottoms + call.weights
        scale, *bias = (_aligned(o, x, self.definition.scale_param.axis) for o in operands)
        return sum(bias, x * scale)


@register("Bias")
class Bias(Layer):
    """y = x + bias, where the bias is a second bottom or a weight."""

    bottom_count = (1, 2)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.bias_param
        return [] if shapes[1:] else [Weight(_covered_shape(settings, shapes), settings.filler)]

    def forward(self, call: Call) -> Tops:
        x, bias = call.bottoms + call.weights
        return x + _aligned(bias, x, self.definition.bias_param.axis)
