"""Activations and normalisations, in Caffe's arithmetic."""

from __future__ import annotations

import numpy as np

from recaffe.convert.bvlc.rules import rewrites
from recaffe.formats.draft.arithmetic import add, multiply, power, reduce, subtract
from recaffe.formats.draft.arranging import reshape
from recaffe.formats.draft.model import Draft, NoExactForm, Step, Value

_LARGEST = float(np.finfo(np.float32).max)


@rewrites("Swish")
def swish(draft: Draft, step: Step) -> Value:
    (x,), beta = step.bottoms, step.definition.swish_param.beta
    return multiply(draft, x, draft.add("Sigmoid", [power(draft, x, scale=beta)]))


@rewrites("Mish")
def mish(draft: Draft, step: Step) -> Value:
    (x,) = step.bottoms
    return multiply(draft, x, draft.add("TanH", [draft.add("BNLL", [x])]))


@rewrites("HardSwish")
def hard_swish(draft: Draft, step: Step) -> Value:
    (x,) = step.bottoms
    return multiply(draft, x, draft.add("HardSigmoid", [x]))


@rewrites("HardSigmoid")
def hard_sigmoid(draft: Draft, step: Step) -> Value:
    return power(draft, draft.add("ReLU6", [power(draft, step.bottoms[0], shift=3)]), scale=1 / 6)


@rewrites("ReLU6")
def relu6(draft: Draft, step: Step) -> Value:
    slope = step.definition.relu6_param.negative_slope
    return _at_most(draft, draft.add("ReLU", step.bottoms, negative_slope=slope), 6)


@rewrites("Clip")
def clip(draft: Draft, step: Step) -> Value:
    (x,), settings = step.bottoms, step.definition.clip_param
    if settings.min == 0:
        x = draft.add("ReLU", [x])
    elif settings.min > -_LARGEST:
        x = draft.add(
            "Eltwise", [x, draft.add("Power", [x], scale=0, shift=settings.min)], operation="MAX"
        )
    return _at_most(draft, x, settings.max) if settings.max < _LARGEST else x


def _at_most(draft: Draft, x: Value, limit: float) -> Value:
    return subtract(draft, x, draft.add("ReLU", [power(draft, x, shift=-limit)]))


@rewrites("GELU", "Erf")
def gauss(draft: Draft, step: Step) -> Value:
    raise NoExactForm("no layers of Caffe's compute erf")


@rewrites("Axpy")
def axpy(draft: Draft, step: Step) -> Value:
    a, x, y = step.bottoms
    return add(draft, draft.add("Scale", [x, reshape(draft, a, a.shape[:2])], axis=0), y)


@rewrites("LayerNorm")
def layer_norm(draft: Draft, step: Step) -> Value:
    (x,), settings = step.bottoms, step.definition.layer_norm_param
    axes = range(settings.axis % x.ndim, x.ndim)
    centred = subtract(draft, x, reduce(draft, x, axes, "mean"))
    variance = reduce(draft, power(draft, centred, 2), axes, "mean")
    return multiply(draft, centred, power(draft, variance, -0.5, shift=settings.eps))


@rewrites("Normalize")
def normalize(draft: Draft, step: Step) -> Value:
    (x,), (scale,), settings = step.bottoms, step.weights, step.definition.norm_param
    axes = range(1, x.ndim) if settings.across_spatial else [1]
    squares = reduce(draft, power(draft, x, 2), axes, "sum")
    y = multiply(draft, x, power(draft, squares, -0.5, shift=settings.eps))
    return draft.add("Scale", [y], None, [np.broadcast_to(scale.reshape(-1), x.shape[1])])
