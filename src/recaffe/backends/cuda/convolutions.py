"""The methods by which a convolution or a gradient of one is computed, each as a small graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from recaffe.backends.cuda import own_ops, winograd
from recaffe.backends.gpu.kernel import Target, ceil_div
from recaffe.graph import ops
from recaffe.graph.ops import Shape, Window
from recaffe.graph.tensor import ITEM_SIZES, Tensor
from recaffe.graph.views import channels_last

# Tensor cores want rows of a multiple of 16 bytes.
_ROW_MULTIPLE = 8
_FEW_CHANNELS = 4
_MOST_CUDNN_AXES = 5
_MOST_UNFOLDED_BYTES = 1 << 30
_LEAST_WINOGRAD_CHANNELS = 16
_LEAST_WINOGRAD_TILES = 32
_LEAST_TERMS_OF_A_PART = 256


class Method(NamedTuple):
    name: Literal["cudnn", "product", "winograd", "blocks", "depthwise"]
    tile: Shape = ()
    # Whether the long sum of a weight gradient is cut into parts that run side by side.
    split: bool = False


class Convolution(NamedTuple):
    """One of the three ops, with the shapes of the forward pass's input, weights and output."""

    op: own_ops.AnyConvolution
    x: Shape
    w: Shape
    y: Shape

    @classmethod
    def of(cls, op: own_ops.AnyConvolution, first: Shape, second: Shape, out: Shape) -> Convolution:
        if isinstance(op, ops.ConvolutionDataGradient):
            return cls(op, out, second, first)
        return cls(
            op, first, *((second, out) if isinstance(op, ops.Convolution) else (out, second))
        )

    @property
    def is_forward(self) -> bool:
        return isinstance(self.op, ops.Convolution)

    @property
    def is_for_weights(self) -> bool:
        return isinstance(self.op, ops.ConvolutionWeightGradient)

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """Those of the op's two inputs and its output."""
        _, x, w, y = self
        return (x, w, y) if self.is_forward else (x, y, w) if self.is_for_weights else (y, w, x)

    @property
    def is_pointwise(self) -> bool:
        window = self.op.window
        return {*window.kernel, *window.stride} == {1} and self.x[2:] == self.y[2:]


def methods(problem: Convolution, dtype: str, tensor_cores: bool) -> list[Method]:
    """All that apply, the likeliest to be fastest first. "product" can compute anything."""
    op, _, w, y = problem
    window = op.window
    # For these cuDNN 9.19 has a float32 engine that is off by 0.5%, with no note to say so.
    is_risky = window[:2] == ((5, 5), (1, 1)) and not tensor_cores
    library = [Method("cudnn")] * (len(w) <= _MOST_CUDNN_AXES and not is_risky)
    if op.groups > 1 and w[:2] == (op.groups, 1):
        return [Method("depthwise"), *library]
    outputs, terms = w[0] // op.groups, math.prod(w[1:])
    products = _with_splits(problem, Method("product"), not tensor_cores and outputs <= 64)
    unfolded = y[0] * math.prod(y[2:]) * op.groups * terms * ITEM_SIZES[dtype]
    is_huge = unfolded > _MOST_UNFOLDED_BYTES
    if problem.is_pointwise:
        return products + library
    if w[1] <= _FEW_CHANNELS and op.groups == 1 and (problem.is_forward or problem.is_for_weights):
        blocks = [Method("blocks")] * ({*window.dilation} == {1})
        is_wide = terms > 100 and w[1] * math.prod(window.stride) >= (12 if tensor_cores else 32)
        return blocks + products + library if is_wide or is_huge else products + blocks + library
    if tensor_cores:
        is_odd = w[1] % _ROW_MULTIPLE or outputs % _ROW_MULTIPLE
        return products + library if is_odd and not is_huge else library + products
    others = library + products if is_huge else products + library
    if min(w[1], outputs) < _LEAST_WINOGRAD_CHANNELS:
        return others
    size = (y if problem.is_forward or problem.is_for_weights else problem.x)[2:]
    # With few tiles, the filters' points are most of what has to be read.
    tiles = [
        tile
        for tile in winograd.tile_sizes(window, size)
        if y[0] * math.prod(map(ceil_div, size, tile)) >= _LEAST_WINOGRAD_TILES
    ]
    ways = [_with_splits(problem, Method("winograd", tile), outputs <= 128) for tile in tiles[:3]]
    return [*itertools.chain(*ways), *others]


