"""How much arithmetic a node stands for."""

from __future__ import annotations

import math

from recaffe.graph import ops
from recaffe.graph.tensor import Node


def flops(node: Node) -> int:
    """Twice the multiply-adds of a direct convolution or product; 0 for the other ops."""
    op = node.op.core if isinstance(node.op, ops.Fused) else node.op
    output = node.outputs[0]
    match op:
        case ops.MatrixProduct():
            return 2 * output.size * node.inputs[0].shape[1]
        case ops.Convolution():
            return 2 * output.size * math.prod(node.inputs[1].shape[1:])
        case ops.ConvolutionDataGradient():
            return 2 * node.inputs[0].size * math.prod(node.inputs[1].shape[1:])
        case ops.ConvolutionWeightGradient():
            return 2 * node.inputs[1].size * math.prod(output.shape[1:])
    return 0
