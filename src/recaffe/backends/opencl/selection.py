"""Rewriting convolutions and products into the ops that our kernels compute."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from recaffe.backends.convolution.ops import arranged
from recaffe.backends.convolution.phases import phases_as_channels
from recaffe.backends.convolution.problem import AnyConvolution, ConvolutionProblem
from recaffe.backends.gpu.kernel import ceil_div
from recaffe.backends.opencl.hardware import Engine, Hardware
from recaffe.backends.opencl.kernels import winograd
from recaffe.backends.opencl.plans import Plan
from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.ops import Window
from recaffe.graph.passes.fold import stable_values
from recaffe.graph.passes.prune import rewrite
from recaffe.graph.tensor import Function, Node, Tensor, replaced
from recaffe.graph.views import Order, channels_last

_VECTOR = 4
# Beyond these, a launch for each phase of a strided deconvolution is wasteful.
_MOST_PHASES, _LEAST_PHASE_CHANNELS = 8, 16
_LEAST_INT8_CHANNELS = 8
# More products of bytes could overflow an int32.
_MOST_INT8_TERMS = 2**31 // (255 * 127)
_NO_WINDOW = Window((), (), (), ())


@dataclass(frozen=True)
class Planned(ops.Op):
    """A convolution or product with its chosen plan.

    With no plan it uses the depthwise kernels. Winograd takes transformed weights.
    """

    core: AnyConvolution | ops.MatrixProduct
    plan: Plan | None
    flops: int
    engine: Engine = "float"


@dataclass(frozen=True)
class WinogradWeights(ops.Op):
    """Winograd's transform of filters.

    (O, C, *kernel), perhaps flipped, gives (O, C, patch, patch), lying in `order`.
    """

    patch: int
    flipped: bool
    order: Order


def suits_int8(node: Node) -> bool:
    """Whether a convolution or product should multiply bytes.

    Few channels, as in a first or a depthwise layer, cannot fill a word.
    """
    x, weights = node.inputs
    if isinstance(node.op, AnyConvolution):
        channels, taps = x.shape[1] // node.op.groups, math.prod(weights.shape[2:])
        return channels >= _LEAST_INT8_CHANNELS and channels * taps <= _MOST_INT8_TERMS
    return x.shape[1] <= _MOST_INT8_TERMS


def planned(
    hardware: Hardware,
    problem: ConvolutionProblem,
    plan: Plan,
    inputs: Sequence[Tensor],
    dtype: str,
) -> Tensor:
    """The convolution's result by this plan, of type `dtype`, with its weights prepared for it."""
    x, other = inputs
    other = other if problem.direction == "weights" else _prepared(other, problem, plan)
    op = Planned(problem.op, plan, problem.flops, hardware.engine(problem.dtype))
    return x.graph.apply(op, [x, other], problem.shapes[2], dtype)


def _prepared(weights: Tensor, problem: ConvolutionProblem, plan: Plan) -> Tensor:
    (_, channels, *kernel), rank, stored = weights.shape, weights.ndim, _weight_type(problem)
    # The lanes of a sub-group read the weights of neighbouring outputs. Bytes make words along k.
    is_forward = problem.direction == "forward" and rank > 2
    by_output = plan.tile.is_sub_group and is_forward and stored != "int8"
    if plan.patch:
        order = (2, 3, 1, 0) if by_output else winograd.PLANES
        transform = WinogradWeights(plan.patch, problem.direction == "data", order)
        return weights.graph.apply(transform, [weights], (*weights.shape[:2], *[plan.patch] * 2))
    if by_output:
        return arranged(weights, (*range(2, rank), 1, 0), stored)
    is_ready = stored == weights.dtype and min(channels, math.prod(kernel)) <= 1
    return weights if is_ready else arranged(weights, channels_last(rank), stored)