def _with_splits(problem: Convolution, method: Method, split_first: bool) -> list[Method]:
    splits = (split_first, not split_first) if problem.is_for_weights else (False,)
    return [method._replace(split=split) for split in splits]


class Writer:
    """Writes methods out. Operands are cast to `dtype`, and `choose` picks for inner problems."""

    def __init__(self, target: Target, dtype: str, choose: Callable[[Convolution], Method]) -> None:
        self._target, self._dtype, self._choose = target, dtype, choose

    def write(self, problem: Convolution, method: Method, a: Tensor, b: Tensor) -> Tensor:
        """A weight gradient is float32, and the others are of the operands' type."""
        match method.name:
            case "product":
                return self._product(problem, method.split, a, b)
            case "winograd":
                return self._winograd(problem, method, a, b)
            case "blocks":
                return self._blocks(problem, a, b)
            case "depthwise":
                return self._depthwise(problem, a, b)
        dtype = self._dtype
        inputs = a.astype(dtype), b.astype(dtype) if problem.is_for_weights else _arranged(b, dtype)
        op = own_ops.LibraryConvolution(problem.op)
        return a.graph.apply(
            op, inputs, problem.shapes[2], "float32" if problem.is_for_weights else dtype
        )

    def _depthwise(self, problem: Convolution, a: Tensor, b: Tensor) -> Tensor:
        op, shape = own_ops.Depthwise(problem.op), problem.shapes[2]
        if problem.is_for_weights:
            return a.graph.apply(op, (a, b), shape)
        arranged = a.graph.apply(own_ops.Arrange((*range(1, b.ndim), 0)), [b], b.shape)
        return a.graph.apply(op, (a, arranged), shape, self._dtype)

    def _product(self, problem: Convolution, split: bool, a: Tensor, b: Tensor) -> Tensor:
        (op, x, w, y), dtype, graph = problem, self._dtype, a.graph
        groups, window, terms = op.groups, op.window, math.prod(w[1:])
        width = terms if problem.is_pointwise else _padded(terms)
        if not problem.is_for_weights:
            if problem.is_pointwise:
                matrix = b.astype(dtype)
            else:
                whole = _dense_window(window.kernel, window.kernel)
                matrix = self._unfold(b, whole, 1, (1,) * len(window.kernel))
            matrix = matrix.reshape((groups, w[0] // groups, width))
            if not problem.is_forward:
                shape = (x[0], groups * width, *y[2:])
                seen = graph.apply(own_ops.Pointwise(), (a.astype(dtype), matrix), shape, dtype)
                if problem.is_pointwise:
                    return seen
                return graph.apply(own_ops.Fold(window, groups), [seen], x, dtype)

        seen = a.astype(dtype) if problem.is_pointwise else self._unfold(a, window, groups, y[2:])
        if problem.is_forward:
            return graph.apply(own_ops.Pointwise(), (seen, matrix.permute((0, 2, 1))), y, dtype)
        sums = self._sum_of_outer(_rows(b.astype(dtype), groups), _rows(seen, groups), split)
        by_tap = sums.slice(2, 0, terms).reshape((w[0], *w[2:], w[1]))
        return by_tap.permute((0, len(w) - 1, *range(1, len(w) - 1)))

    def _winograd(self, problem: Convolution, method: Method, a: Tensor, b: Tensor) -> Tensor:
        tile, groups, shape = method.tile, problem.op.groups, problem.shapes[2]
        kernel, _, pad, _ = problem.op.window
        if problem.is_for_weights:
            x = winograd.image_tiles(a, kernel, pad, b.shape[2:], tile, groups)
            g = winograd.gradient_tiles(b, kernel, tile, groups)
            return winograd.filter_from(self._sum_of_outer(g, x, method.split), tile, shape)
        if not problem.is_forward:
            pad = tuple([k - 1 - p for k, p in zip(kernel, pad, strict=True)])
        x = winograd.image_tiles(a, kernel, pad, shape[2:], tile, groups)
        filters = winograd.filter_tiles(b, tile, groups, not problem.is_forward)
        return winograd.image_from(_products(x, filters), kernel, tile, shape)

    def _blocks(self, problem: Convolution, a: Tensor, b: Tensor) -> Tensor:
        """Each stride-sized block of the input becomes one position, with that many more channels.

        What is left is a convolution of stride 1, with enough channels for the fast kernels.
        """
        op, _, w, y = problem
        stride, rank = op.window.stride, len(w) - 2
        kernel, blocks = tuple(map(ceil_div, w[2:], stride)), _dense_window(stride, stride)
        size = tuple([n + k - 1 for n, k in zip(y[2:], kernel, strict=True)])
        x = self._unfold(a, blocks._replace(pad=op.window.pad), 1, size)
        inner_op = type(op)(_dense_window(kernel, (1,) * rank), 1)
        inner = Convolution(inner_op, x.shape, (w[0], x.shape[1], *kernel), y)
        if problem.is_forward:
            return self.write(inner, self._choose(inner), x, self._unfold(b, blocks, 1, kernel))
        gradient = self.write(inner, self._choose(inner), x, b)
        return a.graph.apply(own_ops.Fold(blocks, 1), [gradient], w)

    def _unfold(self, x: Tensor, window: Window, groups: int, size: Shape) -> Tensor:
        width = _padded(x.shape[1] // groups * math.prod(window.kernel))
        shape = (x.shape[0], groups * width, *size)
        return x.graph.apply(own_ops.Unfold(window, groups), [x], shape, self._dtype)

    def _sum_of_outer(self, a: Tensor, b: Tensor, split: bool) -> Tensor:
        """(B, K, M) and (B, K, N) give (B, M, N)."""
        (batch, terms, rows), columns = a.shape, b.shape[2]
        blocks = batch * ceil_div(rows, 128) * ceil_div(columns, 128)
        most = min(4 * self._target.units // blocks, terms // _LEAST_TERMS_OF_A_PART) * split
        parts = max([n for n in range(1, most + 1) if terms % n == 0], default=1)
        a, b = (x.reshape((batch * parts, terms // parts, x.shape[2])) for x in (a, b))
        sums = _products(a.permute((0, 2, 1)), b).reshape((batch, parts, rows * columns))
        return sums.sum([1]).reshape((batch, rows, columns))


def _products(a: Tensor, b: Tensor) -> Tensor:
    return a.graph.apply(own_ops.Products(), (a, b), (*a.shape[:2], b.shape[2]))


def _rows(x: Tensor, groups: int) -> Tensor:
    """(N, C, *size) as (groups, positions, C / groups)."""
    shape = (x.size // x.shape[1], groups, x.shape[1] // groups)
    return x.permute(channels_last(x.ndim)).reshape(shape).permute((1, 0, 2))


def _arranged(weights: Tensor, dtype: str) -> Tensor:
    order = channels_last(weights.ndim)
    return weights.graph.apply(own_ops.Arrange(order), [weights], weights.shape, dtype)


def _dense_window(kernel: Shape, stride: Shape) -> Window:
    return Window(kernel, stride, (0,) * len(kernel), (1,) * len(kernel))


def _padded(width: int) -> int:
    return width + -width % _ROW_MULTIPLE
