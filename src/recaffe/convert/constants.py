"""The values of a graph that weights alone decide."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from recaffe.backends.reference.evaluate import evaluate
from recaffe.graph.tensor import Node, Tensor
from recaffe.net.blobs.synced_memory import SyncedMemory


class Constants:
    """Computes each when it is asked for, and keeps none, since some are as large as weights."""

    def __init__(self, memories: Mapping[Tensor, SyncedMemory]) -> None:
        self._memories = memories
        self._nodes: dict[Tensor, Node] = {}

    def __contains__(self, value: Tensor) -> bool:
        return value in self._memories or value in self._nodes

    def absorb(self, node: Node) -> bool:
        """Take over a node if all of its inputs are constant, and say whether it was."""
        if not all(value in self for value in node.inputs):
            return False
        self._nodes.update(dict.fromkeys(node.outputs, node))
        return True

    def __getitem__(self, value: Tensor) -> NDArray[Any]:
        needed, pending = set(), [value]
        while pending:
            if (each := pending.pop()) not in needed:
                needed.add(each)
                pending += self._nodes[each].inputs if each in self._nodes else ()
        known = {v: self._memories[v].peek(v.shape) for v in needed if v in self._memories}
        for each, node in self._nodes.items():
            if each in needed and each not in known:
                results = evaluate(node, [known[operand] for operand in node.inputs])
                known.update(zip(node.outputs, results, strict=True))
        return known[value]
