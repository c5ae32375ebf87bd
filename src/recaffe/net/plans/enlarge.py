"""Stretch a function's spatial axes to rounder sizes, so that one program serves many inputs.

Each value then lies in the corner of a larger array, and what surrounds it is meaningless. Only
windows look sideways, so before each window the surround is set to what the op takes to lie
outside its input. The true sizes come at run time.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Function, Graph, Node, Tensor

_STEPS_AN_OCTAVE = 8
_LEAST_STEP = 8
_WINDOWS = (ops.Convolution, ops.ConvolutionDataGradient, ops.MaxPool, ops.SumPool)
# For each axis its stretched size, or None if it keeps its own.
_Stretch = tuple[int | None, ...]


class _Unfit(Exception):
    """Raised for an op that needs the true size of an axis, as a reshape or a global sum does."""


class Enlargement(NamedTuple):
    # Equal for functions that enlarge to the same one.
    key: Hashable
    stretches: dict[Tensor, _Stretch]
    # What to give the enlarged function as its last input.
    true_sizes: list[int]

    def shape(self, value: Tensor) -> Shape:
        return _stretched(value.shape, self.stretches.get(value))


def rounder(size: int) -> int:
    step = max((1 << size.bit_length()) // (2 * _STEPS_AN_OCTAVE), _LEAST_STEP)
    return size + -size % step


def plan_enlargement(function: Function) -> Enlargement | None:
    """Stretch the images among the inputs. None if there is none, or if some op cannot follow."""
    stretches: dict[Tensor, _Stretch] = {
        value: (None, None, *map(rounder, value.shape[2:]))
        for value in function.inputs
        if value.ndim > 3 and value not in function.stable
    }
    if function.updates or not stretches or not all(value.size for value in stretches):
        return None
    numbers = {value: number for number, value in enumerate(function.inputs)}
    key: list[Hashable] = [(_stretched(v.shape, stretches.get(v)), v.dtype) for v in numbers]
    true_sizes: list[int] = []
    for node in function.nodes:
        op, output, stretch = node.op, node.outputs[0], None
        if not stretches.keys().isdisjoint(node.inputs):
            try:
                stretch = _stretch_of(node, stretches)
            except _Unfit:
                return None
            stretches.update(dict.fromkeys(node.outputs, stretch))
            if _looks_sideways(op):
                true_sizes += node.inputs[0].shape[2:]
        name = op.array.tobytes() if isinstance(op, ops.Constant) else _op_for(op, stretch)
        operands = tuple([numbers[value] for value in node.inputs])
        shape = _stretched(output.shape, stretch)
        key.append((name, operands, shape, output.dtype, len(node.outputs)))
        for value in node.outputs:
            numbers[value] = len(numbers)
    key += [numbers[value] for value in function.outputs]
    return Enlargement(tuple(key), stretches, true_sizes)


def enlarge(function: Function, enlargement: Enlargement) -> Function:
    """The function on stretched inputs, which must come surrounded by zeros."""
    graph, stretches = Graph(), enlargement.stretches
    new = {value: graph.input(enlargement.shape(value), value.dtype) for value in function.inputs}
    true_sizes, used = graph.input((len(enlargement.true_sizes),)), 0
    for node in function.nodes:
        graph.origins = node.origins
        op, stretch = node.op, stretches.get(node.outputs[0])
        inputs = [new[value] for value in node.inputs]
        if stretch and _looks_sideways(op):
            first, used = used, used + inputs[0].ndim - 2
            outside = -math.inf if isinstance(op, ops.MaxPool) else 0
            if outside or node.inputs[0] not in function.inputs:
                inside = _inside(inputs[0], true_sizes.slice(0, first, used))
                inputs[0] = fn.where(inside, inputs[0], outside)
        elif stretch and isinstance(op, ops.Map | ops.Reduce | ops.Concat):
            olds = [stretches.get(value) for value in node.inputs]
            inputs = [_cropped(x, old, stretch) for x, old in zip(inputs, olds, strict=True)]
        new.update({v: Tensor(graph, enlargement.shape(v), v.dtype) for v in node.outputs})
        outputs = tuple([new[value] for value in node.outputs])
        graph.nodes.append(Node(_op_for(op, stretch), tuple(inputs), outputs, node.origins))
    return Function(
        [*(new[value] for value in function.inputs), true_sizes],
        graph.nodes,
        [new[value] for value in function.outputs],
        stable=frozenset(new[value] for value in function.stable),
    )


def _stretched(shape: Shape, stretch: _Stretch | None) -> Shape:
    if stretch is None:
        return shape
    return tuple([new or own for own, new in zip(shape, stretch, strict=True)])


def _op_for(op: ops.Op, stretch: _Stretch | None) -> ops.Op:
    if stretch and isinstance(op, ops.Reduce):
        return replace(op, shape=_stretched(op.shape, stretch))
    return op


def _looks_sideways(op: ops.Op) -> bool:
    if not isinstance(op, _WINDOWS):
        return False
    return {*op.window.kernel, *op.window.stride} != {1} or any(op.window.pad)


def _stretch_of(node: Node, stretches: dict[Tensor, _Stretch]) -> _Stretch:
    op, shape, first = node.op, node.outputs[0].shape, stretches.get(node.inputs[0])
    if isinstance(op, ops.Map):
        return _common(shape, node.inputs, stretches)
    if isinstance(op, ops.Reduce):
        stretch = _common(op.shape, node.inputs, stretches)
        if not any(new and a != b for new, a, b in zip(stretch, shape, op.shape, strict=True)):
            return stretch
    elif isinstance(op, ops.Concat) and all(value in stretches for value in node.inputs):
        parts = [stretches[value] for value in node.inputs]
        if len({tuple(map(bool, part)) for part in parts}) == 1 and not parts[0][op.axis]:
            return _common(shape, node.inputs, stretches)
    elif first and isinstance(op, ops.Permute):
        return tuple([first[axis] for axis in op.axes])
    elif first and isinstance(op, ops.Slice):
        return tuple([new and new - start for new, start in zip(first, op.start, strict=True)])
    elif first and isinstance(op, _WINDOWS) and stretches.keys().isdisjoint(node.inputs[1:]):
        given = [new for new in first[2:] if new]
        if first[:2] == (None, None) and len(given) == len(shape) - 2:
            sizes = [_slid(op, *axis) for axis in zip(given, *op.window, strict=True)]
            if all(new >= own for new, own in zip(sizes, shape[2:], strict=True)):
                return (None, None, *sizes)
    raise _Unfit


def _common(shape: Shape, values: Sequence[Tensor], stretches: dict[Tensor, _Stretch]) -> _Stretch:
    """On each axis, the least that any of the operands has."""
    known = {stretches[value] for value in values if value in stretches}
    if set(map(len, known)) != {len(shape)}:
        raise _Unfit
    common = next(iter(known))
    if len(known) > 1:
        common = tuple([min(filter(None, axis), default=None) for axis in zip(*known, strict=True)])
    for value in values:
        stretch = stretches.get(value)
        if stretch == common and value.shape == shape:
            continue
        for axis in range(-value.ndim, 0):
            needed = shape[axis] if stretch and stretch[axis] else 1
            if common[axis] and value.shape[axis] != needed:
                raise _Unfit
    return common


def _slid(op: ops.Op, size: int, kernel: int, stride: int, pad: int, dilation: int) -> int:
    extent = dilation * (kernel - 1) + 1
    if isinstance(op, ops.ConvolutionDataGradient):
        return (size - 1) * stride + extent - 2 * pad
    slack = size + 2 * pad - extent
    if isinstance(op, ops.Convolution):
        return slack // stride + 1
    # Pooling may round up, but its last window starts inside.
    return min(-(-slack // stride), (size + pad - 1) // stride) + 1


def _cropped(x: Tensor, own: _Stretch | None, common: _Stretch) -> Tensor:
    if own is None:
        return x
    sizes = [new if old and new else n for n, old, new in zip(x.shape, own, common, strict=True)]
    return x.box((0,) * x.ndim, sizes)


def _inside(x: Tensor, true_sizes: Tensor) -> Tensor:
    """1 over the true value's pixels, and 0 around them."""
    masks = [fn.positions(x, i + 2) < true_sizes.slice(0, i, i + 1) for i in range(x.ndim - 2)]
    return math.prod(masks[1:], start=masks[0])
