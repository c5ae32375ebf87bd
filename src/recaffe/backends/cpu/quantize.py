"""Turn calibrated convolutions and products into products of bytes.

Weights have a scale for each output channel, and inputs one scale each. An input that is never
negative uses all 255 steps; zero is exact either way, so padding stays zero.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from recaffe.backends.cpu.select import FEW_CHANNELS
from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.passes.prune import prune, rewrite, share_repeats
from recaffe.graph.tensor import Function, Node, Tensor


class _Code(NamedTuple):
    dtype: str
    step: float

    @classmethod
    def of(cls, low: float, high: float) -> _Code:
        if low >= 0:
            return cls("uint8", high / 255 or 1)
        return cls("int8", max(-low, high) / 127)


def quantize(function: Function, ranges: Mapping[Tensor, tuple[float, float]]) -> Function:
    # By each node's output, since rewriting renames its inputs.
    codes = {
        node.outputs[0]: _Code.of(*ranges[node.inputs[0]])
        for node in function.nodes
        if _suits(node) and node.inputs[0] in ranges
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
        axes = [0] if isinstance(node.op, ops.MatrixProduct) else range(1, weights.ndim)
        largest = abs(weights).max(axes)
        steps = fn.where(largest > 0, largest, 1) / 127
        operands = encoded(x, code), (weights / steps).astype("int8")
        scale = (steps * code.step).reshape((y.shape[1],) + (1,) * (y.ndim - 2))
        return y.graph.apply(node.op, operands, y.shape) * scale

    return prune(share_repeats(rewrite(function, rule)))


def _suits(node: Node) -> bool:
    """Few channels, as in a first or a depthwise layer, cannot fill a word, and stay floats."""
    if isinstance(node.op, ops.Convolution):
        channels = node.inputs[1].shape[1]
        return channels >= FEW_CHANNELS and (node.op.groups == 1 or channels % 4 == 0)
    return isinstance(node.op, ops.MatrixProduct)
