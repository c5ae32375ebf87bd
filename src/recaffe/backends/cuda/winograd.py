"""Convolutions of stride 1 with fewer multiplications, by Winograd's method.

Filters and tiles of the image are taken to a few points, where convolving is one matrix product
for each point. In the letters of Lavin and Gray, y = A' (G w * B x) and dw = G' (A dy * B x).
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.backends.convolution.winograd import Matrix, matrices, transposed
from recaffe.backends.cuda.own_ops import FromTiles, ToTiles
from recaffe.backends.gpu.kernel import ceil_div
from recaffe.graph.ops import Shape, Window
from recaffe.graph.tensor import Tensor

# More points lose more bits. These stay within about 1e-5 of the largest result.
_MOST_POINTS = {1: (8,), 2: (8, 8), 3: (4, 6, 6)}


def tile_sizes(window: Window, size: Shape) -> list[Shape]:
    """The sizes of tile that are worth trying on an output of `size`, cheapest first."""
    kernel, most = window.kernel, _MOST_POINTS.get(len(size))
    if most is None or {*window.stride, *window.dilation} != {1}:
        return []
    longest = [1 if k == 1 else limit - k + 1 for k, limit in zip(kernel, most, strict=True)]
    if min(longest) < 1:
        return []

    def products(tile: Shape) -> int:
        axes = zip(size, tile, kernel, strict=True)
        return math.prod([ceil_div(n, m) * (m + k - 1) for n, m, k in axes])

    tiles = {tuple([min(m, limit) for limit in longest]) for m in range(2, max(longest) + 1)}
    direct = math.prod(size) * math.prod(kernel)
    return [t for t in sorted(sorted(tiles), key=products) if 1.5 * products(t) <= direct]


def image_tiles(
    x: Tensor, kernel: Shape, pad: Shape, size: Shape, tile: Shape, groups: int
) -> Tensor:
    """The input's transform B x, for an output of `size`: (points * groups, tiles, channels)."""
    each = tuple([axis.input for axis in map(matrices, tile, kernel)])
    return _to_tiles(x, ToTiles(each, tuple(map(ceil_div, size, tile)), tile, pad), groups)


def gradient_tiles(g: Tensor, kernel: Shape, tile: Shape, groups: int) -> Tensor:
    """The gradient's transform A dy, in the form of `image_tiles`."""
    each = tuple([transposed(axis.output) for axis in map(matrices, tile, kernel)])
    counts = tuple(map(ceil_div, g.shape[2:], tile))
    return _to_tiles(g, ToTiles(each, counts, tile, (0,) * len(tile)), groups)


def filter_tiles(weights: Tensor, tile: Shape, groups: int, backward: bool) -> Tensor:
    """The filters' transform G w: (points * groups, channels read, channels written)."""
    rank, each = len(tile), [axis.weights for axis in map(matrices, tile, weights.shape[2:])]
    if backward:
        each = [tuple([row[::-1] for row in matrix]) for matrix in each]
    op = ToTiles(tuple(each), (1,) * rank, (1,) * rank, (0,) * rank)
    if not backward:
        return _to_tiles(weights.permute((1, 0, *range(2, rank + 2))), op, groups)
    points, outputs, inputs = (tiles := _to_tiles(weights, op, 1)).shape
    return tiles.reshape((points * groups, outputs // groups, inputs))


def image_from(products: Tensor, kernel: Shape, tile: Shape, shape: Shape) -> Tensor:
    return _from_tiles(products, [axis.output for axis in map(matrices, tile, kernel)], shape)


def filter_from(products: Tensor, tile: Shape, shape: Shape) -> Tensor:
    each = [transposed(axis.weights) for axis in map(matrices, tile, shape[2:])]
    return _from_tiles(products, each, shape)


def _to_tiles(x: Tensor, op: ToTiles, groups: int) -> Tensor:
    points = math.prod(map(len, op.matrices))
    rest = x.shape[0] * math.prod(op.counts), x.shape[1] // groups
    return x.graph.apply(op, [x], (points, groups, *rest)).reshape((points * groups, *rest))


def _from_tiles(products: Tensor, each: Sequence[Matrix], shape: Shape) -> Tensor:
    points, channels = math.prod([len(matrix[0]) for matrix in each]), products.shape[-1]
    tiles = (points, shape[1] // channels, products.size // (points * shape[1]), channels)
    return products.graph.apply(FromTiles(tuple(each)), [products.reshape(tiles)], shape)
