"""Remove what need not run: aliases, repeated work and unused nodes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from recaffe.graph import ops
from recaffe.graph.tensor import Function, Node, Tensor


def prune(function: Function) -> Function:
    """Drop aliases and every node that no result depends on. Inputs cut off what computed them."""
    given = set(function.inputs)
    renamed: dict[Tensor, Tensor] = {}
    nodes = []
    for node in function.nodes:
        if isinstance(node.op, ops.Identity | ops.CustomGradient):
            if node.outputs[0] not in given:
                renamed[node.outputs[0]] = renamed.get(node.inputs[0], node.inputs[0])
        else:
            nodes.append(_renamed(node, renamed))
    function = _with_nodes(function, nodes, renamed)

    needed = set(function.results) - given
    kept = []
    for node in reversed(function.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        if isinstance(node.op, ops.MaxPool) and node.outputs[-1] not in needed:
            node = node._replace(outputs=node.outputs[:1])
        if not given.isdisjoint(node.outputs):
            fresh = [Tensor(t.graph, t.shape, t.dtype) if t in given else t for t in node.outputs]
            node = node._replace(outputs=tuple(fresh))
        needed.update([value for value in node.inputs if value not in given])
        kept.append(node)
    return replace(function, nodes=kept[::-1])


def share_repeats(function: Function) -> Function:
    """Compute equal nodes once, and cancel views that undo each other."""
    renamed: dict[Tensor, Tensor] = {}
    seen: dict[object, Node] = {}
    views: dict[Tensor, Node] = {}
    nodes = []
    for node in function.nodes:
        node = _renamed(node, renamed)
        output = node.outputs[0]
        before = views.get(node.inputs[0]) if node.inputs else None
        if before and isinstance(node.op, ops.Reshape) and isinstance(before.op, ops.Reshape):
            node = node._replace(inputs=before.inputs)
        if before and isinstance(node.op, ops.Permute) and isinstance(before.op, ops.Permute):
            axes = tuple(before.op.axes[axis] for axis in node.op.axes)
            node = node._replace(op=ops.Permute(axes), inputs=before.inputs)
        if _changes_nothing(node):
            renamed[output] = node.inputs[0]
            continue
        key = (node.op, node.inputs, output.shape, output.dtype, len(node.outputs))
        first = seen.setdefault(key, node)
        if first is not node:
            renamed.update(zip(node.outputs, first.outputs, strict=True))
            continue
        if isinstance(node.op, ops.VIEWS):
            views[output] = node
        nodes.append(node)
    return _with_nodes(function, nodes, renamed)


def rewrite(function: Function, rule: Callable[[Node], Tensor | None]) -> Function:
    """Replace each one-output node for which `rule` writes another value."""
    renamed: dict[Tensor, Tensor] = {}
    if not function.nodes:
        return function
    graph = function.nodes[0].outputs[0].graph
    with graph.recording(()) as nodes:
        for node in function.nodes:
            node, count = _renamed(node, renamed), len(nodes)
            graph.origins = node.origins
            if (value := rule(node)) is None:
                nodes[count:] = [node]
            else:
                renamed[node.outputs[0]] = value
    return _with_nodes(function, nodes, renamed)


def _changes_nothing(node: Node) -> bool:
    if isinstance(node.op, ops.Permute):
        return node.op.axes == tuple(sorted(node.op.axes))
    return isinstance(node.op, ops.Reshape) and node.inputs[0].shape == node.outputs[0].shape


def _renamed(node: Node, renamed: Mapping[Tensor, Tensor]) -> Node:
    if renamed.keys().isdisjoint(node.inputs):
        return node
    inputs = tuple([renamed.get(value, value) for value in node.inputs])
    return Node(node.op, inputs, node.outputs, node.origins)


def _with_nodes(
    function: Function, nodes: list[Node], renamed: Mapping[Tensor, Tensor]
) -> Function:
    return Function(
        function.inputs,
        nodes,
        [renamed.get(value, value) for value in function.outputs],
        [(target, renamed.get(value, value)) for target, value in function.updates],
        function.stable,
    )


def signature(function: Function) -> Hashable:
    """A key that is equal for two traces of the same computation."""
    numbers = {value: number for number, value in enumerate(function.inputs)}
    parts: list[Hashable] = [(x.shape, x.dtype, x in function.stable) for x in function.inputs]
    for op, inputs, outputs, origins in function.nodes:
        name = op.array.tobytes() if isinstance(op, ops.Constant) else op
        results = [(value.shape, value.dtype) for value in outputs]
        parts.append((name, origins, *map(numbers.__getitem__, inputs), *results))
        numbers.update(zip(outputs, range(len(numbers), len(numbers) + len(outputs)), strict=True))
    updates = [(numbers[target], numbers[value]) for target, value in function.updates]
    return *parts, *map(numbers.__getitem__, function.outputs), *updates
