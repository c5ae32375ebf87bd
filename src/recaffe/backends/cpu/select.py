"""Rewrite convolutions into this back end's ops, with the padding and packing that each needs."""

from __future__ import annotations

import math
from collections.abc import Callable

from recaffe.backends.convolution.ops import arranged
from recaffe.backends.convolution.problem import AnyConvolution, ConvolutionProblem
from recaffe.backends.cpu import ops as cpu
from recaffe.backends.cpu.algorithms import FEW_CHANNELS, Algorithm, least_cost
from recaffe.backends.cpu.instruction_sets.base import Tile
from recaffe.backends.cpu.kernels import gemv, winograd
from recaffe.backends.cpu.kernels.launch import Machine, round_up
from recaffe.backends.cpu.kernels.packing import panels_shape, per_word, with_spare_lines
from recaffe.backends.cpu.rewrites import covers_all, find_shuffles, is_narrow
from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.ops import Shape, Window
from recaffe.graph.passes.fold import stable_values
from recaffe.graph.passes.prune import rewrite
from recaffe.graph.tensor import Function, Node, Tensor

# So many products of bytes cannot overflow an int32.
_MOST_BYTES_SUMMED = 1 << 16
Chooser = Callable[[ConvolutionProblem], Algorithm]


def select_kernels(function: Function, machine: Machine, dtype: str, choose: Chooser) -> Function:
    """Replace each convolution and product by this back end's ops.

    `dtype` is what direct products multiply, unless their operands are integers already.
    """
    stable = stable_values(function)
    # By number, since rewriting renames a node's inputs.
    has_stable_weights = {n.outputs[0] for n in function.nodes if stable.issuperset(n.inputs[1:2])}

    def rule(node: Node) -> Tensor | None:
        op, output = node.op, node.outputs[0]
        if isinstance(op, AnyConvolution | ops.MatrixProduct):
            if any(value.size == 0 for value in (*node.inputs, output)):
                return output.graph.full(output.shape, 0)
            is_stable = output in has_stable_weights
            if isinstance(op, ops.MatrixProduct):
                return _product(node, machine, dtype, choose) if is_stable else None
            problem = _problem(machine, node, dtype, is_stable)
            if problem.is_depthwise or is_narrow(problem):
                return _depthwise(node, problem)
            first, second = node.inputs
            return convolve(machine, problem, choose(problem), first, second, output.dtype)
        if isinstance(op, ops.SumPool) and covers_all(op.window, node.inputs[0], output):
            return node.inputs[0].sum(range(2, output.ndim))
        if isinstance(op, ops.SumPoolGradient) and covers_all(op.window, output, node.inputs[0]):
            return node.inputs[0].broadcast_to(output.shape)
        return None

    return find_shuffles(rewrite(function, rule), machine)


def suits_int8(machine: Machine, otherwise: str, node: Node) -> bool:
    """Whether bytes are likely to be faster than products in the type `otherwise`."""
    if isinstance(node.op, ops.MatrixProduct):
        rows, depth = node.inputs[0].shape
        return rows <= gemv.MOST_ROWS or depth <= _MOST_BYTES_SUMMED
    problem = ConvolutionProblem.of(node, "uint8", stable=True)
    channels = problem.sides[0]
    # Few channels, as in a first or a depthwise layer, cannot fill a word.
    if channels < FEW_CHANNELS or (problem.groups > 1 and channels % 4):
        return False
    if channels * math.prod(problem.window.kernel) > _MOST_BYTES_SUMMED:
        return False
    return least_cost(machine, problem) < least_cost(machine, problem._replace(dtype=otherwise))


