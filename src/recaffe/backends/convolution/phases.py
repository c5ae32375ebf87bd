"""A strided deconvolution as one of stride 1, for when its phases would each be too small."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.ops import Window
from recaffe.graph.tensor import Node, Tensor


def phases_as_channels(node: Node, op: ops.ConvolutionDataGradient) -> Tensor:
    """Compute each place within a stride as a channel of its own, and then interleave them."""
    (y, weights), output, (kernel, stride, pad, ones) = node.inputs, node.outputs[0], op.window
    rank, phases, (batch, channels, *size) = len(kernel), math.prod(stride), output.shape
    taps = tuple([-(-n // s) for n, s in zip(kernel, stride, strict=True)])
    cells = tuple([-(-(n + p) // s) for n, p, s in zip(size, pad, stride, strict=True)])
    rows, columns = weights.shape[:2]

    whole = [t * s for t, s in zip(taps, stride, strict=True)]
    weights = fn.pad(weights, (0,) * y.ndim, (rows, columns, *whole))
    weights = weights.reshape((rows, columns, *_interleaved(taps, stride)))
    weights = weights.permute((0, 1, *range(3, 2 + 2 * rank, 2), *range(2, 2 + 2 * rank, 2)))
    weights = weights.reshape((rows, columns * phases, *taps))
    unstrided = ops.ConvolutionDataGradient(Window(taps, ones, (0,) * rank, ones), op.groups)
    x = y.graph.apply(unstrided, [y, weights], (batch, channels * phases, *cells), output.dtype)
    x = x.reshape((batch, channels, *stride, *cells))
    x = x.permute((0, 1, *_interleaved(range(2 + rank, 2 + 2 * rank), range(2, 2 + rank))))
    x = x.reshape((batch, channels, *[n * s for n, s in zip(cells, stride, strict=True)]))
    return x.box((0, 0, *pad), output.shape)


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [number for pair in zip(first, second, strict=True) for number in pair]
