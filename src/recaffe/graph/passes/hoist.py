"""Separate the work on weights alone, so that it runs only when they change."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from recaffe.graph import ops
from recaffe.graph.tensor import Function, Tensor


def prepared_values(
    function: Function, input_names: Mapping[Tensor, Hashable], numbers: dict[Hashable, int]
) -> dict[Tensor, int]:
    """The computed values that depend on stable inputs alone and that the rest of the graph reads.

    Each has a number that stands for how it is computed from the named inputs. With the same
    `numbers`, the same value has the same number in every function, whatever the input size.
    """

    def number(description: Hashable) -> int:
        return numbers.setdefault(description, len(numbers))

    known = {value: number(input_names[value]) for value in function.stable}
    constants: dict[Tensor, Hashable] = {}
    # The computed value that holds each one's memory. Views of inputs have none.
    owners: dict[Tensor, Tensor] = {}
    wanted: list[Tensor] = []
    for node in function.nodes:
        op, inputs = node.op, node.inputs
        if not all(value in known or value in constants for value in inputs):
            wanted += inputs
            continue
        name = op.array.tobytes() if isinstance(op, ops.Constant) else op
        operands = tuple([known[value] if value in known else constants[value] for value in inputs])
        for index, output in enumerate(node.outputs):
            description = (name, operands, index, output.shape, output.dtype)
            if known.keys().isdisjoint(inputs):
                constants[output] = description
                continue
            known[output] = number(description)
            if not isinstance(op, ops.VIEWS):
                owners[output] = output
            elif inputs[0] in owners:
                owners[output] = owners[inputs[0]]
    return {owners[v]: known[owners[v]] for v in wanted + function.results if v in owners}
