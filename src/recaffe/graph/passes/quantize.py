"""Turn calibrated convolutions and products into products of bytes.

Weights have a scale for each output channel, and inputs one scale each. An input that is never
negative uses all 255 steps; zero is exact either way, so padding stays zero.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.passes.prune import prune, rewrite, share_repeats
from recaffe.graph.tensor import Function, Node, Tensor, replaced

_PRODUCTS = (ops.Convolution, ops.ConvolutionDataGradient, ops.MatrixProduct)


class _Code(NamedTuple):
    dtype: str
    step: float

    @classmethod
    def of(cls, low: float, high: float, has_unsigned: bool) -> _Code:
        if low >= 0 and has_unsigned:
            return cls("uint8", high / 255 or 1)
        return cls("int8", max(-low, high) / 127 or 1)


def quantize(
    function: Function,
    ranges: Mapping[Tensor, tuple[float, float]],
    suits: Callable[[Node], bool],
    has_unsigned: bool = True,
    sums_pairs: bool = False,
) -> Function:
    """Rewrite each convolution, deconvolution and product that has a range and `suits` the device.

    The op stays, but its input is uint8 (only if the device `has_unsigned`) or int8, and its
    weights are int8. Its float32 result holds the integer sums, and a map scales them. If the
    device `sums_pairs` of adjacent channels' products in 16 bits, no weights can make it saturate.
    """
    # By each node's output, since rewriting renames its inputs.
    codes = {
        node.outputs[0]: _Code.of(*ranges[node.inputs[0]], has_unsigned)
        for node in function.nodes
        if isinstance(node.op, _PRODUCTS) and node.inputs[0] in ranges and suits(node)
    }
    producers: dict[Tensor, Node] = {}
    chosen: dict[Tensor, _Code] = {}

    def encoded(x: Tensor, code: _Code) -> Tensor:
        """As early as can be, so that pooling and concatenation move bytes too."""
        chosen.setdefault(x, code)
        node = producers.get(x)
        if node is None:
            return (x * (1 / code.step)).astype(code.dtype)
        return x.graph.apply(node.op, [encoded(v, code) for v in node.inputs], x.shape, code.dtype)

    def rule(node: Node) -> Tensor | None:
        y = node.outputs[0]
        if isinstance(node.op, ops.Concat | ops.MaxPool | ops.Reshape) and len(node.outputs) == 1:
            producers[y] = node
        if y not in codes:
            return None
        (x, weights), code = node.inputs, codes[y]
        if x in producers and isinstance(producers[x].op, ops.MaxPool):
            # Maxima lie in their input's range, and its bytes may be there already.
            code = chosen.get(producers[x].inputs[0], code)
        rounded, steps = _rounded_weights(node.op, weights, sums_pairs)
        operands = encoded(x, code), rounded
        scale = (steps * code.step).reshape((y.shape[1],) + (1,) * (y.ndim - 2))
        return y.graph.apply(node.op, operands, y.shape) * scale

    return prune(share_repeats(rewrite(function, rule)))


def _rounded_weights(op: ops.Op, weights: Tensor, sums_pairs: bool) -> tuple[Tensor, Tensor]:
    """The weights as bytes, and the size of a step for each output channel."""
    shape, channel_axis = weights.shape, 0 if isinstance(op, ops.MatrixProduct) else 1
    axes: Sequence[int] = range(1, weights.ndim) if channel_axis else [0]
    if isinstance(op, ops.ConvolutionDataGradient):
        weights, axes = weights.reshape((op.groups, shape[0] // op.groups, shape[1], -1)), [1, 3]
    largest = abs(weights).max(axes)
    if sums_pairs:
        # Rounded, a pair adds up to 128 at most, and 255 times that fits. Halving every weight
        # would do too, but the largest two are seldom neighbours.
        largest = fn.maximum(largest, abs(_pair_sums(weights, channel_axis)).max(axes))
    steps = fn.where(largest > 0, largest, 1) / 127
    return (weights / steps).astype("int8").reshape(shape), steps


def _pair_sums(x: Tensor, axis: int) -> Tensor:
    pairs = (x.shape[axis] + 1) // 2
    whole = fn.pad(x, (0,) * x.ndim, replaced(x.shape, axis, 2 * pairs))
    split = whole.reshape((*x.shape[:axis], pairs, 2, *x.shape[axis + 1 :]))
    return split.sum(axis + 1).reshape(replaced(x.shape, axis, pairs))
