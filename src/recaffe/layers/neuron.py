"""Layers that treat every element alike."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Layer, Tops, Weight, register


class Neuron(Layer):
    @abstractmethod
    def activate(self, x: Tensor) -> Tensor: ...

    def forward(self, call: Call) -> Tops:
        return self.activate(call.bottoms[0])


def leaky_relu(x: Tensor, slope: float) -> Tensor:
    if slope == 0:
        return fn.relu(x)
    y = fn.where(x > 0, x, x * slope)
    # A positive slope keeps the sign, so the gradient can do without x.
    witness = y if slope > 0 else x
    return fn.with_gradient(y, [x], lambda g: [fn.where(witness > 0, g, g * slope)])


@register("ReLU")
class ReLU(Neuron):
    """y = x if x > 0, else negative_slope * x."""

    def activate(self, x: Tensor) -> Tensor:
        return leaky_relu(x, self.definition.relu_param.negative_slope)


@register("Dropout")
class Dropout(Layer):
    """In training, y = x / (1 - dropout_ratio), or 0 with that probability. Otherwise y = x.

    `scale_train: false` scales when testing instead; `sample_weights_test` always drops.
    """

    fork_fields = ("dropout_param.scale_train", "dropout_param.sample_weights_test")

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        self._ratio: float = self.definition.dropout_param.dropout_ratio
        if not 0 <= self._ratio < 1:
            raise DefinitionError(f"dropout_ratio must be from 0 to below 1, not {self._ratio:g}")
        return ()

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.dropout_param, call.bottoms
        if not self.context.training and not settings.sample_weights_test:
            return x if settings.scale_train else x * (1 - self._ratio)
        kept = x * (call.uniform(x.shape) >= self._ratio)
        return kept * (1 / (1 - self._ratio)) if settings.scale_train else kept


@register("PReLU")
class PReLU(Layer):
    """y = x if x > 0, else slope * x, with a learned slope for each channel or one for all."""

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.prelu_param
        if len(shapes[0]) < 2:
            raise ShapeError(f"the bottom {shapes[0]} needs a batch axis and a channel axis")
        shape = () if settings.channel_shared else shapes[0][1:2]
        return [Weight(shape, settings.filler if settings.HasField("filler") else 0.25)]

    def forward(self, call: Call) -> Tops:
        (x,), (slope,) = call.bottoms, call.weights
        if slope.shape not in ((), x.shape[1:2]):
            raise ShapeError(f"the bottom is {x.shape}, but there are slopes for {slope.size}")
        return fn.where(x > 0, x, x * slope.reshape(slope.shape + (1,) * (x.ndim - 2)))


@register("ELU")
class ELU(Neuron):
    """y = x if x > 0, else alpha * (exp(x) - 1). NVCaffe's `lambda` multiplies it."""

    fork_fields = ("elu_param.lambda",)

    def activate(self, x: Tensor) -> Tensor:
        alpha = self.definition.elu_param.alpha
        y = fn.where(x > 0, x, (fn.exp(fn.minimum(x, 0)) - 1) * alpha)
        witness = y if alpha >= 0 else x
        unit = fn.with_gradient(y, [x], lambda g: [fn.where(witness > 0, g, g * (y + alpha))])
        return unit * float(getattr(self.definition.elu_param, "lambda"))


@register("Sigmoid")
class Sigmoid(Neuron):
    """y = 1 / (1 + exp(-x))."""

    def activate(self, x: Tensor) -> Tensor:
        return fn.sigmoid(x)


@register("TanH")
class TanH(Neuron):
    """y = tanh(x)."""

    def activate(self, x: Tensor) -> Tensor:
        return fn.tanh(x)


@register("Swish")
class Swish(Neuron):
    """y = x * sigmoid(beta * x)."""

    def activate(self, x: Tensor) -> Tensor:
        return x * fn.sigmoid(x * self.definition.swish_param.beta)


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    y = fn.relu(x) + fn.log1p(fn.exp(-abs(x)))
    return fn.with_gradient(y, [x], lambda g: [g * fn.sigmoid(x)])


@register("BNLL")
class BNLL(Neuron):
    """y = log(1 + exp(x))."""

    def activate(self, x: Tensor) -> Tensor:
        return softplus(x)


@register("AbsVal")
class AbsVal(Neuron):
    """y = abs(x)."""

    def activate(self, x: Tensor) -> Tensor:
        return abs(x)


@register("Clip")
class Clip(Neuron):
    """y = x, limited to the range from `min` to `max`. The gradient passes at both ends."""

    def activate(self, x: Tensor) -> Tensor:
        settings = self.definition.clip_param
        if not self.definition.HasField("clip_param"):
            raise DefinitionError("clip_param is missing; give its min and max")
        if settings.min > settings.max:
            raise DefinitionError(f"min {settings.min:g} is above max {settings.max:g}")
        return fn.maximum(fn.minimum(x, settings.max), settings.min)


@register("Threshold")
class Threshold(Neuron):
    """y = 1 if x > threshold, else 0."""

    differentiable_bottoms = 0

    def activate(self, x: Tensor) -> Tensor:
        return x > float(self.definition.threshold_param.threshold)


def _affine(x: Tensor, scale: float, shift: float) -> Tensor:
    return x * scale + shift


def _log_of_base(base: float) -> float:
    if base == -1:
        return 1
    if not 0 < base < math.inf:
        raise DefinitionError(f"base must be positive, or -1 for e, not {base:g}")
    return math.log(base)


@register("Power")
class Power(Neuron):
    """y = (scale * x + shift) ^ power."""

    def activate(self, x: Tensor) -> Tensor:
        settings = self.definition.power_param
        if settings.scale == 0:
            return x.graph.full(x.shape, settings.shift) ** float(settings.power)
        return _affine(x, settings.scale, settings.shift) ** float(settings.power)


@register("Exp")
class Exp(Neuron):
    """y = base ^ (scale * x + shift). The default base, -1, stands for e."""

    def activate(self, x: Tensor) -> Tensor:
        settings = self.definition.exp_param
        rate = _log_of_base(settings.base)
        return fn.exp(_affine(x, settings.scale * rate, settings.shift * rate))


@register("Log")
class Log(Neuron):
    """y = log(scale * x + shift) / log(base). The default base, -1, stands for e."""

    def activate(self, x: Tensor) -> Tensor:
        settings = self.definition.log_param
        if settings.base == 1:
            raise DefinitionError("there is no logarithm to base 1; give another, or -1 for e")
        logarithm = fn.log(_affine(x, settings.scale, settings.shift))
        return logarithm * (1 / _log_of_base(settings.base))