def _problem(machine: Machine, node: Node, dtype: str, stable: bool) -> ConvolutionProblem:
    (first, second), problem = node.inputs, ConvolutionProblem.of(node, dtype, stable)
    if second.dtype == "int8":
        # What an offset adds to a deconvolution differs from pixel to pixel.
        is_uneven = problem.direction == "data" and machine.multiplier(first.dtype).input_offset
        return problem._replace(dtype="float32" if is_uneven else first.dtype)
    channels = problem.sides[0]
    if channels < FEW_CHANNELS:
        fills_words = _is_planar(problem) and problem.window.kernel[-1] > 1
    else:
        fills_words = problem.groups == 1 or channels % per_word(dtype) == 0
    wide = problem._replace(dtype="float32")
    if not fills_words:
        return wide
    # Where runs are short, a matrix multiplier spends longer gathering than vectors would summing.
    is_slower = _is_planar(problem) and least_cost(machine, wide) < least_cost(machine, problem)
    return wide if is_slower else problem


def _is_planar(problem: ConvolutionProblem) -> bool:
    is_few = problem.sides[0] < FEW_CHANNELS and problem.window.dilation[-1] == 1
    return is_few and problem.direction != "data" and "int8" not in problem.dtype


def _product(node: Node, machine: Machine, dtype: str, choose: Chooser) -> Tensor | None:
    """Rewrite a matrix product.

    With stable weights: a convolution of one tap, or for a few rows only narrower weights.
    """
    (a, b), (output,) = node.inputs, node.outputs
    (rows, depth), columns = a.shape, b.shape[1]
    if rows <= gemv.MOST_ROWS:
        if dtype == b.dtype == "float32":
            return None
        narrow = b.dtype if b.dtype == "int8" else dtype
        return a @ arranged(b, (1, 0), narrow)
    if dtype == b.dtype == "float32" and rows < min(columns, depth):
        return None
    dtype = a.dtype if b.dtype == "int8" else dtype
    window = Window((1,), (1,), (0,), (1,))
    problem = ConvolutionProblem(
        "forward", (rows, depth, 1), (rows, columns, 1), window, 1, dtype, True
    )
    x, weights = a.reshape(problem.x), b.transpose().reshape((columns, depth, 1))
    return convolve(machine, problem, choose(problem), x, weights, "float32").reshape(output.shape)


def _depthwise(node: Node, problem: ConvolutionProblem) -> Tensor:
    (first, second), (output,) = node.inputs, node.outputs
    (channels, group, *_), taps = problem.w, math.prod(problem.window.kernel)
    shape = taps * group, channels
    common = problem.window, problem.groups, problem.flops
    if problem.direction == "weights":
        result = output.graph.apply(cpu.DepthwiseWeightGradient(*common), node.inputs, shape)
        return result.transpose().reshape(output.shape)
    weights = arranged(second.reshape((channels, group, taps)).transpose(), dtype="float32")
    op = cpu.Depthwise(*common, transposed=problem.direction == "data")
    return output.graph.apply(op, [first, weights.reshape(shape)], output.shape, output.dtype)


