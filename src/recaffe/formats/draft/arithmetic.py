"""Arithmetic with NumPy's broadcasting, and reductions. A constant is an array."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from recaffe.formats.draft.arranging import as_value, broadcast, reshape
from recaffe.formats.draft.model import Array, Draft, Value
from recaffe.formats.draft.windows import convolve, global_pool, pool, window_of
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import replaced, with_rank

Operand = Value | Array
Reduction = Literal["sum", "mean", "max"]


def power(draft: Draft, x: Value, exponent: float = 1, scale: float = 1, shift: float = 0) -> Value:
    """(scale * x + shift) ^ exponent."""
    if (before := draft.made_by(x, "Power")) and before.definition.power_param.power == 1:
        inner, x = before.definition.power_param, before.bottoms[0]
        scale, shift = scale * inner.scale, scale * inner.shift + shift
    if (exponent, scale, shift) == (1, 1, 0):
        return x
    return draft.add("Power", [x], power=exponent, scale=scale, shift=shift)


def negate(draft: Draft, x: Operand) -> Operand:
    return power(draft, x, scale=-1) if isinstance(x, Value) else -x


def add(draft: Draft, a: Operand, b: Operand, frozen: bool = True) -> Value:
    return _combine(draft, "Bias", a, b, frozen)


def multiply(draft: Draft, a: Operand, b: Operand, frozen: bool = True) -> Value:
    return _combine(draft, "Scale", a, b, frozen)


def subtract(draft: Draft, a: Operand, b: Operand, frozen: bool = True) -> Value:
    if isinstance(a, Value) and isinstance(b, Value) and a.shape == b.shape:
        return draft.add("Eltwise", [a, b], operation="SUM", coeff=[1, -1])
    return add(draft, a, negate(draft, b), frozen)


def maximum(draft: Draft, operands: Sequence[Operand]) -> Value:
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    bottoms = [broadcast(draft, each, shape) for each in operands if isinstance(each, Value)]
    for constant in (each for each in operands if not isinstance(each, Value)):
        # Added to zeros of a blob's shape, a constant suits any batch size.
        bottoms.append(add(draft, draft.add("Power", bottoms[:1], scale=0), constant))
    return draft.add("Eltwise", bottoms, operation="MAX") if bottoms[1:] else bottoms[0]


def _combine(draft: Draft, kind: str, a: Operand, b: Operand, frozen: bool) -> Value:
    shape = np.broadcast_shapes(a.shape, b.shape)
    # Scale and Bias stretch only their second operand.
    if isinstance(b, Value) and (not isinstance(a, Value) or a.shape != shape == b.shape):
        a, b = b, a
    x, sizes = broadcast(draft, as_value(draft, a), shape), with_rank(b.shape, len(shape))
    varying = [axis for axis, size in enumerate(sizes) if size > 1]
    if isinstance(b, Value) and b.ndim == x.ndim and b.shape[:1] == shape[:1] != ():
        varying.append(0)  # A batch of one is still a batch.
    start, stop = min(varying, default=0), max(varying, default=-1) + 1
    covered = (*sizes[:start], *shape[start:stop], *sizes[stop:])

    if not isinstance(b, Value):
        if b.size == 1:
            return power(draft, x, **{"scale" if kind == "Scale" else "shift": b.item()})
        weight = np.broadcast_to(b.reshape(sizes), covered).reshape(shape[start:stop])
        if kind == "Bias" and (biased := _with_bias(draft, x, weight, start, frozen)):
            return biased
        return draft.add(kind, [x], shape, [weight], frozen, axis=start, num_axes=weight.ndim)
    b = broadcast(draft, b, covered)
    if b.shape == shape:
        return draft.add("Eltwise", [x, b], operation="PROD" if kind == "Scale" else "SUM")
    return draft.add(kind, [x, reshape(draft, b, shape[start:stop])], axis=start)


def _with_bias(draft: Draft, x: Value, bias: Array, axis: int, frozen: bool) -> Value | None:
    """The layer that made `x` once more, with this as its bias, if it has room for one."""
    step = draft.made_by(x, "Convolution", "Deconvolution", "InnerProduct", "Scale")
    if not step or len(step.weights) != 1 or bool(step.definition.param) != frozen:
        return None
    definition = copy.deepcopy(step.definition)
    if definition.type == "Scale":
        settings = definition.scale_param
        settings.bias_term, shape = True, step.weights[0].shape
    else:
        is_dense = definition.type == "InnerProduct"
        settings = definition.inner_product_param if is_dense else definition.convolution_param
        settings.ClearField("bias_term")
        shape = (settings.num_output,)
    if (axis, bias.shape) != (settings.axis, shape):
        return None
    definition.param.extend(step.definition.param)
    (y,) = draft.append(definition, step.bottoms, [x.shape], [*step.weights, bias])
    draft.steps[-1].scope = step.scope
    return y


def reduce(draft: Draft, x: Value, axes: Sequence[int], kind: Reduction) -> Value:
    """Reduce over `axes`, which stay with a size of 1."""
    axes = sorted(axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    method = "MAX" if kind == "max" else "AVE"
    if x.ndim > 3 and axes == [*range(2, x.ndim)] and kind != "sum":
        return global_pool(draft, x, method)
    if axes and axes == [*range(axes[0], x.ndim)] and kind != "max":
        y = draft.add("Reduction", [x], shape[: axes[0]], operation=kind.upper(), axis=axes[0])
        return reshape(draft, y, shape)
    for axis in axes:
        x = _reduce_axis(draft, x, axis, kind) if x.shape[axis] > 1 else x
    return x


def _reduce_axis(draft: Draft, x: Value, axis: int, kind: Reduction) -> Value:
    length = x.shape[axis]
    if axis == 1 and x.ndim == 4 and kind != "max":
        shares = np.full((1, length, 1, 1), 1 if kind == "sum" else 1 / length)
        return convolve(draft, x, [shares], window_of((1, 1)), frozen=True)
    columns = reshape(draft, x, as_columns(x.shape, axis), free=3)
    y = pool(draft, columns, "MAX" if kind == "max" else "AVE", window_of((length, 1)))
    y = reshape(draft, y, replaced(x.shape, axis, 1))
    return power(draft, y, scale=length) if kind == "sum" else y


def as_columns(shape: Shape, axis: int) -> Shape:
    """The shape of one-channel images whose columns run along `axis`."""
    return math.prod(shape[:axis]), 1, shape[axis], math.prod(shape[axis + 1 :])
