"""Reverse-mode differentiation: a table of rules, and one walk back over the nodes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.tensor import Node, Tensor, elementwise, replaced

# For each scalar operation, one function an argument: (gradient, result, *arguments) to its
# share. None means no gradient. Rules use the result where they can, so that the argument of an
# activation need never be stored.
_SCALAR_RULES: dict[str, tuple[Callable[..., Tensor] | None, ...]] = {
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: g * fn.sign(x),),
    "sqrt": (lambda g, y, x: g * 0.5 / y,),
    "exp": (lambda g, y, x: g * y,),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sigmoid": (lambda g, y, x: g * y * (1 - y),),
    "relu": (lambda g, y, x: fn.where(y > 0, g, 0),),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "pow": (
        lambda g, y, a, b: g * b * elementwise("pow", a, b - 1),
        lambda g, y, a, b: g * y * fn.log(a),
    ),
    "max": (lambda g, y, a, b: fn.where(a < b, 0, g), lambda g, y, a, b: fn.where(a < b, g, 0)),
    "min": (lambda g, y, a, b: fn.where(b < a, 0, g), lambda g, y, a, b: fn.where(b < a, g, 0)),
    "where": (
        None,
        lambda g, y, c, a, b: fn.where(c, g, 0),
        lambda g, y, c, a, b: fn.where(c, 0, g),
    ),
    **dict.fromkeys(("floor", "round"), (None,)),
    **dict.fromkeys(("lt", "le", "eq", "ne"), (None, None)),
}


def _map(node: Node, op: ops.Map, g: Tensor, position: int) -> Tensor | None:
    *operands, last = op.expression.instructions
    target = node.inputs[position]
    if last.name == "load":
        return fn.sum_to(g, target.shape)
    loads = [index for index, operand in enumerate(operands) if operand.name == "load"]
    rule = _SCALAR_RULES[last.name][loads[position]]
    if rule is None:
        return None
    arguments = [node.inputs[int(o.value)] if o.name == "load" else o.value for o in operands]
    return fn.sum_to(rule(g, node.outputs[0], *arguments), target.shape)


def _reduce(node: Node, op: ops.Reduce, g: Tensor, position: int) -> Tensor:
    if op.kind == "sum":
        return g.broadcast_to(op.shape)
    winners = fn.equal(node.inputs[0], node.outputs[0])
    return winners * (g / fn.sum_to(winners, g.shape))


def _concat(node: Node, op: ops.Concat, g: Tensor, position: int) -> Tensor:
    edges = [0, *itertools.accumulate(part.shape[op.axis] for part in node.inputs)]
    return g.slice(op.axis, edges[position], edges[position + 1])


def _convolution(node: Node, op: ops.Convolution, g: Tensor, position: int) -> Tensor:
    x, weights = node.inputs
    if position == 0:
        return fn.deconvolution(g, weights, op.window, op.groups, x.shape[2:])
    return g.graph.apply(ops.ConvolutionWeightGradient(op.window, op.groups), (x, g), weights.shape)


def _deconvolution(node: Node, op: ops.ConvolutionDataGradient, g: Tensor, position: int) -> Tensor:
    x, weights = node.inputs
    if position == 0:
        return fn.convolution(g, weights, op.window, op.groups, x.shape[2:])
    return g.graph.apply(ops.ConvolutionWeightGradient(op.window, op.groups), (g, x), weights.shape)


def _matrix_product(node: Node, op: ops.MatrixProduct, g: Tensor, position: int) -> Tensor:
    a, b = node.inputs
    return g @ b.transpose() if position == 0 else a.transpose() @ g


def _gather(node: Node, op: ops.Gather, g: Tensor, position: int) -> Tensor | None:
    x, *indices = node.inputs
    by_axis = dict(zip(op.axes, indices, strict=True))
    return None if position else fn.scatter_add(g, by_axis, x.shape)


def _scatter_add(node: Node, op: ops.ScatterAdd, g: Tensor, position: int) -> Tensor | None:
    values, *indices = node.inputs
    by_axis = dict(zip(op.axes, indices, strict=True))
    return None if position else fn.gather(g, by_axis).broadcast_to(values.shape)


# (node, op, gradient of its first output, position of an input) to that input's share.
_RULES: dict[type[ops.Op], Callable[[Node, Any, Tensor, int], Tensor | None]] = {
    ops.Identity: lambda node, op, g, _: g,
    ops.Map: _map,
    ops.Reduce: _reduce,
    ops.Reshape: lambda node, op, g, _: g.reshape(node.inputs[0].shape),
    ops.Permute: lambda node, op, g, _: g.permute([op.axes.index(a) for a in range(g.ndim)]),
    ops.Pad: lambda node, op, g, _: g.box(op.start, node.inputs[0].shape),
    ops.Concat: _concat,
    ops.Convolution: _convolution,
    ops.ConvolutionDataGradient: _deconvolution,
    ops.MatrixProduct: _matrix_product,
    ops.MaxPool: lambda node, op, g, _: g.graph.apply(
        ops.MaxPoolGradient(op.window), (g, node.outputs[1]), node.inputs[0].shape
    ),
    ops.SumPool: lambda node, op, g, _: g.graph.apply(
        ops.SumPoolGradient(op.window), (g,), node.inputs[0].shape
    ),
    ops.Gather: _gather,
    ops.ScatterAdd: _scatter_add,
    ops.Random: lambda node, op, g, _: None,
}


def _assembled(parts: Sequence[tuple[ops.Shape, Tensor]], shape: ops.Shape) -> Tensor:
    """The gradient of a value from those of its slices, each with its start.

    Slices that tile an axis are joined. Padding each to the whole would take quadratic time.
    """
    parts = sorted(parts, key=lambda part: part[0])
    for axis, size in enumerate(shape):
        edges = [0, *itertools.accumulate(g.shape[axis] for _, g in parts)]
        tiles = [
            (replaced((0,) * len(shape), axis, low), replaced(shape, axis, high - low))
            for low, high in itertools.pairwise(edges)
        ]
        if edges[-1] == size and tiles == [(start, g.shape) for start, g in parts]:
            return fn.concatenate([g for _, g in parts], axis)
    first, *others = (fn.pad(g, start, shape) for start, g in parts)
    return sum(others, first)


def gradients(
    nodes: Sequence[Node], seeds: Iterable[tuple[Tensor, Tensor]], targets: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradient of each target, given that of each seeded value. None stands for zero.

    `nodes` must be as traced: no pass has run on them.
    """
    affected = set(targets)
    for node in nodes:
        if not affected.isdisjoint(node.inputs):
            affected.update(node.outputs)

    totals: dict[Tensor, Tensor] = {}
    sliced: dict[Tensor, list[tuple[ops.Shape, Tensor]]] = {}

    def add(value: Tensor, share: Tensor | None) -> None:
        if share is not None:
            share = share.broadcast_to(value.shape)
            totals[value] = totals[value] + share if value in totals else share

    def total(value: Tensor) -> Tensor | None:
        if value in sliced:
            add(value, _assembled(sliced.pop(value), value.shape))
        return totals.get(value)

    for value, seed in seeds:
        add(value, seed)
    for node in reversed(nodes):
        gradient = total(node.outputs[0])
        if gradient is None or node.outputs[0] not in affected:
            continue
        if isinstance(node.op, ops.Slice):
            sliced.setdefault(node.inputs[0], []).append((node.op.start, gradient))
            continue
        if isinstance(node.op, ops.CustomGradient):
            for value, share in zip(node.inputs[1:], node.op.rule(gradient), strict=True):
                add(value, share)
            continue
        for position, value in enumerate(node.inputs):
            if value in affected:
                add(value, _RULES[type(node.op)](node, node.op, gradient, position))
    return [total(target) for target in targets]
