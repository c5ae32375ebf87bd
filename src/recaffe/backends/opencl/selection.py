"""Rewriting convolutions and products into the ops that our kernels compute."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recaffe.backends.gpu.kernel import ceil_div
from recaffe.backends.opencl.hardware import Engine
from recaffe.backends.opencl.kernels import winograd
from recaffe.backends.opencl.plans import Plan, Product
from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.cost import flops
from recaffe.graph.ops import Shape, Window
from recaffe.graph.passes.fold import stable_values
from recaffe.graph.passes.prune import rewrite
from recaffe.graph.tensor import Function, Node, Tensor, replaced
from recaffe.graph.views import Order, channels_last

Convolving = ops.Convolution | ops.ConvolutionDataGradient | ops.ConvolutionWeightGradient
Heavy = Convolving | ops.MatrixProduct

_VECTOR = 4
# Beyond these, a launch for each phase of a strided deconvolution is wasteful.
_MOST_PHASES, _LEAST_PHASE_CHANNELS = 8, 16
_LEAST_WINOGRAD_CHANNELS = 16


@dataclass(frozen=True)
class Planned(ops.Op):
    """`core`, by the depthwise kernels if there is no plan. Winograd takes transformed weights."""

    core: Heavy
    plan: Plan | None
    flops: int


@dataclass(frozen=True)
class Pack(ops.Op):
    """A copy that lies in this order."""

    order: Order


@dataclass(frozen=True)
class WinogradWeights(ops.Op):
    """(O, C, *kernel), perhaps turned round, gives (O, C, patch, patch)."""

    patch: int
    flipped: bool


class HeavyOp(NamedTuple):
    """All that a heavy op's speed depends on."""

    op: Heavy
    shapes: tuple[Shape, Shape]
    dtypes: tuple[str, str]
    transposed: tuple[bool, bool]
    output: Shape
    output_dtype: str
    has_stable_weights: bool

    def products(self, engine: Engine) -> tuple[Product, ...]:
        op, (first, second) = self.op, self.shapes
        if isinstance(op, ops.MatrixProduct):
            return (Product(1, self.output[0], self.output[1], first[1]),)
        for_weights = isinstance(op, ops.ConvolutionWeightGradient)
        image = second if for_weights else self.output
        groups, taps = op.groups, math.prod(op.window.kernel)
        inputs, outputs = first[1] // groups, image[1] // groups

        def product(planes: int, places: int, taps: int, *rest: int) -> Product:
            if for_weights:
                return Product(planes * groups, outputs, taps * inputs, places, *rest)
            return Product(planes * groups, places, outputs, taps * inputs, *rest)

        phases = math.prod(op.window.stride) if isinstance(op, ops.ConvolutionDataGradient) else 1
        places = image[0] * math.prod(image[2:])
        found = [product(1, ceil_div(places, phases), ceil_div(taps, phases))]
        # In FP16 the planes would be too coarse, or else take the memory that it is to save.
        is_exact = engine == "float" and "float16" not in (*self.dtypes, self.output_dtype)
        if is_exact and places and min(inputs, outputs) >= _LEAST_WINOGRAD_CHANNELS:
            for patch in winograd.patches(op.window):
                count = image[0] * math.prod(winograd.tile_counts(image, patch, op.window))
                moved = (2 * patch**2 * count + places) * (first[1] + image[1])
                moved += patch**2 * image[1] * inputs * (1 if self.has_stable_weights else 2)
                found.append(product(patch**2, count, 1, patch, 4 * moved))
        return tuple(found)


def planned(problem: HeavyOp, plan: Plan, inputs: Sequence[Tensor], engine: Engine) -> Tensor:
    """The op's result by this plan, with its weights prepared for it."""
    op, (x, weights) = problem.op, inputs
    graph, is_narrow = x.graph, engine != "float" or problem.output_dtype == "float16"
    dtype = "float16" if is_narrow else weights.dtype
    if isinstance(op, ops.MatrixProduct):
        if problem.has_stable_weights and dtype != weights.dtype:
            weights = graph.apply(Pack((1, 0)), [weights], weights.shape, dtype)
    elif not isinstance(op, ops.ConvolutionWeightGradient):
        if plan.patch:
            transform = WinogradWeights(plan.patch, isinstance(op, ops.ConvolutionDataGradient))
            weights = graph.apply(transform, [weights], (*weights.shape[:2], *[plan.patch] * 2))
        elif dtype != weights.dtype or min(weights.shape[1], math.prod(op.window.kernel)) > 1:
            weights = graph.apply(Pack(channels_last(x.ndim)), [weights], weights.shape, dtype)
    work = flops(op, problem.shapes, problem.output)
    return graph.apply(Planned(op, plan, work), [x, weights], problem.output, problem.output_dtype)


