"""MobileNet's and FaceBoxes' activations, and SENet's gated sum."""

from __future__ import annotations

from recaffe.errors import ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Layer, Tops, canonical_axis, register
from recaffe.layers.neuron import Neuron, leaky_relu


@register("ReLU6")
class ReLU6(Neuron):
    """y = min(x if x > 0 else negative_slope * x, 6)."""

    def activate(self, x: Tensor) -> Tensor:
        rectified = leaky_relu(x, self.definition.relu6_param.negative_slope)
        y = fn.minimum(rectified, 6)
        return fn.with_gradient(y, [rectified], lambda g: [fn.where(y < 6, g, 0)])


@register("CReLU", replaceable=True)
class CReLU(Layer):
    """ReLU of x and ReLU of -x, joined along `concat_axis`."""

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.crelu_param, call.bottoms
        halves = [leaky_relu(half, settings.negative_slope) for half in (x, -x)]
        return fn.concatenate(halves, canonical_axis(settings.concat_axis, x.shape, "concat_axis"))


@register("Axpy")
class Axpy(Layer):
    """a * x + y, where x and y are (N, C, ...) and a has one value for each N and C."""

    bottom_count = (3, 3)

    def forward(self, call: Call) -> Tops:
        a, x, y = call.bottoms
        if x.shape != y.shape or a.shape[:2] != x.shape[:2] or set(a.shape[2:]) - {1}:
            raise ShapeError(
                "the bottoms must be (N, C) or (N, C, 1, 1), and then twice (N, C, H, W), but are "
                f"{a.shape}, {x.shape} and {y.shape}"
            )
        return a.reshape(a.shape[:2] + (1,) * (x.ndim - 2)) * x + y
