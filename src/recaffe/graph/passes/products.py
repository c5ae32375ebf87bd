"""Write as plain matrix products the convolutions that sliding-window kernels would do badly."""

from __future__ import annotations

import math

from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.ops import Shape, Window
from recaffe.graph.passes.prune import prune, rewrite
from recaffe.graph.patches import fold, is_sparse, unfold
from recaffe.graph.tensor import Function, Node, Tensor

_CONVOLUTIONS = (ops.Convolution, ops.ConvolutionDataGradient, ops.ConvolutionWeightGradient)
# A data gradient is a convolution for each phase of the stride.
_MOST_PHASES = 63
# A window kernel may multiply this many times what it needs to.
_MOST_WASTE = 8
# For so few pixels, packing a huge kernel's weights costs more than multiplying by them.
_FEW_PIXELS = 8
# Fewer channels than this leave a vector part empty where they are innermost.
_FEW_CHANNELS = 16


def as_products(function: Function) -> Function:
    if not any(map(_suits_a_product, function.nodes)):
        return function
    return prune(rewrite(function, lambda n: _product(n) if _suits_a_product(n) else None))


def _suits_a_product(node: Node) -> bool:
    op, values = node.op, (*node.inputs, *node.outputs)
    if not isinstance(op, _CONVOLUTIONS) or not all(value.size for value in values):
        return False
    taps, phases = math.prod(op.window.kernel), math.prod(op.window.stride)
    if not isinstance(op, ops.ConvolutionDataGradient):
        y = (node.outputs[0] if isinstance(op, ops.Convolution) else node.inputs[1]).shape
        has_few_pixels = phases > _MOST_PHASES and math.prod(y) <= _FEW_PIXELS * y[1]
        return op.groups == 1 and (is_sparse(op.window) or has_few_pixels)
    y, x = node.inputs[0].shape, node.outputs[0].shape
    if op.groups > 1:
        return phases > _MOST_PHASES and not op.groups == x[1] == y[1]
    sees_mostly_padding = math.prod(x[2:]) > _MOST_WASTE * phases * math.prod(y[2:])
    fills_no_vector = x[1] <= 2 and x[1] * taps <= y[1]
    return (
        phases > _MOST_PHASES
        or fills_no_vector
        or (sees_mostly_padding and max(op.window.dilation) == 1)
    )


def _product(node: Node) -> Tensor:
    op, (first, second), (output,) = node.op, node.inputs, node.outputs
    if isinstance(op, ops.ConvolutionDataGradient):
        width = first.shape[1] // op.groups
        starts = range(0, first.shape[1], width)
        groups = [
            (first.slice(1, at, at + width), second.slice(0, at, at + width)) for at in starts
        ]
        return fn.concatenate([_spread(*each, op.window, output.shape[2:]) for each in groups], 1)
    if isinstance(op, ops.Convolution):
        rows = _seen_by_pixel(first, op.window, output.shape[2:])
        return _by_channel(rows @ second.reshape((second.shape[0], -1)).transpose(), output.shape)
    assert isinstance(op, ops.ConvolutionWeightGradient)
    rows = _seen_by_pixel(first, op.window, second.shape[2:])
    return (_by_pixel(second).transpose() @ rows).reshape(output.shape)


def _spread(y: Tensor, weights: Tensor, window: Window, spatial: Shape) -> Tensor:
    """Each pixel's share of every tap, summed where the taps lie."""
    (batch, outputs, *size), taps = y.shape, weights.shape[1:]
    matrix, rank = weights.reshape((outputs, -1)), len(size)
    # The longer of a row of pixels and a row of taps goes innermost.
    if size[-1] > window.kernel[-1]:
        # A view where channels are innermost, and elsewhere a copy of whole planes.
        planes = y.permute((1, 0, *range(2, y.ndim))).reshape((outputs, -1))
        patches = (matrix.transpose() @ planes).reshape((*taps, batch, *size))
        order = (rank + 1, *range(rank + 1), *range(rank + 2, patches.ndim))
    else:
        patches = (_by_pixel(y) @ matrix).reshape((batch, *size, *taps))
        order = (0, *range(rank + 1, patches.ndim), *range(1, rank + 1))
    patches = patches.permute(order)
    if is_sparse(window) and taps[0] < _FEW_CHANNELS:
        # As images of one channel, they are scattered into planes.
        patches = patches.reshape((batch * taps[0], 1, *patches.shape[2:]))
    return fold(patches, window, spatial).reshape((batch, taps[0], *spatial))


def _seen_by_pixel(x: Tensor, window: Window, size: Shape) -> Tensor:
    seen, first = unfold(x, window, size), 2 + len(size)
    order = (0, *range(first, seen.ndim), *range(1, first))
    return seen.permute(order).reshape((x.shape[0] * math.prod(size), -1))


def _by_pixel(x: Tensor) -> Tensor:
    return x.permute((0, *range(2, x.ndim), 1)).reshape((-1, x.shape[1]))


def _by_channel(rows: Tensor, shape: Shape) -> Tensor:
    last = len(shape) - 1
    return rows.reshape((shape[0], *shape[2:], shape[1])).permute((0, last, *range(1, last)))