def select(function: Function, engine: Engine, choose: Callable[[HeavyOp], Plan]) -> Function:
    function = rewrite(function, _reshaped)
    stable = stable_values(function)
    transposed = {node.outputs[0] for node in function.nodes if isinstance(node.op, ops.Permute)}

    def rule(node: Node) -> Tensor | None:
        op, output = node.op, node.outputs[0]
        if not isinstance(op, Heavy):
            return None
        a, b = (x if x.dtype == "float16" else x.astype("float32") for x in node.inputs)
        if _is_depthwise(node):
            if not isinstance(op, ops.ConvolutionWeightGradient):
                b = a.graph.apply(Pack((*range(1, b.ndim), 0)), [b], b.shape)
            work = flops(op, [a.shape, b.shape], output.shape)
            return a.graph.apply(Planned(op, None, work), [a, b], output.shape, output.dtype)
        problem = HeavyOp(
            op,
            (a.shape, b.shape),
            (a.dtype, b.dtype),
            (a in transposed, b in transposed) if a.ndim == 2 else (False, False),
            output.shape,
            output.dtype,
            b in stable,
        )
        return planned(problem, choose(problem), [a, b], engine)

    return rewrite(function, rule)


def _is_depthwise(node: Node) -> bool:
    op, first = node.op, node.inputs[0]
    other = node.inputs[1] if isinstance(op, ops.ConvolutionWeightGradient) else node.outputs[0]
    return isinstance(op, Convolving) and 1 < op.groups == first.shape[1] == other.shape[1]


def _reshaped(node: Node) -> Tensor | None:
    """The same result from a convolution whose shape suits the kernels better, if there is one."""
    op, output = node.op, node.outputs[0]
    if not isinstance(op, Convolving) or _is_depthwise(node) or not node.inputs[0].size:
        return None
    if isinstance(op, ops.ConvolutionDataGradient):
        phases = math.prod(op.window.stride)
        is_thin = output.shape[1] < _LEAST_PHASE_CHANNELS * op.groups
        if max(op.window.dilation) == 1 < phases and (phases > _MOST_PHASES or is_thin):
            return _phases_as_channels(node, op)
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


def _phases_as_channels(node: Node, op: ops.ConvolutionDataGradient) -> Tensor:
    """Compute each place within a stride as a channel of its own, and then interleave them."""
    (y, weights), output, (kernel, stride, pad, ones) = node.inputs, node.outputs[0], op.window
    rank, phases, (batch, channels, *size) = len(kernel), math.prod(stride), output.shape
    taps = tuple(map(ceil_div, kernel, stride))
    cells = tuple([ceil_div(n + p, s) for n, p, s in zip(size, pad, stride, strict=True)])
    rows, columns = weights.shape[:2]

    whole = [t * s for t, s in zip(taps, stride, strict=True)]
    weights = fn.pad(weights, (0,) * y.ndim, (rows, columns, *whole))
    weights = weights.reshape((rows, columns, *_interleaved(taps, stride)))
    weights = weights.permute((0, 1, *range(3, 2 + 2 * rank, 2), *range(2, 2 + 2 * rank, 2)))
    weights = weights.reshape((rows, columns * phases, *taps))
    unstrided = ops.ConvolutionDataGradient(Window(taps, ones, (0,) * rank, ones), op.groups)
    x = y.graph.apply(unstrided, [y, weights], (batch, channels * phases, *cells), output.dtype)
    x = x.reshape((batch, channels, *stride, *cells))
    x = x.permute((0, 1, *_interleaved(range(2 + rank, 2 + 2 * rank), range(2, 2 + rank))))
    x = x.reshape((batch, channels, *[n * s for n, s in zip(cells, stride, strict=True)]))
    return x.box((0, 0, *pad), output.shape)


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [number for pair in zip(first, second, strict=True) for number in pair]
