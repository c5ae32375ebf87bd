"""A quantised layer's operands as arrays, by the very rules that the devices compile."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.reference.evaluate import evaluate
from recaffe.graph import ops
from recaffe.graph.passes.rounding import Refinement, round_weights
from recaffe.graph.tensor import Graph
from recaffe.layers.convolution import Convolution
from recaffe.net.wiring.wired_layer import WiredLayer

Array = NDArray[np.float32]


class Rounded(NamedTuple):
    """`RoundedWeights` as arrays, with `steps` and `offsets` flat."""

    levels: NDArray[np.int8]
    steps: Array
    offsets: Array


def rounded(op: ops.Op, weights: Array, refinement: Refinement) -> Rounded:
    graph = Graph()
    given = graph.input(weights.shape)
    levels, steps, offsets = round_weights(op, given, refinement)
    values: dict[Any, NDArray[Any]] = {given: weights}
    for node in graph.nodes:
        values.update(
            zip(node.outputs, evaluate(node, [values[x] for x in node.inputs]), strict=True)
        )
    shifts = np.zeros(steps.size, np.float32) if offsets is None else values[offsets].ravel()
    return Rounded(values[levels].astype(np.int8), values[steps].ravel(), shifts)


def as_the_op_sees(wired: WiredLayer, x: Array) -> Array:
    """A layer's bottom with one axis of items and then that of channels."""
    if isinstance(wired.layer, Convolution):
        return x.reshape(math.prod(x.shape[: wired.layer.axis]), *x.shape[wired.layer.axis :])
    return x.reshape(-1, wired.weights[0].count // wired.definition.inner_product_param.num_output)
