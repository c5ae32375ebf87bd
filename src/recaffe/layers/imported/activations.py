"""The activations of MobileNet v3 and ConvNeXt."""

from __future__ import annotations

import math

from recaffe.graph import functions as fn
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import register
from recaffe.layers.neuron import Neuron

# Abramowitz and Stegun's formula 7.1.26 for erf, whose error is below 1.5e-7.
_ERF_RATE = 0.3275911
_ERF_SERIES = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def hard_sigmoid(x: Tensor) -> Tensor:
    return fn.minimum(fn.relu(x * (1 / 6) + 0.5), 1)


def erf(x: Tensor) -> Tensor:
    t, bell = 1 / (abs(x) * _ERF_RATE + 1), fn.exp(-(x * x))
    series = t * _ERF_SERIES[-1]
    for coefficient in reversed(_ERF_SERIES[:-1]):
        series = (series + coefficient) * t
    y = fn.sign(x) * (1 - series * bell)
    return fn.with_gradient(y, [x], lambda g: [g * fn.exp(-(x * x)) * (2 / math.sqrt(math.pi))])


@register("HardSigmoid", replaceable=True)
class HardSigmoid(Neuron):
    """y = x / 6 + 1 / 2, limited to the range from 0 to 1."""

    def activate(self, x: Tensor) -> Tensor:
        return hard_sigmoid(x)


@register("HardSwish", replaceable=True)
class HardSwish(Neuron):
    """y = x * HardSigmoid(x)."""

    def activate(self, x: Tensor) -> Tensor:
        return x * hard_sigmoid(x)


@register("Erf", replaceable=True)
class Erf(Neuron):
    """y = erf(x), Gauss's error function."""

    def activate(self, x: Tensor) -> Tensor:
        return erf(x)


@register("GELU", replaceable=True)
class GELU(Neuron):
    """y = x * (1 + erf(x / sqrt(2))) / 2."""

    def activate(self, x: Tensor) -> Tensor:
        return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)
