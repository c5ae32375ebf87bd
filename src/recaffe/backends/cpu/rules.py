"""What the CPU's kernels need of a layout: for the most part, channels innermost."""

from __future__ import annotations

import math

from recaffe.backends.convolution.ops import Arrange
from recaffe.backends.cpu import ops as cpu
from recaffe.graph import ops
from recaffe.graph.passes.layout import LayoutRules
from recaffe.graph.tensor import Node
from recaffe.graph.views import Order, View, channels_last, plain_order

_POOLS = (ops.MaxPool, ops.MaxPoolGradient, ops.SumPool, ops.SumPoolGradient)
_BY_PIXEL = (*_POOLS, cpu.Direct, cpu.DirectDataGradient, cpu.Winograd, cpu.Depthwise)
_WEIGHT_GRADIENTS = (
    cpu.DirectWeightGradient,
    cpu.WinogradWeightGradient,
    cpu.DepthwiseWeightGradient,
)


def core_of(op: ops.Op) -> ops.Op:
    return op.core if isinstance(op, ops.Fused) else op


def is_by_pixel(op: ops.Op) -> bool:
    """Whether one task computes the whole of each output, and so gives the same bits as any."""
    has_sums = isinstance(op, ops.Fused) and op.sums > 0
    return not has_sums and isinstance(core_of(op), (*_BY_PIXEL, cpu.Interleave, ops.Map))


def takes_epilogue(node: Node) -> bool:
    if isinstance(node.op, cpu.DirectWeightGradient):
        return math.prod(node.op.window.kernel) == 1
    return isinstance(node.op, (*_BY_PIXEL, ops.MatrixProduct)) and len(node.outputs) == 1


def takes_sums(node: Node) -> bool:
    return isinstance(node.op, _BY_PIXEL) and len(node.outputs) == 1


class CpuRules(LayoutRules):
    def input_order(self, node: Node, position: int) -> Order | None:
        op, rank = core_of(node.op), node.inputs[position].ndim
        if isinstance(node.op, ops.Fused) and position >= node.op.arity:
            return None
        if position == 0 and isinstance(op, cpu.Direct | cpu.DirectWeightGradient) and op.planar:
            return plain_order(rank)
        if isinstance(op, (*_POOLS, *_WEIGHT_GRADIENTS, cpu.Interleave)) or (
            position == 0 and isinstance(op, _BY_PIXEL)
        ):
            return channels_last(rank)
        return None

    def accepts(self, node: Node, position: int, view: View, order: Order) -> bool:
        return view.strides[order[-1]] == 1 or view.shape[order[-1]] == 1

    def output_order(self, node: Node) -> Order | None:
        op, rank = core_of(node.op), node.outputs[0].ndim
        if isinstance(op, Arrange):
            return op.order
        if isinstance(op, (*_BY_PIXEL, cpu.Interleave)):
            return channels_last(rank)
        if isinstance(op, cpu.DirectWeightGradient) and math.prod(op.window.kernel) > 1:
            # One transposition of whole squares from Caffe's order.
            return (*range(1, rank), 0)
        if isinstance(op, ops.Map | ops.Reduce | ops.Gather | ops.ScatterAdd | ops.Random):
            return None
        return plain_order(rank)

    def writes_with_gaps(self, node: Node) -> bool:
        return isinstance(
            core_of(node.op), (*_BY_PIXEL, cpu.Interleave, ops.Map, ops.MatrixProduct)
        )
