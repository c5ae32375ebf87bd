"""What each op computes. Sums are taken in double precision, and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recaffe.backends.reference import spatial
from recaffe.backends.reference.spatial import Array
from recaffe.graph import ops
from recaffe.graph.ops import Shape
from recaffe.graph.scalar import Expression
from recaffe.graph.tensor import Node

_SCALARS: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "floor": np.floor,
    "round": np.rint,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
}


def evaluate(node: Node, inputs: Sequence[Array]) -> list[Array]:
    with np.errstate(all="ignore"):
        results = _compute(node.op, inputs, node.outputs[0].shape)
        return [_stored(r, output.dtype) for r, output in zip(results, node.outputs, strict=False)]


def _compute(op: ops.Op, inputs: Sequence[Array], shape: Shape) -> Sequence[Array]:
    match op:
        case ops.Constant():
            return [op.array]
        case ops.Map():
            return _expression(op.expression, inputs, shape)
        case ops.Reduce():
            axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
            terms = _expression(op.expression, inputs, op.shape)
            if op.kind == "sum":
                return [term.sum(axes, np.float64, keepdims=True) for term in terms]
            return [term.max(axes, keepdims=True, initial=-np.inf) for term in terms]
        case ops.Reshape():
            return [inputs[0].reshape(shape)]
        case ops.Permute():
            return [inputs[0].transpose(op.axes)]
        case ops.Slice():
            return [inputs[0][_box(op.start, shape)]]
        case ops.Pad():
            padded = np.zeros(shape, inputs[0].dtype)
            padded[_box(op.start, inputs[0].shape)] = inputs[0]
            return [padded]
        case ops.Concat():
            return [np.concatenate(inputs, op.axis)]
        case ops.MatrixProduct():
            return [inputs[0].astype(np.float64) @ inputs[1]]
        case ops.Convolution():
            return [spatial.convolution(inputs[0], inputs[1], op.window, op.groups, shape)]
        case ops.ConvolutionDataGradient():
            return [spatial.data_gradient(inputs[0], inputs[1], op.window, op.groups, shape)]
        case ops.ConvolutionWeightGradient():
            return [spatial.weight_gradient(inputs[0], inputs[1], op.window, op.groups, shape)]
        case ops.MaxPool():
            return spatial.max_pool(inputs[0], op.window, shape)
        case ops.MaxPoolGradient():
            return [spatial.pool_gradient(inputs[0], inputs[1], op.window, shape)]
        case ops.SumPool():
            return [spatial.sum_pool(inputs[0], op.window, shape)]
        case ops.SumPoolGradient():
            return [spatial.pool_gradient(inputs[0], None, op.window, shape)]
        case ops.Gather():
            return [inputs[0][_coordinates(op.axes, inputs[1:], inputs[0].shape, shape)]]
        case ops.ScatterAdd():
            total = np.zeros(shape)
            np.add.at(total, _coordinates(op.axes, inputs[1:], shape, inputs[0].shape), inputs[0])
            return [total]
        case ops.Random():
            return [_random(inputs[0], op.salt, shape)]
    raise NotImplementedError(f"{op} is made by a pass, and the reference runs none")


def _expression(expression: Expression, inputs: Sequence[Array], shape: Shape) -> list[Array]:
    values: list[Array] = []
    for name, arguments, value in expression.instructions:
        if name == "load":
            result: Any = inputs[int(value)]
        else:
            result = value if name == "const" else _SCALARS[name](*(values[a] for a in arguments))
        values.append(np.asarray(result, np.float32))
    return [np.broadcast_to(values[result], shape) for result in expression.results]


def _stored(array: Array, dtype: str) -> Array:
    if array.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        array = np.clip(np.rint(array), limits.min, limits.max)
    return np.asarray(array, dtype)


def _box(start: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))


def _coordinates(
    axes: Shape, indices: Sequence[Array], table: Shape, shape: Shape
) -> tuple[Array, ...]:
    coordinates = list(np.indices(table, sparse=True))
    for axis, index in zip(axes, indices, strict=True):
        coordinates[axis] = np.clip(np.nan_to_num(index), 0, table[axis] - 1).astype(np.int64)
    return tuple(np.broadcast_to(coordinate, shape) for coordinate in coordinates)


def _random(key: Array, salt: int, shape: Shape) -> Array:
    def mix(bits: Array) -> Array:
        bits = (bits ^ bits >> 16) * np.uint32(ops.HASH_FACTORS[0])
        bits = (bits ^ bits >> 15) * np.uint32(ops.HASH_FACTORS[1])
        return np.asarray(bits ^ bits >> 16)

    first, second = key.astype(np.uint32)
    bits = mix(np.arange(math.prod(shape)).astype(np.uint32) + first)
    bits = mix(mix(bits + second) + np.uint32(salt))
    return ((bits >> 8) * 2.0**-24).reshape(shape)
