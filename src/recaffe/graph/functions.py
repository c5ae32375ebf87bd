"""Operations on tensors beyond their operators, each with its shape rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from recaffe.graph import ops
from recaffe.graph.ops import Shape, Window
from recaffe.graph.tensor import (
    Node,
    Operand,
    ShapeMismatch,
    Tensor,
    broadcast_shape,
    elementwise,
    replaced,
    with_rank,
)


def exp(x: Tensor) -> Tensor:
    return elementwise("exp", x)


def log(x: Tensor) -> Tensor:
    return elementwise("log", x)


def log1p(x: Tensor) -> Tensor:
    return elementwise("log1p", x)


def sqrt(x: Tensor) -> Tensor:
    return elementwise("sqrt", x)


def tanh(x: Tensor) -> Tensor:
    return elementwise("tanh", x)


def sigmoid(x: Tensor) -> Tensor:
    return elementwise("sigmoid", x)


def relu(x: Tensor) -> Tensor:
    return elementwise("relu", x)


def floor(x: Tensor) -> Tensor:
    return elementwise("floor", x)


def truncate(x: Tensor) -> Tensor:
    return where(x < 0, -floor(-x), floor(x))


def sign(x: Tensor) -> Tensor:
    return (x > 0) - (x < 0)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair. NaN wins, and at a tie the gradient goes to `a`."""
    return elementwise("max", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair. NaN wins, and at a tie the gradient goes to `a`."""
    return elementwise("min", a, b)


def equal(a: Operand, b: Operand) -> Tensor:
    return elementwise("eq", a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    return elementwise("ne", a, b)


def is_finite(x: Tensor) -> Tensor:
    return abs(x) < math.inf


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    return elementwise("where", condition, if_true, if_false)


def positions(like: Tensor, axis: int) -> Tensor:
    """0, 1, 2 ... along one axis of `like`, shaped to broadcast against it."""
    shape = replaced((1,) * like.ndim, axis, like.shape[axis])
    return like.graph.constant(np.arange(like.shape[axis]).reshape(shape))


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from `shape` by summing."""
    kept = with_rank(shape, x.ndim)
    return x.sum([axis for axis, size in enumerate(kept) if size == 1]).reshape(shape)


def softmax(x: Tensor, axis: int) -> Tensor:
    powers = exp(x - x.max([axis]))
    y = powers / powers.sum([axis])
    return with_gradient(y, [x], lambda g: [y * (g - (g * y).sum([axis]))])


def pad(x: Tensor, start: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Zeros of `shape`, with `x` placed at `start`."""
    start, shape = tuple(start), tuple(shape)
    if any(s < 0 or s + n > m for s, n, m in zip(start, x.shape, shape, strict=True)):
        raise ShapeMismatch(f"{x.shape} at offset {start} does not fit in {shape}")
    return x if shape == x.shape else x.graph.apply(ops.Pad(start), (x,), shape, x.dtype)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis %= first.ndim
    for part in parts:
        if part.ndim != first.ndim or replaced(part.shape, axis, first.shape[axis]) != first.shape:
            raise ShapeMismatch(
                f"cannot join {first.shape} and {part.shape} along axis {axis}: "
                "all other axes must be equal"
            )
    if len(parts) == 1:
        return first
    shape = replaced(first.shape, axis, sum(part.shape[axis] for part in parts))
    return first.graph.apply(ops.Concat(axis), parts, shape, first.dtype)


def convolution(x: Tensor, weights: Tensor, window: Window, groups: int, size: Shape) -> Tensor:
    """Slide `weights` over `x`, giving a result of the spatial shape `size`."""
    if x.ndim != weights.ndim or x.shape[1] != weights.shape[1] * groups:
        raise ShapeMismatch(f"cannot convolve {x.shape} with {weights.shape} in {groups} group(s)")
    shape = (x.shape[0], weights.shape[0], *size)
    return x.graph.apply(ops.Convolution(window, groups), (x, weights), shape)


def deconvolution(x: Tensor, weights: Tensor, window: Window, groups: int, size: Shape) -> Tensor:
    """The transpose of a convolution whose input has the spatial shape `size`."""
    if x.ndim != weights.ndim or x.shape[1] != weights.shape[0]:
        raise ShapeMismatch(f"cannot deconvolve {x.shape} with {weights.shape}")
    shape = (x.shape[0], weights.shape[1] * groups, *size)
    return x.graph.apply(ops.ConvolutionDataGradient(window, groups), (x, weights), shape)


def max_pool(x: Tensor, window: Window, size: Shape) -> tuple[Tensor, Tensor]:
    """The maxima, and the tap of its window at which each was found."""
    shape = (*x.shape[:2], *size)
    tap_type = "uint8" if math.prod(window.kernel) < 256 else "float32"
    outputs = Tensor(x.graph, shape), Tensor(x.graph, shape, tap_type)
    x.graph.nodes.append(Node(ops.MaxPool(window), (x,), outputs, x.graph.origins))
    return outputs


def tap_coordinates(taps: Tensor, window: Window) -> tuple[list[Tensor], Tensor]:
    """Where `max_pool`'s taps lie on each spatial axis, and which windows had no maximum."""
    coordinates, rest = [], taps
    for axis, (kernel, stride, pad, dilation) in reversed([*enumerate(zip(*window, strict=True))]):
        quotient = floor(rest / kernel)
        start = positions(taps, axis + 2) * stride - pad
        coordinates.append(start + (rest - quotient * kernel) * dilation)
        rest = quotient
    return coordinates[::-1], rest > 0


def sum_pool(x: Tensor, window: Window, size: Shape) -> Tensor:
    return x.graph.apply(ops.SumPool(window), (x,), (*x.shape[:2], *size))


def gather(x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """Read `x` with its coordinate on each given axis taken from a tensor of the same rank."""
    others = x.shape
    for axis, index in indices.items():
        if index.ndim != x.ndim:
            raise ShapeMismatch(f"indices {index.shape} need the rank of {x.shape}")
        others = replaced(others, axis, 1)
    shape = broadcast_shape([others, *(index.shape for index in indices.values())])
    if math.prod(shape) and not x.size:
        raise ShapeMismatch(f"cannot gather {shape} from the empty {x.shape}")
    op = ops.Gather(tuple(axis % x.ndim for axis in indices))
    return x.graph.apply(op, (x, *indices.values()), shape)


def scatter_add(values: Tensor, indices: Mapping[int, Tensor], shape: Shape) -> Tensor:
    """The transpose of gathering `values` from a tensor of `shape`."""
    op = ops.ScatterAdd(tuple(axis % len(shape) for axis in indices))
    return values.graph.apply(op, (values, *indices.values()), shape)


def identity(x: Tensor) -> Tensor:
    return x.graph.apply(ops.Identity(), (x,), x.shape, x.dtype)


def with_gradient(
    value: Tensor, inputs: Sequence[Tensor], rule: Callable[[Tensor], Sequence[Tensor | None]]
) -> Tensor:
    """`value`, differentiated by `rule`: from its gradient to one for each of `inputs`."""
    return value.graph.apply(ops.CustomGradient(rule), (value, *inputs), value.shape, value.dtype)


def stop_gradient(value: Tensor) -> Tensor:
    return with_gradient(value, [], lambda _: [])
