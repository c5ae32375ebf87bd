"""Turn calibrated convolutions and products into products of bytes.

Weights have a scale for each output channel, and inputs one scale each. An input that is never
negative uses all 255 steps; zero is exact either way, so padding stays zero.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from recaffe.graph import ops
from recaffe.graph.passes.prune import prune, rewrite, share_repeats
from recaffe.graph.passes.rounding import refinement_of, round_weights
from recaffe.graph.tensor import Function, Node, Tensor

_PRODUCTS = (ops.Convolution, ops.ConvolutionDataGradient, ops.MatrixProduct)
# These give the same bytes whether they come before the rounding or after it.
_MOVES = (ops.Concat, ops.MaxPool, ops.Permute, ops.Reshape)


class Code(NamedTuple):
    """How an input is stored in bytes."""

    dtype: str
    step: float

    @classmethod
    def of(cls, low: float, high: float, has_unsigned: bool) -> Code:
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
    wanted = {
        node.outputs[0]: ranges[node.inputs[0]]
        for node in function.nodes
        if isinstance(node.op, _PRODUCTS) and node.inputs[0] in ranges and suits(node)
    }
    producers: dict[Tensor, Node] = {}
    chosen: dict[Tensor, Code] = {}

    def encoded(x: Tensor, code: Code) -> Tensor:
        """x in bytes, rounded early, so that pooling and concatenation move bytes too."""
        chosen.setdefault(x, code)
        node = producers.get(x)
        if node is None:
            return (x * (1 / code.step)).astype(code.dtype)
        return x.graph.apply(node.op, [encoded(v, code) for v in node.inputs], x.shape, code.dtype)

    def rule(node: Node) -> Tensor | None:
        y = node.outputs[0]
        if isinstance(node.op, _MOVES) and len(node.outputs) == 1:
            producers[y] = node
        if y not in wanted:
            return None
        (x, weights), code = node.inputs, Code.of(*wanted[y], has_unsigned)
        refinement = refinement_of(wanted[y]).for_channels(x.shape[1])
        if refinement.shares and isinstance(node.op, ops.Convolution):
            factors = 1 / (code.step * np.reshape(refinement.shares, (-1,) + (1,) * (x.ndim - 2)))
            stored = (x * x.graph.constant(factors)).astype(code.dtype)
        else:
            refinement = refinement._replace(shares=())
            if x in producers and isinstance(producers[x].op, ops.MaxPool):
                # Maxima lie in their input's range, and its bytes may be there already.
                code = chosen.get(producers[x].inputs[0], code)
            stored = encoded(x, code)
        levels, steps, offsets = round_weights(node.op, weights, refinement, sums_pairs)
        by_channel = (y.shape[1],) + (1,) * (y.ndim - 2)
        sums = y.graph.apply(node.op, (stored, levels), y.shape)
        result = sums * (steps * code.step).reshape(by_channel)
        return result if offsets is None else result + offsets.reshape(by_channel)

    return prune(share_repeats(rewrite(function, rule)))