def select(
    function: Function,
    hardware: Hardware,
    is_fp16: bool,
    choose: Callable[[ConvolutionProblem], Plan],
) -> Function:
    function = rewrite(function, _reshaped)
    stable = stable_values(function)
    transposed = {node.outputs[0] for node in function.nodes if isinstance(node.op, ops.Permute)}
    has_half_arithmetic = is_fp16 and hardware.fp16_engine != "float"

    def rule(node: Node) -> Tensor | None:
        op, output = node.op, node.outputs[0]
        if not isinstance(op, AnyConvolution | ops.MatrixProduct):
            return None
        a, b = node.inputs
        dtype = a.dtype
        if b.dtype != "int8":
            a, b = (x if x.dtype == "float16" else x.astype("float32") for x in node.inputs)
            is_narrow = has_half_arithmetic or "float16" in (a.dtype, b.dtype, output.dtype)
            dtype = "float16" if is_narrow else "float32"
        if isinstance(op, ops.MatrixProduct):
            problem = _as_convolution(a, b, transposed)._replace(dtype=dtype, stable=b in stable)
            if problem.stable and dtype != "float32":
                b = arranged(b, (1, 0), _weight_type(problem))
            core = Planned(op, choose(problem), problem.flops, hardware.engine(dtype))
            return a.graph.apply(core, [a, b], output.shape, output.dtype)
        problem = ConvolutionProblem.of(node, dtype, b in stable)
        if problem.is_depthwise:
            b = (
                b
                if problem.direction == "weights"
                else arranged(b, (*range(1, b.ndim), 0), "float32")
            )
            return a.graph.apply(
                Planned(op, None, problem.flops), [a, b], output.shape, output.dtype
            )
        return planned(hardware, problem, choose(problem), [a, b], output.dtype)

    return rewrite(function, rule)


def _weight_type(problem: ConvolutionProblem) -> str:
    return "int8" if "int8" in problem.dtype else problem.dtype


def _as_convolution(a: Tensor, b: Tensor, transposed: set[Tensor]) -> ConvolutionProblem:
    """The convolution without a window that reads its operands as this product does."""
    (rows, terms), columns = a.shape, b.shape[1]
    if a in transposed:
        return ConvolutionProblem("weights", (terms, columns), (terms, rows), _NO_WINDOW, 1)
    if b in transposed:
        return ConvolutionProblem("forward", (rows, terms), (rows, columns), _NO_WINDOW, 1)
    return ConvolutionProblem("data", (rows, columns), (rows, terms), _NO_WINDOW, 1)


def _reshaped(node: Node) -> Tensor | None:
    """The same result from a convolution whose shape suits the kernels better, if there is one."""
    op, output = node.op, node.outputs[0]
    if not isinstance(op, AnyConvolution) or not node.inputs[0].size:
        return None
    if ConvolutionProblem.of(node).is_depthwise:
        return None
    if isinstance(op, ops.ConvolutionDataGradient):
        phases = math.prod(op.window.stride)
        is_thin = output.shape[1] < _LEAST_PHASE_CHANNELS * op.groups
        if max(op.window.dilation) == 1 < phases and (phases > _MOST_PHASES or is_thin):
            return phases_as_channels(node, op)
        return None
    x, other = node.inputs
    channels = ceil_div(x.shape[1], _VECTOR) * _VECTOR
    if op.groups > 1 or x.shape[1] != _VECTOR - 1:
        return None
    # Colour images get a fourth channel, which repeats the third and has no weight.
    index = np.arange(channels).reshape(replaced((1,) * x.ndim, 1, channels))
    x = fn.gather(x, {1: x.graph.constant(index)})
    x = x.astype("float16") if "float16" in (output.dtype, other.dtype) else x
    zeros = (0,) * x.ndim
    if isinstance(op, ops.ConvolutionWeightGradient):
        wide = x.graph.apply(op, [x, other], replaced(output.shape, 1, channels))
        return wide.box(zeros, output.shape)
    weights = fn.pad(other, zeros, replaced(other.shape, 1, channels))
    return x.graph.apply(op, [x, weights], output.shape, output.dtype)
