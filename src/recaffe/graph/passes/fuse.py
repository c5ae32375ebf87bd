"""Fuse maps into each other and into reductions, and both into the heavy op before them.

First each map's value is either stored or computed again wherever it is used. Then the stored
ones gather into groups that share a loop, and a value used only inside its group needs no memory.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from recaffe.graph import ops
from recaffe.graph.scalar import COSTLY, ExpressionBuilder
from recaffe.graph.tensor import Function, Node, Origin, Tensor

# Bounds on one kernel's size.
_MOST_INLINED_OPERANDS = 8
_MOST_INLINED_OPERATIONS = 48
_MOST_GROUP_OPERANDS = 16
_MOST_GROUP_MEMBERS = 24
_MOST_REPEATED_OPERATIONS = 6
_COSTLY_OPERATIONS = 8
NodeTest = Callable[[Node], bool]


class _Inlined(NamedTuple):
    operands: tuple[Tensor, ...]
    cost: int


@dataclass(eq=False)
class _Group:
    first: Node
    position: int
    members: list[Tensor]
    operands: set[Tensor] = field(default_factory=set)
    # Until another group reads its results, a group can still move down the schedule.
    is_read: bool = False
    # Stored values that it computes again rather than read.
    recomputed: set[Tensor] = field(default_factory=set)


def fuse(
    function: Function, takes_epilogue: NodeTest, takes_sums: NodeTest = lambda node: False
) -> Function:
    """Join maps into as few loops as can be. They and reductions have one output each, as traced.

    A heavy op that `takes_sums` also adds up its channels, as BatchNorm and a bias's gradient need.
    """
    producers = {node.outputs[0]: node for node in function.nodes}
    inlined = _choose_inlined(function)
    groups = _gather(function, inlined, takes_epilogue, takes_sums)
    needed = set(function.results).union(*(group.operands for group in groups))
    _recompute_operands(groups, producers, inlined)
    nodes = [_emit(group, producers, inlined, needed) for group in groups]
    return replace(function, nodes=nodes)


def _operands(node: Node, inlined: dict[Tensor, _Inlined]) -> tuple[Tensor, ...]:
    found: list[Tensor] = []
    for value in node.inputs:
        found += inlined[value].operands if value in inlined else (value,)
    return tuple(dict.fromkeys(found))


def _cost(node: Node, inlined: dict[Tensor, _Inlined]) -> int:
    """The operations of a map, with those inlined into it."""
    assert isinstance(node.op, ops.Map)
    last = node.op.expression.instructions[-1]
    own = _COSTLY_OPERATIONS if last.name in COSTLY else bool(last.arguments)
    return own + sum(inlined[x].cost for x in dict.fromkeys(node.inputs) if x in inlined)


def _loop_shape(node: Node) -> ops.Shape:
    return node.op.shape if isinstance(node.op, ops.Reduce) else node.outputs[0].shape


def _sums_channels(node: Node) -> bool:
    """Whether it adds up an image to one number for each channel."""
    assert isinstance(node.op, ops.Reduce)
    shape, total = node.op.shape, node.outputs[0]
    is_by_channel = len(shape) > 2 and total.size == total.shape[1] == shape[1]
    return node.op.kind == "sum" and is_by_channel and total.size < math.prod(shape)


def _choose_inlined(function: Function) -> dict[Tensor, _Inlined]:
    users: dict[Tensor, list[Node]] = defaultdict(list)
    for node in function.nodes:
        for value in dict.fromkeys(node.inputs):
            users[value].append(node)
    results = set(function.results)
    inlined: dict[Tensor, _Inlined] = {}
    for node in function.nodes:
        value = node.outputs[0]
        if not isinstance(node.op, ops.Map) or value in results or "float" not in value.dtype:
            continue
        readers = users[value]
        if not all(isinstance(reader.op, ops.Map | ops.Reduce) for reader in readers):
            continue
        operands, cost = _operands(node, inlined), _cost(node, inlined)
        if len(operands) > _MOST_INLINED_OPERANDS or cost > _MOST_INLINED_OPERATIONS:
            continue
        if cost > 1 and any(_loop_shape(reader) != value.shape for reader in readers):
            continue
        streams = sum(operand.shape == value.shape for operand in operands)
        if len(readers) > 1 and (streams > 1 or cost > _MOST_REPEATED_OPERATIONS):
            continue
        inlined[value] = _Inlined(operands, cost)
    return inlined


def _gather(
    function: Function,
    inlined: dict[Tensor, _Inlined],
    takes_epilogue: NodeTest,
    takes_sums: NodeTest,
) -> list[_Group]:
    clock = itertools.count()
    groups: list[_Group] = []
    homes: dict[Tensor, _Group] = {}
    last_readers: dict[Tensor, _Group] = {}
    reduced = {node.outputs[0] for node in function.nodes if isinstance(node.op, ops.Reduce)}

    def candidates(node: Node, operands: Iterable[Tensor]) -> Iterable[_Group]:
        shape = _loop_shape(node)
        streams = [value for value in operands if value.shape == shape]
        siblings = [last_readers[value] for value in streams if value in last_readers]
        parents = [homes[value] for value in streams if value in homes]
        parents.sort(key=lambda group: -group.position)
        if isinstance(node.op, ops.Map):
            for group in parents:
                if isinstance(group.first.op, ops.Map) or takes_epilogue(group.first):
                    yield group
            yield from (group for group in siblings if isinstance(group.first.op, ops.Map))
        elif isinstance(node.op, ops.Reduce):
            if _sums_channels(node):
                yield from (group for group in parents if takes_sums(group.first))
            for group in siblings:
                op, same_axes = group.first.op, group.members[0].shape == node.outputs[0].shape
                if isinstance(op, ops.Reduce) and op.kind == node.op.kind and same_axes:
                    yield group

    def admits(group: _Group, node: Node, operands: tuple[Tensor, ...]) -> bool:
        inner = [value for value in operands if homes.get(value) is group]
        return (
            _loop_shape(group.first) == _loop_shape(node)
            and len(group.operands.union(operands)) <= _MOST_GROUP_OPERANDS
            and len(group.members) < _MOST_GROUP_MEMBERS
            # A reduction's result is not there until its loop ends, and integers round on storing.
            and reduced.isdisjoint(inner)
            and all("float" in value.dtype for value in inner)
        )

    for node in function.nodes:
        if node.outputs[0] in inlined:
            continue
        operands = _operands(node, inlined)
        ready = max((homes[value].position for value in operands if value in homes), default=-1)
        for group in candidates(node, operands):
            if (ready <= group.position or not group.is_read) and admits(group, node, operands):
                if ready > group.position:
                    group.position = next(clock)
                group.members += node.outputs
                break
        else:
            group = _Group(node, next(clock), list(node.outputs))
            groups.append(group)
        for value in operands:
            if homes.get(value) is not group:
                group.operands.add(value)
                last_readers[value] = group
                if value in homes:
                    homes[value].is_read = True
        homes.update(dict.fromkeys(node.outputs, group))
    return sorted(groups, key=lambda group: group.position)


def _recompute_operands(
    groups: list[_Group], producers: dict[Tensor, Node], inlined: dict[Tensor, _Inlined]
) -> None:
    """Spare an epilogue with sums the reading of a cheap map of what it reads anyway.

    BatchNorm's gradient reads its input, from which the mask of the ReLU after it follows.
    """
    alone = {g.members[0] for g in groups if isinstance(g.first.op, ops.Map) and not g.members[1:]}
    for group in groups:
        is_heavy = not isinstance(group.first.op, ops.Map | ops.Reduce)
        shape = _loop_shape(group.first)
        if not is_heavy or all(value.shape == shape for value in group.members):
            continue
        for value in alone & group.operands:
            node = producers[value]
            streams = {x for x in _operands(node, inlined) if x.shape == shape}
            is_cheap = _cost(node, inlined) <= _MOST_REPEATED_OPERATIONS and "float" in value.dtype
            if is_cheap and streams and streams <= group.operands - {*group.first.inputs}:
                group.recomputed.add(value)


def _emit(
    group: _Group,
    producers: dict[Tensor, Node],
    inlined: dict[Tensor, _Inlined],
    needed: set[Tensor],
) -> Node:
    first = group.first
    is_core = not isinstance(first.op, ops.Map | ops.Reduce)
    if is_core and len(group.members) == len(first.outputs):
        return first
    builder = ExpressionBuilder()
    operands: list[Tensor] = [first.outputs[0]] if is_core else []
    positions: dict[Tensor, int] = {first.outputs[0]: builder.load(0)} if is_core else {}
    origins: dict[Origin, None] = dict.fromkeys(first.origins if is_core else ())

    def position(value: Tensor) -> int:
        if value not in positions:
            if value in inlined or value in group.members or value in group.recomputed:
                node = producers[value]
                assert isinstance(node.op, ops.Map | ops.Reduce)
                arguments = [position(argument) for argument in node.inputs]
                (positions[value],) = builder.inline(node.op.expression, arguments)
                # What backward computes again is still backward's cost.
                if not node.origins or node.origins[0].stage in stages:
                    origins.update(dict.fromkeys(node.origins))
            else:
                positions[value] = builder.load(len(operands))
                operands.append(value)
        return positions[value]

    stages = {origin.stage for value in group.members for origin in producers[value].origins}
    outputs = tuple(value for value in group.members if value in needed)
    sums = [value for value in outputs if is_core and value.shape != _loop_shape(first)]
    if sums:
        # Back ends learn the loop's shape from the first output.
        outputs = (*([value for value in outputs if value not in sums] or first.outputs), *sums)
    expression = builder.build([position(value) for value in outputs])
    if is_core:
        op = ops.Fused(first.op, len(first.inputs), expression, len(sums))
        return Node(op, (*first.inputs, *operands[1:]), outputs, tuple(origins))
    assert isinstance(first.op, ops.Map | ops.Reduce)
    return Node(replace(first.op, expression=expression), tuple(operands), outputs, tuple(origins))
