"""How much arithmetic an op stands for."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.graph import ops
from recaffe.graph.ops import Shape


def flops(op: ops.Op, inputs: Sequence[Shape], output: Shape) -> int:
    """Twice the multiply-adds of a direct convolution or product; 0 for the other ops."""
    match op.core if isinstance(op, ops.Fused) else op:
        case ops.MatrixProduct():
            return 2 * math.prod(output) * inputs[0][1]
        case ops.Convolution():
            return 2 * math.prod(output) * math.prod(inputs[1][1:])
        case ops.ConvolutionDataGradient():
            return 2 * math.prod(inputs[0]) * math.prod(inputs[1][1:])
        case ops.ConvolutionWeightGradient():
            return 2 * math.prod(inputs[1]) * math.prod(output[1:])
    return 0
