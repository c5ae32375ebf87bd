"""Equal forms of a graph that suit the CPU's kernels better."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from recaffe.backends.convolution.phases import phases_as_channels
from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.cpu import ops as cpu
from recaffe.backends.cpu.kernels import depthwise
from recaffe.backends.cpu.kernels.interleave import MOST_PARTS
from recaffe.backends.cpu.kernels.launch import Machine
from recaffe.graph import ops
from recaffe.graph.ops import Shape, Window
from recaffe.graph.passes.fold import stable_values
from recaffe.graph.passes.prune import rewrite
from recaffe.graph.scalar import COPY, Expression, Instruction
from recaffe.graph.tensor import Function, Node, Tensor

_LOADS = Instruction("load", (), 0), Instruction("load", (), 1)
_ADD = ops.Map(Expression((*_LOADS, Instruction("add", (0, 1))), (2,)))


def is_narrow(problem: ConvolutionProblem) -> bool:
    """Whether its groups are wider than one channel, but still for the depthwise kernel."""
    channels, columns, shape = problem.sides
    is_square = problem.direction == "forward" and problem.groups > 1 and channels == columns > 1
    return is_square and depthwise.fits(problem.window, channels, shape)


def fill_vectors(function: Function, machine: Machine, dtype: str) -> Function:
    """Give more columns to convolutions that have too few for a product in `dtype`."""
    stable = stable_values(function)
    has_stable_weights = {n.outputs[0] for n in function.nodes if stable.issuperset(n.inputs[1:2])}
    width = machine.multiplier(dtype).widths[0] * machine.lanes

    def rule(node: Node) -> Tensor | None:
        op = node.op
        if not isinstance(op, ops.Convolution | ops.ConvolutionDataGradient):
            return None
        problem = ConvolutionProblem.of(node)
        if problem.is_depthwise or not problem.flops:
            return None
        if isinstance(op, ops.ConvolutionDataGradient):
            has_phases = max(op.window.dilation) == 1 < math.prod(op.window.stride)
            is_thin = problem.sides[1] <= machine.lanes // 2
            return phases_as_channels(node, op) if has_phases and is_thin else None
        if node.outputs[0] not in has_stable_weights or is_narrow(problem):
            return None
        joins = [n for n in range(2, width // problem.sides[1] + 1) if op.groups % n == 0]
        return _with_groups_joined(node, op, max(joins)) if joins else None

    return rewrite(function, rule)


def _with_groups_joined(node: Node, op: ops.Convolution, count: int) -> Tensor:
    """Each `count` groups as one, whose weights are zero off their diagonal blocks."""
    (x, weights), (y,) = node.inputs, node.outputs
    outputs, channels, *kernel = weights.shape
    blocks = weights.reshape((op.groups // count, count, outputs // op.groups, 1, -1))
    diagonal = x.graph.constant(np.eye(count).reshape(count, 1, count, 1))
    joined = (blocks * diagonal).reshape((outputs, count * channels, *kernel))
    return x.graph.apply(ops.Convolution(op.window, op.groups // count), [x, joined], y.shape)


def sum_inputs_first(function: Function, machine: Machine) -> Function:
    """Add up the pixels of a 1x1 convolution's input instead of its output, for the same sums.

    What follows from them is then known in time for that convolution's epilogue: the gate of
    squeeze-and-excite, or the origin from which BatchNorm's sums are measured.
    """
    stable, producers = stable_values(function), dict[Tensor, Node]()

    def rule(node: Node) -> Tensor | None:
        op, y = node.op, node.outputs[0]
        producers[y] = node
        if isinstance(op, ops.SumPool) and function.stable:
            return pooled(node.inputs[0], y) if covers_all(op.window, node.inputs[0], y) else None
        if isinstance(op, ops.Reduce) and not function.stable and op.kind == "sum":
            part = producers.get(node.inputs[0])
            if op.expression == COPY and part and isinstance(part.op, ops.Slice):
                return sampled(part.inputs[0], part.op.start, op.shape, y)
        return None

    def pooled(value: Tensor, y: Tensor) -> Tensor | None:
        found = _pointwise(producers, value)
        # The weights are read once more, and that must cost less than the passes that are saved.
        pays = found and found.weights in stable and value.size >= 2 * found.weights.size
        return found.sums(found.x, y.shape) if found and pays else None

    def sampled(value: Tensor, start: Shape, shape: Shape, y: Tensor) -> Tensor | None:
        found = _pointwise(producers, value)
        if not found or shape[1:] != value.shape[1:] or not y.size == y.shape[1] == shape[1]:
            return None
        pays = value.size >= max(8 * found.weights.size, machine.cache_bytes // 4 * machine.threads)
        return (
            found.sums(found.x.slice(0, start[0], start[0] + shape[0]), y.shape) if pays else None
        )

    return rewrite(function, rule)


class _Pointwise(NamedTuple):
    """A 1x1 convolution, and the bias that is added to it."""

    op: ops.Convolution
    x: Tensor
    weights: Tensor
    bias: Tensor | None

    def sums(self, x: Tensor, shape: Shape) -> Tensor:
        """Its results on `x`, added up to `shape`."""
        totals = x.sum([axis for axis, size in enumerate(shape) if axis != 1 and size == 1])
        sums = x.graph.apply(self.op, [totals, self.weights], shape)
        return sums if self.bias is None else sums + self.bias * (x.size // totals.size)


def _pointwise(producers: dict[Tensor, Node], value: Tensor) -> _Pointwise | None:
    node, bias = producers.get(value), None
    if node and node.op == _ADD:
        bias, node = node.inputs[1], producers.get(node.inputs[0])
    if not node or not isinstance(node.op, ops.Convolution) or not node.inputs[0].size:
        return None
    by_channel = (value.shape[1],) + (1,) * (value.ndim - 2)
    is_by_channel = bias is None or bias.shape in (by_channel, (1, *by_channel))
    is_same_shape = node.outputs[0].shape == value.shape
    if not (is_by_channel and is_same_shape and ConvolutionProblem.of(node).is_pointwise):
        return None
    return _Pointwise(node.op, node.inputs[0], node.inputs[1], bias)


def covers_all(window: Window, x: Tensor, y: Tensor) -> bool:
    return {*y.shape[2:]} == {1} and window.kernel == x.shape[2:] and not any(window.pad)


def find_shuffles(function: Function, machine: Machine) -> Function:
    """Replace each shuffle of channels, and the concatenation before it, by one `Interleave`."""
    producers: dict[Tensor, Node] = {}

    def source(value: Tensor, kind: type[ops.Op]) -> Node | None:
        node = producers.get(value)
        return node if node and isinstance(node.op, kind) else None

    def rule(node: Node) -> Tensor | None:
        y = node.outputs[0]
        producers[y] = node
        swap = source(node.inputs[0], ops.Permute) if isinstance(node.op, ops.Reshape) else None
        split = source(swap.inputs[0], ops.Reshape) if swap else None
        if not swap or not split or swap.op != ops.Permute((0, 2, 1, *range(3, y.ndim + 1))):
            return None
        x, (_, groups, length, *size) = split.inputs[0], split.outputs[0].shape
        if x.shape != y.shape or y.shape[1:] != (groups * length, *size):
            return None
        if not 1 < groups <= MOST_PARTS or length < machine.lanes:
            return None
        parts = [x.slice(1, n * length, (n + 1) * length) for n in range(groups)]
        joining, kinds = source(x, ops.Concat), [(part.shape, part.dtype) for part in parts]
        if joining and [(part.shape, part.dtype) for part in joining.inputs] == kinds:
            parts = list(joining.inputs)
        return y.graph.apply(cpu.Interleave(), parts, y.shape, y.dtype)

    return rewrite(function, rule)
