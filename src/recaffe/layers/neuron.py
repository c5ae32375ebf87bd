"""Layers that treat every element alike."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from recaffe.errors import DefinitionError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Layer, Tops, Weight, register


class Neuron(Layer):
    @abstractmethod
    def activate(self, x: Tensor) -> Tensor: ...

    def forward(self, call: Call) -> Tops:
        return self.activate(call.bottoms[0])


@register("ReLU")
class ReLU(Neuron):
    """y = x if x > 0, else negative_slope * x."""

    def activate(self, x: Tensor) -> Tensor:
        slope = self.definition.relu_param.negative_slope
        if slope == 0:
            return fn.relu(x)
        y = fn.where(x > 0, x, x * slope)
        # A positive slope keeps the sign, so the gradient can do without x.
        witness = y if slope > 0 else x
        return fn.with_gradient(y, [x], lambda g: [fn.where(witness > 0, g, g * slope)])


@register("Dropout")
class Dropout(Layer):
    """In training, y = x / (1 - dropout_ratio), or 0 with that probability. Otherwise y = x."""

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        self._ratio: float = self.definition.dropout_param.dropout_ratio
        if not 0 <= self._ratio < 1:
            raise DefinitionError(f"dropout_ratio must be from 0 to below 1, not {self._ratio:g}")
        return ()

    def forward(self, call: Call) -> Tops:
        (x,) = call.bottoms
        if not self.context.training:
            return x
        return x * (call.uniform(x.shape) >= self._ratio) * (1 / (1 - self._ratio))
