"""Each method of computing a convolution or a gradient of one, as a small graph."""

from __future__ import annotations

import math
from collections.abc import Callable

from recaffe.backends.convolution.ops import arranged
from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.cuda import own_ops, winograd
from recaffe.backends.cuda.methods import ROW_MULTIPLE, Method
from recaffe.backends.cuda.own_ops import dense_window
from recaffe.backends.gpu.kernel import Target, ceil_div
from recaffe.graph.ops import Shape, Window
from recaffe.graph.tensor import Tensor
from recaffe.graph.views import channels_last

_LEAST_TERMS_OF_A_PART = 256


def implicit(
    problem: ConvolutionProblem, x: Tensor, weights: Tensor, dtype: str, *scale: Tensor
) -> Tensor:
    """The forward pass, or the data gradient of stride 1, as one op whose result is `dtype`."""
    groups, window, (read, written, shape) = problem.groups, problem.window, problem.sides
    taps = math.prod(window.kernel)
    by_group = weights.reshape((groups, weights.shape[0] // groups, weights.shape[1], taps))
    if problem.direction == "forward":
        by_tap = by_group.permute((0, 1, 3, 2))
    else:
        by_tap = by_group.permute((0, 2, 3, 1))
        pad, dilation = (tuple([-n for n in each]) for each in (window.pad, window.dilation))
        window = window._replace(pad=pad, dilation=dilation)
    lines = arranged(by_tap, dtype=problem.dtype).reshape((groups, written, taps * read))
    operands = x, lines.permute((0, 2, 1)), *scale
    return x.graph.apply(own_ops.Implicit(window), operands, shape, dtype)


class Writer:
    """Rewrites a convolution as the ops of one method.

    Operands are cast to `dtype`, and `choose` picks the method of any inner convolution.
    """

    def __init__(
        self, target: Target, dtype: str, choose: Callable[[ConvolutionProblem], Method]
    ) -> None:
        self._target, self._dtype, self._choose = target, dtype, choose

    def write(self, problem: ConvolutionProblem, method: Method, a: Tensor, b: Tensor) -> Tensor:
        """The convolution's result by this method.

        A weight gradient is float32, and the others are of the operands' type.
        """
        match method.name:
            case "implicit":
                return implicit(problem, a.astype(self._dtype), b, self._dtype)
            case "product":
                return self._product(problem, method.split, a, b)
            case "winograd":
                return self._winograd(problem, method, a, b)
            case "blocks":
                return self._blocks(problem, a, b)
            case "depthwise":
                return self._depthwise(problem, a, b)
        op, shape, dtype = own_ops.LibraryConvolution(problem.op), problem.shapes[2], self._dtype
        if problem.direction == "weights":
            return a.graph.apply(op, (a.astype(dtype), b.astype(dtype)), shape)
        weights = arranged(b, channels_last(b.ndim), dtype)
        return a.graph.apply(op, (a.astype(dtype), weights), shape, dtype)

    def _depthwise(self, problem: ConvolutionProblem, a: Tensor, b: Tensor) -> Tensor:
        op, shape = own_ops.Depthwise(problem.op), problem.shapes[2]
        if problem.direction == "weights":
            return a.graph.apply(op, (a, b), shape)
        weights = arranged(b, (*range(1, b.ndim), 0), "float32")
        return a.graph.apply(op, (a, weights), shape, self._dtype)

    def _product(self, problem: ConvolutionProblem, split: bool, a: Tensor, b: Tensor) -> Tensor:
        x, w, y, dtype, graph = problem.x, problem.w, problem.y, self._dtype, a.graph
        groups, window, terms = problem.groups, problem.window, math.prod(w[1:])
        width = terms if problem.is_pointwise else _padded(terms)
        if problem.direction != "weights":
            if problem.is_pointwise:
                matrix = b.astype(dtype)
            else:
                whole = dense_window(window.kernel, window.kernel)
                matrix = self._unfold(b, whole, 1, (1,) * len(window.kernel))
            matrix = matrix.reshape((groups, w[0] // groups, width))
            if problem.direction == "data":
                shape = (x[0], groups * width, *y[2:])
                seen = graph.apply(own_ops.Pointwise(), (a.astype(dtype), matrix), shape, dtype)
                if problem.is_pointwise:
                    return seen
                return graph.apply(own_ops.Fold(window, groups), [seen], x, dtype)

        seen = a.astype(dtype) if problem.is_pointwise else self._unfold(a, window, groups, y[2:])
        if problem.direction == "forward":
            return graph.apply(own_ops.Pointwise(), (seen, matrix.permute((0, 2, 1))), y, dtype)
        sums = self._sum_of_outer(_rows(b.astype(dtype), groups), _rows(seen, groups), split)
        by_tap = sums.slice(2, 0, terms).reshape((w[0], *w[2:], w[1]))
        return by_tap.permute((0, len(w) - 1, *range(1, len(w) - 1)))

    def _winograd(
        self, problem: ConvolutionProblem, method: Method, a: Tensor, b: Tensor
    ) -> Tensor:
        tile, groups, shape = method.tile, problem.groups, problem.shapes[2]
        kernel, _, pad, _ = problem.window
        if problem.direction == "weights":
            x = winograd.image_tiles(a, kernel, pad, b.shape[2:], tile, groups)
            g = winograd.gradient_tiles(b, kernel, tile, groups)
            return winograd.filter_from(self._sum_of_outer(g, x, method.split, True), tile, shape)
        if problem.direction == "data":
            pad = tuple([k - 1 - p for k, p in zip(kernel, pad, strict=True)])
        x = winograd.image_tiles(a, kernel, pad, shape[2:], tile, groups)
        filters = winograd.filter_tiles(b, tile, groups, problem.direction == "data")
        return winograd.image_from(_products(x, filters, True), kernel, tile, shape)

    def _blocks(self, problem: ConvolutionProblem, a: Tensor, b: Tensor) -> Tensor:
        """Each stride-sized block of the input becomes one position, with that many more channels.

        What is left is a convolution of stride 1, with enough channels for the fast kernels.
        """
        w, y = problem.w, problem.y
        stride, rank = problem.window.stride, len(w) - 2
        kernel, blocks = tuple(map(ceil_div, w[2:], stride)), dense_window(stride, stride)
        size = tuple([n + k - 1 for n, k in zip(y[2:], kernel, strict=True)])
        x = self._unfold(a, blocks._replace(pad=problem.window.pad), 1, size)
        inner = problem._replace(x=x.shape, window=dense_window(kernel, (1,) * rank))
        if problem.direction == "forward":
            return self.write(inner, self._choose(inner), x, self._unfold(b, blocks, 1, kernel))
        gradient = self.write(inner, self._choose(inner), x, b)
        return a.graph.apply(own_ops.Fold(blocks, 1), [gradient], w)

    def _unfold(self, x: Tensor, window: Window, groups: int, size: Shape) -> Tensor:
        width = _padded(x.shape[1] // groups * math.prod(window.kernel))
        shape = (x.shape[0], groups * width, *size)
        return x.graph.apply(own_ops.Unfold(window, groups), [x], shape, self._dtype)

    def _sum_of_outer(self, a: Tensor, b: Tensor, split: bool, is_exact: bool = False) -> Tensor:
        """A weight gradient's products: (B, K, M) and (B, K, N) give (B, M, N)."""
        (batch, terms, rows), columns = a.shape, b.shape[2]
        blocks = batch * ceil_div(rows, 128) * ceil_div(columns, 128)
        most = min(4 * self._target.units // blocks, terms // _LEAST_TERMS_OF_A_PART) * split
        parts = max([n for n in range(1, most + 1) if terms % n == 0], default=1)
        a, b = (x.reshape((batch * parts, terms // parts, x.shape[2])) for x in (a, b))
        sums = _products(a.permute((0, 2, 1)), b, is_exact).reshape((batch, parts, rows * columns))
        return sums.sum([1]).reshape((batch, rows, columns))


def _products(a: Tensor, b: Tensor, is_exact: bool) -> Tensor:
    return a.graph.apply(own_ops.Products(is_exact), (a, b), (*a.shape[:2], b.shape[2]))


def _rows(x: Tensor, groups: int) -> Tensor:
    """(N, C, *size) as (groups, positions, C / groups)."""
    shape = (x.size // x.shape[1], groups, x.shape[1] // groups)
    return x.permute(channels_last(x.ndim)).reshape(shape).permute((1, 0, 2))


def _padded(width: int) -> int:
    return width + -width % ROW_MULTIPLE
