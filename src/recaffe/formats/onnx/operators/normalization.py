"""Normalisations."""

from __future__ import annotations

import math

import numpy as np

from recaffe.formats.draft.arithmetic import add, multiply, power, reduce
from recaffe.formats.draft.arranging import reshape
from recaffe.formats.draft.model import Draft, NoExactForm, Value
from recaffe.formats.onnx.node import Node, operator


@operator("BatchNormalization")
def batch_normalization(draft: Draft, node: Node) -> Value:
    node.ignore("momentum")
    node.require("spatial", 1)
    if node.attribute("training_mode", 0) or node.output_count > 1:
        raise NoExactForm("it uses the batch's statistics; export the model in evaluation mode")
    statistics = node.constant(3, "mean"), node.constant(4, "variance"), np.ones(1)
    y = draft.add("BatchNorm", [node.x], None, statistics, eps=node.attribute("epsilon", 1e-5))
    return _by_channel(draft, node, y)


@operator("InstanceNormalization")
def instance_normalization(draft: Draft, node: Node) -> Value:
    y = draft.add("LayerNorm", [node.x], axis=2, eps=node.attribute("epsilon", 1e-5))
    return _by_channel(draft, node, y)


@operator("GroupNormalization")
def group_normalization(draft: Draft, node: Node) -> Value:
    node.ignore("stash_type")
    x, groups = node.x, node.attribute("num_groups")
    y = reshape(draft, x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups), free=2)
    y = draft.add("LayerNorm", [y], axis=2, eps=node.attribute("epsilon", 1e-5))
    return _by_channel(draft, node, reshape(draft, y, x.shape))


def _by_channel(draft: Draft, node: Node, x: Value) -> Value:
    """Apply the node's scale and bias. Before opset 21, GroupNormalization's are for each group."""
    weights = [node.constant(1, "scale"), node.constant(2, "bias")]
    weights = [np.repeat(weight, x.shape[1] // weight.size) for weight in weights]
    return draft.add("Scale", [x], None, weights, bias_term=True)


@operator("LayerNormalization")
def layer_normalization(draft: Draft, node: Node) -> Value:
    node.ignore("stash_type")
    y = draft.add("LayerNorm", [node.x], axis=node.axis(-1), eps=node.attribute("epsilon", 1e-5))
    y, bias = multiply(draft, y, node.inputs[1], False), [*node.inputs, None][2]
    return y if bias is None else add(draft, y, bias, False)


@operator("RMSNormalization")
def rms_normalization(draft: Draft, node: Node) -> Value:
    node.ignore("stash_type")
    x = node.x
    mean_square = reduce(draft, power(draft, x, 2), range(node.axis(-1), x.ndim), "mean")
    y = multiply(draft, x, power(draft, mean_square, -0.5, shift=node.attribute("epsilon", 1e-5)))
    return multiply(draft, y, node.inputs[1], False)


@operator("LpNormalization")
def lp_normalization(draft: Draft, node: Node) -> Value:
    x, order = node.x, node.require("p", 2, 1)
    terms = power(draft, x, 2) if order == 2 else draft.add("AbsVal", [x])
    total = reduce(draft, terms, [node.axis(-1)], "sum")
    # The shift is lost in any sum but 0, whose vector must stay 0.
    return multiply(draft, x, power(draft, total, -1 / order, shift=1e-37))


@operator("LRN")
def lrn(draft: Draft, node: Node) -> Value:
    if (size := node.attribute("size")) % 2 == 0:
        raise NoExactForm(f"its size must be odd, not {size}")
    alpha, beta = node.attribute("alpha", 1e-4), node.attribute("beta", 0.75)
    k = node.attribute("bias", 1.0)
    return draft.add("LRN", [node.x], local_size=size, alpha=alpha, beta=beta, k=k)
