"""Arithmetic, products of matrices, and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from recaffe.formats.draft.arithmetic import (
    Operand,
    Reduction,
    add,
    maximum,
    multiply,
    negate,
    power,
    reduce,
    subtract,
)
from recaffe.formats.draft.arranging import as_value, permute, reshape, take
from recaffe.formats.draft.model import Draft, NoExactForm, Value
from recaffe.formats.onnx.node import Node, Result, canonical, operator
from recaffe.formats.onnx.operators.activations import clipped
from recaffe.graph.tensor import replaced

# x times one of these chains of layers on x is an activation with a name of its own.
_GATES = {("Sigmoid",): "Swish", ("HardSigmoid",): "HardSwish", ("TanH", "BNLL"): "Mish"}


@operator("Add", "Sum", "Mean")
def total(draft: Draft, node: Node) -> Result:
    y = functools.reduce(lambda a, b: add(draft, a, b, not node.learned), node.inputs)
    return power(draft, y, scale=1 / len(node.inputs) if node.kind == "Mean" else 1)


@operator("Sub")
def difference(draft: Draft, node: Node) -> Value:
    return subtract(draft, node.inputs[0], node.inputs[1])


@operator("Mul")
def product(draft: Draft, node: Node) -> Value:
    a, b = node.inputs
    if isinstance(a, Value) and isinstance(b, Value):
        for x, gate in ((a, b), (b, a)):
            if activation := _gated(draft, x, gate) or _gelu(draft, x, gate):
                return activation
    return multiply(draft, a, b, not node.learned)


def _gated(draft: Draft, x: Value, gate: Value) -> Value | None:
    for chain, activation in _GATES.items():
        source: Value | None = gate
        for kind in chain:
            step = draft.made_by(source, kind) if source else None
            source = step.bottoms[0] if step else None
        if source is x:
            return draft.add(activation, [x])
    return None


def _gelu(draft: Draft, scaled: Value, gate: Value) -> Value | None:
    """A GELU layer for this product, if it is one.

    Exporters spell it x * (erf(x / sqrt(2)) + 1), and put the half in any of three places.
    """
    (x, outer, shift), (curve, height, offset) = _linear(draft, scaled), _linear(draft, gate)
    if shift or height != offset or not (erf := draft.made_by(curve, "Erf")):
        return None
    source, inner, shift = _linear(draft, erf.bottoms[0])
    if source is not x or shift or not math.isclose(inner, math.sqrt(0.5), rel_tol=1e-6):
        return None
    return power(draft, draft.add("GELU", [x]), scale=2 * outer * height)


def _linear(draft: Draft, y: Value) -> tuple[Value, float, float]:
    """x, scale and shift, such that y = x * scale + shift."""
    step = draft.made_by(y, "Power")
    if not step or step.definition.power_param.power != 1:
        return y, 1, 0
    return step.bottoms[0], step.definition.power_param.scale, step.definition.power_param.shift


@operator("Div")
def quotient(draft: Draft, node: Node) -> Value:
    a, b = node.inputs
    with np.errstate(divide="ignore"):
        inverse = power(draft, b, -1) if isinstance(b, Value) else 1 / b.astype(np.float64)
    return multiply(draft, a, inverse)


@operator("Neg")
def negative(draft: Draft, node: Node) -> Operand:
    return negate(draft, node.x)


@operator("Sqrt", "Reciprocal")
def root(draft: Draft, node: Node) -> Value:
    return power(draft, node.x, 0.5 if node.kind == "Sqrt" else -1)


@operator("Pow")
def raised(draft: Draft, node: Node) -> Value:
    exponent = node.constant(1, "exponent")
    if exponent.size != 1 or exponent.ndim > node.x.ndim:
        raise NoExactForm("its exponent must be one number")
    return power(draft, node.x, float(exponent.item()))


@operator("Max", "Min")
def extreme(draft: Draft, node: Node) -> Operand:
    values = [each for each in node.inputs if isinstance(each, Value)]
    bounds = [each for each in node.inputs if not isinstance(each, Value)]
    if len(values) == len(bounds) == 1 and bounds[0].size == 1:
        x = reshape(draft, values[0], np.broadcast_shapes(values[0].shape, bounds[0].shape))
        limits = (
            (bounds[0].item(), math.inf) if node.kind == "Max" else (-math.inf, bounds[0].item())
        )
        return clipped(draft, x, *limits)
    if node.kind == "Max":
        return maximum(draft, node.inputs)
    return negate(draft, maximum(draft, [negate(draft, each) for each in node.inputs]))


@operator("MatMul")
def matmul(draft: Draft, node: Node) -> Value:
    return _matrix_product(draft, *node.inputs)


@operator("Gemm")
def gemm(draft: Draft, node: Node) -> Value:
    a, b, *rest = node.inputs
    a, b = (
        _transposed(draft, matrix) if node.attribute(flag, 0) else matrix
        for matrix, flag in ((a, "transA"), (b, "transB"))
    )
    y = _matrix_product(draft, a, _scaled(draft, b, node.attribute("alpha", 1.0)))
    beta = node.attribute("beta", 1.0)
    return (
        add(draft, y, _scaled(draft, rest[0], beta), False) if rest and rest[0] is not None else y
    )


def _transposed(draft: Draft, x: Operand) -> Operand:
    return permute(draft, x, (1, 0)) if isinstance(x, Value) else x.T


def _scaled(draft: Draft, x: Operand, factor: float) -> Operand:
    if isinstance(x, Value):
        return power(draft, x, scale=factor)
    return x if factor == 1 else x * factor


def _matrix_product(draft: Draft, a: Operand, b: Operand) -> Value:
    if isinstance(a, Value) and not isinstance(b, Value) and b.ndim == 2:
        shape = (*a.shape[:-1], b.shape[1])
        if a.ndim == 2 and (flat := draft.made_by(a, "Flatten")):
            a = flat.bottoms[0]  # InnerProduct flattens by itself.
        settings = {"num_output": shape[-1], "axis": len(shape) - 1, "bias_term": False}
        return draft.add("InnerProduct", [a], shape, [b.T], **settings)
    # A vector is a matrix of one row or column, which the result then lacks.
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    a, b = as_value(draft, a), as_value(draft, b)
    a = a if rows else reshape(draft, a, (1, *a.shape))
    b = b if columns else reshape(draft, b, (*b.shape, 1))
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = draft.add("MatMul", [a, b], (*stack, a.shape[-2], b.shape[-1]))
    return reshape(draft, y, (*stack, *rows, *columns))


@operator(
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceSum", "ReduceSumSquare"),
)
def reduction(draft: Draft, node: Node) -> Value:
    x, name = node.x, node.kind.removeprefix("Reduce")
    axes = [canonical(axis, x.ndim) for axis in node.integers(1, "axes", ())]
    if not node.attribute("noop_with_empty_axes", 0):
        axes = axes or list(range(x.ndim))

    def over(terms: Value, kind: Reduction = "sum") -> Value:
        return reduce(draft, terms, axes, kind)

    def log_sum_exp() -> Value:
        largest = over(x, "max")
        terms = draft.add("Exp", [subtract(draft, x, largest)])
        return add(draft, draft.add("Log", [over(terms)]), largest)

    rules: dict[str, Callable[[], Value]] = {
        "L1": lambda: over(draft.add("AbsVal", [x])),
        "L2": lambda: power(draft, over(power(draft, x, 2)), 0.5),
        "LogSum": lambda: draft.add("Log", [over(x)]),
        "LogSumExp": log_sum_exp,
        "Max": lambda: over(x, "max"),
        "Mean": lambda: over(x, "mean"),
        "Min": lambda: power(draft, over(power(draft, x, scale=-1), "max"), scale=-1),
        "Sum": lambda: over(x),
        "SumSquare": lambda: over(power(draft, x, 2)),
    }
    return _without_axes(draft, node, rules[name](), axes)


@operator("ArgMax", "ArgMin")
def arg_max(draft: Draft, node: Node) -> Value:
    axis = node.axis(0)
    x, last = power(draft, node.x, scale=1 if node.kind == "ArgMax" else -1), node.x.shape[axis] - 1
    # Caffe's gives a tie to the last, and so the first of them when it reads backward.
    is_backward = not node.attribute("select_last_index", 0)
    if is_backward:
        x = take(draft, x, axis, range(last, -1, -1))
    y = draft.add("ArgMax", [x], replaced(x.shape, axis, 1), axis=axis)
    return _without_axes(draft, node, power(draft, y, 1, -1, last) if is_backward else y, [axis])


def _without_axes(draft: Draft, node: Node, y: Value, axes: list[int]) -> Value:
    if node.attribute("keepdims", 1):
        return y
    return reshape(draft, y, [size for axis, size in enumerate(y.shape) if axis not in axes])
