"""int8 in ONNX's QDQ form: each calibrated layer's operands pass through bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.convert.quantize.operands import rounded
from recaffe.convert.to_onnx.builder import Builder, Value
from recaffe.formats.calibration import Range
from recaffe.graph import ops
from recaffe.graph.passes.quantize import Code
from recaffe.graph.passes.rounding import refinement_of

PRODUCTS = (ops.Convolution, ops.ConvolutionDataGradient, ops.MatrixProduct)


def quantized_operands(
    g: Builder, op: ops.Op, x: Value, channels: int, arrays: Sequence[NDArray[Any]], ends: Range
) -> list[Value]:
    """The input, the weights and the bias, from `arrays` of the weights and of any bias."""
    weights, *bias = (np.asarray(array, np.float32) for array in arrays)
    refinement, code = refinement_of(ends).for_channels(channels), Code.of(*ends, True)
    if refinement.shares and isinstance(op, ops.Convolution):
        x = x * (1 / np.reshape(refinement.shares, (-1,) + (1,) * (weights.ndim - 2)))
    else:
        refinement = refinement._replace(shares=())
    encoding = code.step, g.raw(np.zeros((), code.dtype))
    x = g.DequantizeLinear(g.QuantizeLinear(x, *encoding), *encoding)
    levels, steps, offsets = rounded(op, weights, refinement)
    if isinstance(op, ops.ConvolutionDataGradient) and op.groups > 1:
        # Its output channels lie along no one axis of the weights, so the groups share their steps.
        levels, steps, _ = rounded(ops.ConvolutionDataGradient(op.window, 1), weights, refinement)
    zeros, axis = g.raw(np.zeros(steps.shape, np.int8)), 0 if isinstance(op, ops.Convolution) else 1
    dequantized = g.DequantizeLinear(g.raw(levels), steps, zeros, axis=axis)
    return [x, dequantized, g.value(offsets + bias[0].ravel() if bias else offsets)]
