"""Whether a function treats each sample of a batch by itself, so that the batch can be divided."""

from __future__ import annotations

from collections.abc import Collection, Hashable

from recaffe.graph import ops
from recaffe.graph.tensor import Function, Node, Tensor, with_rank

# Their first input may be a batch, and their second is weights.
_WEIGHTED = (ops.Convolution, ops.ConvolutionDataGradient, ops.MatrixProduct)
_POOLS = (ops.MaxPool, ops.SumPool, ops.MaxPoolGradient, ops.SumPoolGradient)


def work_on_a_sample(function: Function, batches: Collection[Tensor]) -> list[Hashable] | None:
    """What a pruned function does to each row of these inputs, or None if it mixes their rows.

    Traces of two batch sizes give equal lists if that size changes nothing else.
    """
    batched, work = set(batches), list[Hashable]()
    count = next(iter(batches)).shape[0]
    for node in function.nodes:
        op, shape = node.op, node.outputs[0].shape
        if not batched.isdisjoint(node.inputs):
            if shape[:1] != (count,) or not _keeps_rows(node, batched):
                return None
            batched.update(node.outputs)
            shape = shape[1:]
        if isinstance(op, ops.Constant):
            work.append((op.array.tobytes(), shape))
        else:
            work.append(((op.kind, op.expression) if isinstance(op, ops.Reduce) else op, shape))
    return work if batched.issuperset(function.outputs) and not function.updates else None


def _keeps_rows(node: Node, batched: set[Tensor]) -> bool:
    """Given that its output has a row for each sample."""
    op, rank = node.op, node.outputs[0].ndim
    match op:
        case ops.Gather() if 0 in op.axes:
            return False
        case ops.Map() | ops.Reduce() | ops.Gather():
            return all(
                x.ndim == rank if x in batched else with_rank(x.shape, rank)[0] == 1
                for x in node.inputs
            )
        case ops.Permute():
            return op.axes[0] == 0
        case ops.Concat():
            return op.axis != 0 and batched.issuperset(node.inputs)
    if isinstance(op, _WEIGHTED):
        return node.inputs[1] not in batched
    is_simple = isinstance(op, (ops.Reshape, ops.Slice, ops.Pad, *_POOLS))
    return is_simple and batched.issuperset(node.inputs)
