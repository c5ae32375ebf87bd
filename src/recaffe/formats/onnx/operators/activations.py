"""Functions of one element."""

from __future__ import annotations

import math

import numpy as np

from recaffe.formats.draft.arithmetic import add, multiply, power, reduce, subtract
from recaffe.formats.draft.arranging import reshape
from recaffe.formats.draft.model import Draft, NoExactForm, Value
from recaffe.formats.onnx.node import Node, operator
from recaffe.graph.tensor import with_rank

_NAMESAKES = {
    "Abs": "AbsVal",
    "Erf": "Erf",
    "Exp": "Exp",
    "HardSwish": "HardSwish",
    "Log": "Log",
    "Mish": "Mish",
    "Relu": "ReLU",
    "Sigmoid": "Sigmoid",
    "Softplus": "BNLL",
    "Tanh": "TanH",
}
_LARGEST = float(np.finfo(np.float32).max)


@operator(*_NAMESAKES)
def namesake(draft: Draft, node: Node) -> Value:
    return draft.add(_NAMESAKES[node.kind], [node.x])


@operator("LeakyRelu")
def leaky_relu(draft: Draft, node: Node) -> Value:
    return draft.add("ReLU", [node.x], negative_slope=node.attribute("alpha", 0.01))


@operator("PRelu")
def prelu(draft: Draft, node: Node) -> Value:
    x, slope = node.x, node.constant(1, "slope")
    if x.ndim > 1 and slope.size == 1:
        return draft.add("PReLU", [x], None, [slope.reshape(())], channel_shared=True)
    if x.ndim > 1 and slope.size == with_rank(slope.shape, x.ndim)[1]:
        return draft.add("PReLU", [x], None, [slope.reshape(-1)])
    below = draft.add("ReLU", [power(draft, x, scale=-1)])
    return subtract(draft, draft.add("ReLU", [x]), multiply(draft, below, slope, False))


@operator("Elu")
def elu(draft: Draft, node: Node) -> Value:
    return draft.add("ELU", [node.x], alpha=node.attribute("alpha", 1.0))


@operator("Selu")
def selu(draft: Draft, node: Node) -> Value:
    y = draft.add("ELU", [node.x], alpha=node.attribute("alpha", 1.67326319217681884765625))
    return power(draft, y, scale=node.attribute("gamma", 1.05070102214813232421875))


@operator("Celu")
def celu(draft: Draft, node: Node) -> Value:
    if (alpha := node.attribute("alpha", 1.0)) <= 0:
        raise NoExactForm(f"alpha={alpha:g} is not supported")
    return power(draft, draft.add("ELU", [power(draft, node.x, scale=1 / alpha)]), scale=alpha)


@operator("Swish")
def swish(draft: Draft, node: Node) -> Value:
    return draft.add("Swish", [node.x], beta=node.attribute("alpha", 1.0))


@operator("Gelu")
def gelu(draft: Draft, node: Node) -> Value:
    x = node.x
    if node.require("approximate", "none", "tanh") == "none":
        return draft.add("GELU", [x])
    cubic = add(draft, x, power(draft, power(draft, x, 3), scale=0.044715))
    gate = draft.add("Sigmoid", [power(draft, cubic, scale=2 * math.sqrt(2 / math.pi))])
    return multiply(draft, x, gate)


@operator("Softsign")
def softsign(draft: Draft, node: Node) -> Value:
    return multiply(draft, node.x, power(draft, draft.add("AbsVal", [node.x]), -1, shift=1))


@operator("ThresholdedRelu")
def thresholded_relu(draft: Draft, node: Node) -> Value:
    passes = draft.add("Threshold", [node.x], threshold=node.attribute("alpha", 1.0))
    return multiply(draft, node.x, passes)


@operator("HardSigmoid")
def hard_sigmoid(draft: Draft, node: Node) -> Value:
    alpha, beta = node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return draft.add("HardSigmoid", [node.x])
    return clipped(draft, power(draft, node.x, 1, alpha, beta), 0, 1)


@operator("Clip")
def clip(draft: Draft, node: Node) -> Value:
    low, high = node.constant(1, "min", -math.inf), node.constant(2, "max", math.inf)
    return clipped(draft, node.x, low.item(), high.item())


def clipped(draft: Draft, x: Value, low: float, high: float) -> Value:
    low, high = max(min(low, high), -_LARGEST), min(high, _LARGEST)
    if (low, high) == (-_LARGEST, _LARGEST):
        return x
    if low == 0 and high in (6, _LARGEST):
        return draft.add("ReLU6" if high == 6 else "ReLU", [x])
    return draft.add("Clip", [x], min=low, max=high)


@operator("Softmax", "LogSoftmax")
def softmax(draft: Draft, node: Node) -> Value:
    x, axis = node.x, node.axis(-1 if node.opset >= 13 else 1)
    if node.opset < 13 and axis < x.ndim - 1:
        # Until then, it took all the axes from `axis` on as one.
        x = reshape(draft, x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    if node.kind == "Softmax":
        return reshape(draft, draft.add("Softmax", [x], axis=axis), node.x.shape)
    x = subtract(draft, x, reduce(draft, x, [axis], "max"))
    total = reduce(draft, draft.add("Exp", [x]), [axis], "sum")
    return reshape(draft, subtract(draft, x, draft.add("Log", [total])), node.x.shape)


@operator("Dropout")
def dropout(draft: Draft, node: Node) -> Value:
    node.ignore("seed")
    ratio = node.constant(1, "ratio", 0.5).item()
    if ratio and node.constant(2, "training_mode", False):
        raise NoExactForm("it draws random numbers; export the model in evaluation mode")
    return draft.add("Dropout", [node.x], dropout_ratio=ratio) if 0 < ratio < 1 else node.x
