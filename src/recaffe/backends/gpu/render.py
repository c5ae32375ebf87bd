"""From a step to launches."""

from __future__ import annotations

from recaffe.backends.gpu.indexing import gather_launch, random_launch, scatter_launches
from recaffe.backends.gpu.kernel import Launch, Target
from recaffe.backends.gpu.maps import map_launch
from recaffe.backends.gpu.pooling import Pooling, pool_launch
from recaffe.backends.gpu.reductions import reduce_launches
from recaffe.backends.gpu.walk import unfuse
from recaffe.graph import ops
from recaffe.graph.passes.layout import Step
from recaffe.graph.tensor import Node


def renders(op: ops.Op) -> bool:
    """Whether `lower` takes this op. All that it takes can write with gaps, in any order."""
    core = op.core if isinstance(op, ops.Fused) else op
    return isinstance(
        core, ops.Map | ops.Reduce | Pooling | ops.Gather | ops.ScatterAdd | ops.Random
    )


def takes_epilogue(node: Node) -> bool:
    return isinstance(node.op, Pooling | ops.Gather | ops.Random) and len(node.outputs) == 1


def lower(step: Step, target: Target) -> list[Launch]:
    """The launches of a step that needs no library. It may add scratch to the step."""
    op, inputs, epilogue = unfuse(step)
    match op:
        case ops.Map():
            return [map_launch(target, op.expression, inputs, step.outputs)]
        case ops.Reduce():
            return reduce_launches(target, step, op)
        case ops.MaxPool() | ops.SumPool() | ops.MaxPoolGradient() | ops.SumPoolGradient():
            taps = step.outputs[len(epilogue.outputs) :]
            return [pool_launch(target, op, inputs, epilogue, taps)]
        case ops.Gather():
            return [gather_launch(target, op, inputs, epilogue)]
        case ops.ScatterAdd():
            return scatter_launches(target, op, inputs, step.outputs[0])
        case ops.Random():
            return [random_launch(target, op, inputs[0], epilogue)]
    raise NotImplementedError(f"{op} needs a kernel of the back end's own")