def convolve(
    machine: Machine,
    problem: ConvolutionProblem,
    algorithm: Algorithm,
    first: Tensor,
    second: Tensor,
    stored: str,
) -> Tensor:
    """Write a convolution in this back end's ops.

    The operands are those of the graph's op, and `stored` is the type of its result.
    """
    if problem.direction == "weights":
        return _weight_gradient(machine, problem, algorithm, first, second)
    graph, window, groups = first.graph, problem.window, problem.groups
    (channels, _, shape), is_transposed = problem.sides, problem.direction == "data"
    dtype = "float32" if algorithm.outputs else problem.dtype
    planar, across = _is_planar(problem), window.kernel[-1]
    sizes = groups, problem.y[1] // groups, problem.x[1] // groups, math.prod(window.kernel)
    if planar:
        weights = second.reshape((*sizes[:2], channels * sizes[3] // across, across))
    else:
        weights = second.reshape(sizes).permute((0, 2, 3, 1) if is_transposed else (0, 1, 3, 2))
    multiplier = machine.multiplier(dtype)
    panels = _packed(weights, multiplier.tile(algorithm.vectors))

    op: ops.Op
    if algorithm.outputs:
        transform = cpu.WinogradWeights(algorithm.outputs, window.kernel, is_transposed)
        planes_shape = winograd.weights_shape(panels.shape, window.kernel, algorithm.outputs)
        if is_transposed:
            window = window._replace(
                pad=tuple(n - 1 - p for n, _, p, _ in zip(*window, strict=True))
            )
        op = cpu.Winograd(window, groups, problem.flops, *algorithm)
        return graph.apply(
            op, [first, graph.apply(transform, [panels], planes_shape)], shape, stored
        )

    # Bytes past the last channel meet weights of zero. A float there might be NaN.
    whole_words = round_up(first.shape[1], 1 if multiplier.is_integer else multiplier.per_word)
    if is_transposed:
        before = [max(((n - 1) * d - p) // s, 0) for n, s, p, d in zip(*window, strict=True)]
        pads = tuple(
            p + low * s for p, low, s in zip(window.pad, before, window.stride, strict=True)
        )
        reach = [
            (n - 1 + p) // s + 1 for n, p, s in zip(shape[2:], pads, window.stride, strict=True)
        ]
        x = _padded(first.astype(dtype), whole_words, tuple(before), tuple(reach))
        op = cpu.DirectDataGradient(window._replace(pad=pads), groups, problem.flops)
    else:
        *outer, last = _reach(problem)
        if planar:
            # A row of taps is read as whole words.
            whole_words, last = first.shape[1], last + -across % per_word(dtype)
        x = _padded(first.astype(dtype), whole_words, window.pad, (*outer, last))
        op = cpu.Direct(window, groups, problem.flops, planar)
    if multiplier.input_offset:
        excess = second.sum(range(1, second.ndim)).reshape((shape[1],) + (1,) * (len(shape) - 2))
        return graph.apply(op, [x, panels], shape, stored) - excess * multiplier.input_offset
    return graph.apply(op, [x, panels], shape, stored)


def _packed(weights: Tensor, tile: Tile) -> Tensor:
    """(groups, columns, outer, inner) as (groups, panels, outer, words, width)."""
    dtype = tile.multiplier.weights_dtype
    shape = panels_shape(weights.shape, tile.width, dtype)
    spaced = with_spare_lines(shape, tile.multiplier.spare_lines(shape[3]))
    lines = weights.graph.apply(cpu.Pack(dtype), [weights], spaced)
    return lines.slice(2, 0, shape[2] * shape[3]).reshape(shape)


def _weight_gradient(
    machine: Machine, problem: ConvolutionProblem, algorithm: Algorithm, x: Tensor, y: Tensor
) -> Tensor:
    window, groups, (channels, columns, _) = problem.window, problem.groups, problem.sides
    shape, taps = (y.shape[1], channels, *window.kernel), math.prod(window.kernel)
    if algorithm.outputs:
        winograd_op = cpu.WinogradWeightGradient(window, groups, problem.flops, algorithm.outputs)
        padded = (groups, channels, taps, round_up(columns, machine.lanes))
        result = x.graph.apply(winograd_op, [x, y], padded).slice(3, 0, columns)
        return result.permute((0, 3, 1, 2)).reshape(shape)
    planar = _is_planar(problem) and taps > 1
    if problem.dtype != "float32":
        x, y = x.astype(problem.dtype), y.astype(problem.dtype)
    x = _padded(x, x.shape[1], window.pad, _reach(problem))
    return x.graph.apply(
        cpu.DirectWeightGradient(window, groups, problem.flops, planar), [x, y], shape
    )


def _reach(problem: ConvolutionProblem) -> Shape:
    """The size of padded input that the windows cover."""
    axes = zip(problem.y[2:], *problem.window, strict=True)
    return tuple((size - 1) * s + (n - 1) * d + 1 for size, n, s, _, d in axes)


def _padded(x: Tensor, channels: int, before: Shape, reach: Shape) -> Tensor:
    size = [max(n + low, most) for n, low, most in zip(x.shape[2:], before, reach, strict=True)]
    return fn.pad(x, (0, 0, *before), (x.shape[0], channels, *size))
