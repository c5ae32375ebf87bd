"""Reading off a layer's graph whether it only scales and shifts each channel."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.convert.constants import Constants
from recaffe.graph import ops
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function, Node, Tensor, with_rank
from recaffe.net.net import Net
from recaffe.net.wiring.wired_layer import WiredLayer

# Others may look affine at one input size only, as pooling over a single pixel does.
_CANDIDATES = frozenset({"BatchNorm", "BN", "Bias", "Dropout", "Power", "Scale"})


class Affine(NamedTuple):
    """y = x * scale + shift, in double precision, with one value or one for each channel."""

    scale: NDArray[np.float64]
    shift: NDArray[np.float64]

    def then(self, other: Affine) -> Affine:
        return Affine(self.scale * other.scale, self.shift * other.scale + other.shift)

    @property
    def changes_nothing(self) -> bool:
        return bool((self.scale == 1).all() and (self.shift == 0).all())


def affine_of(net: Net, wired: WiredLayer) -> Affine | None:
    if wired.definition.type not in _CANDIDATES or len(wired.bottoms + wired.tops) != 2:
        return None
    trace = net.new_trace()
    x = trace.value(wired.bottoms[0])
    trace.forward(wired)
    if x.ndim < 2 or trace.updates or wired.draws_random:
        return None
    y = trace.value(wired.tops[0])
    function = prune(Function([*trace.reads.values()], trace.graph.nodes, [y]))
    constants = Constants(
        {v: memory for memory, v in trace.reads.items() if memory in trace.weights}
    )
    found = Affine(np.ones(1), np.zeros(1))
    for node in function.nodes:
        if not constants.absorb(node):
            if not (step := _step(node, x, constants)):
                return None
            found, x = found.then(step), node.outputs[0]
    return found if function.outputs[0] is x else None


def _step(node: Node, x: Tensor, constants: Constants) -> Affine | None:
    """The node as an Affine, if it is `x op c` for a constant c along the channels."""
    if not isinstance(node.op, ops.Map) or node.inputs[0] is not x:
        return None
    operand: Any
    match node.op.expression.instructions:
        case (("load", _, _), ("const", _, operand), (name, _, _)):
            pass
        case (("load", _, _), ("load", _, _), (name, _, _)) if node.inputs[1] in constants:
            operand = constants[node.inputs[1]]
            if operand.size != with_rank(operand.shape, x.ndim)[1]:
                return None
        case _:
            return None
    c, one, zero = np.asarray(operand, np.float64).reshape(-1), np.ones(1), np.zeros(1)
    return {"add": Affine(one, c), "sub": Affine(one, -c), "mul": Affine(c, zero)}.get(name)
