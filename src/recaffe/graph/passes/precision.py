"""Store activations in a narrow float type. Weights, their gradients and all sums stay float32."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from recaffe.graph import ops
from recaffe.graph.scalar import COPY, ZERO
from recaffe.graph.tensor import Function, Node, Tensor

_NARROWED = (
    ops.Convolution,
    ops.ConvolutionDataGradient,
    ops.MaxPoolGradient,
    ops.SumPoolGradient,
)
_FOLLOWING = (ops.MaxPool, ops.SumPool, ops.Concat, ops.Pad, *ops.VIEWS)


def heads(function: Function) -> set[Tensor]:
    """The values that no convolution waits for, such as a detector's boxes."""
    awaited: set[Tensor] = set()
    for node in reversed(function.nodes):
        if isinstance(node.op, _NARROWED) or not awaited.isdisjoint(node.outputs):
            awaited.update(node.inputs)
    return {node.outputs[0] for node in function.nodes} - awaited


def narrow(function: Function, dtype: str, spared: Collection[Tensor] = ()) -> Function:
    """Retype what convolutions write, and every value of that size that is computed from it.

    The type says how a value is stored if it is: inside a fused kernel it stays float32. Inputs
    are never retyped, so a heavy op can meet float32 operands, which its back end casts. What
    convolutions and maps write to `spared` values stays float32.
    """
    renamed: dict[Tensor, Tensor] = {}
    exact = {value for _, value in function.updates}.union(spared)
    # Sums, and what is made of them at their size, such as BatchNorm's mean.
    statistics: set[Tensor] = set()
    nodes = []
    for node in function.nodes:
        inputs = tuple([renamed.get(value, value) for value in node.inputs])
        output = node.outputs[0]
        narrow_inputs = [value for value in inputs if value.dtype == dtype]
        if isinstance(node.op, ops.Reduce) and node.op.is_origin and narrow_inputs:
            # Storing these values has lost more digits than float32's sums can.
            nodes.append(Node(ops.Map(ZERO), (), node.outputs, node.origins))
            statistics.add(output)
            continue
        follows_a_sum = any(v in statistics and v.shape == output.shape for v in inputs)
        if isinstance(node.op, ops.Reduce) or (isinstance(node.op, ops.Map) and follows_a_sum):
            statistics.add(output)
            wanted = False
        elif isinstance(node.op, ops.Map):
            is_copy = node.op.expression == COPY
            wanted = output not in exact and any(
                is_copy or v.shape == output.shape for v in narrow_inputs
            )
            # A stored square leaves float16's range when an activation passes 255.
            wanted &= not (dtype == "float16" and inputs == inputs[:1] * 2)
        elif isinstance(node.op, _FOLLOWING):
            wanted = len(narrow_inputs) == len(inputs)
        else:
            wanted = isinstance(node.op, _NARROWED) and output not in spared
        if wanted and output.dtype == "float32":
            renamed[output] = Tensor(output.graph, output.shape, dtype)
        outputs = tuple([renamed.get(value, value) for value in node.outputs])
        nodes.append(Node(node.op, inputs, outputs, node.origins))
    return replace(
        function,
        nodes=nodes,
        outputs=[renamed.get(value, value) for value in function.outputs],
        updates=[(target, renamed.get(value, value)) for target, value in function.updates],
    )
