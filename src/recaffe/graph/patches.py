"""What each position of a window sees, and the sum back: im2col and col2im, written as views.

Both go an axis at a time. An axis is cut into rows one stride long, so that a window's taps are a
few whole rows. Where there are fewer windows than that, each window is a part instead.
Windows that skip most pixels are gathered and scattered.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape, Window
from recaffe.graph.tensor import Graph, Tensor, replaced

# Up to this many parts, the same graph serves every input size.
_FEW_PARTS = 8
# Summing stretch by stretch makes a graph that grows with the square of the parts.
_MOST_PARTS_BY_STRETCH = 4


def is_sparse(window: Window) -> bool:
    """Whether it sees less than an eighth of the pixels."""
    return math.prod(window.stride) > 8 * math.prod(window.kernel)


def unfold(x: Tensor, window: Window, size: Shape) -> Tensor:
    """(N, C, *in) to (N, C, *kernel, *size), with zeros outside x."""
    seen, rank = x, len(size)
    if is_sparse(window):
        places, is_inside = _places(x.graph, window, size, x.shape[2:])
        table = x.reshape((*x.shape[:2], *(1,) * rank, *x.shape[2:]))
        return fn.where(is_inside, fn.gather(table, places), 0)
    for axis, settings in enumerate(zip(size, *window, strict=True)):
        seen = _unfold_axis(seen, 2 + 2 * axis, *settings)
    seen = seen.permute((0, 1, *range(3, 2 + 2 * rank, 2), *range(2, 2 + 2 * rank, 2)))
    return fn.with_gradient(seen, [x], lambda g: [fold(g, window, x.shape[2:])])


def fold(patches: Tensor, window: Window, spatial: Shape) -> Tensor:
    """The transpose of `unfold`: each pixel gets the sum of the taps that see it."""
    rank, planes = len(spatial), patches.shape[:2]
    if is_sparse(window):
        places, is_inside = _places(patches.graph, window, patches.shape[-rank:], spatial)
        table = (*planes, *(1,) * rank, *spatial)
        return fn.scatter_add(fn.where(is_inside, patches, 0), places, table).reshape(
            (*planes, *spatial)
        )
    x = patches.permute((0, 1, *(a for tap in range(2, 2 + rank) for a in (tap + rank, tap))))
    for axis, (n, _, stride, pad, dilation) in enumerate(zip(spatial, *window, strict=True)):
        x = _part(_fold_axis(x, 2 + axis, stride, dilation), 2 + axis, pad, n)
    return x


def _places(
    graph: Graph, window: Window, size: Shape, spatial: Shape
) -> tuple[dict[int, Tensor], Tensor]:
    """For (N, C, *kernel, *size): the pixel on each axis, and whether the image has it."""
    rank, places, is_inside = len(size), {}, np.ones((), bool)
    grids = np.indices((1, 1, *window.kernel, *size), sparse=True)
    for axis, (n, _, stride, pad, dilation) in enumerate(zip(spatial, *window, strict=True)):
        place = grids[2 + rank + axis] * stride - pad + grids[2 + axis] * dilation
        places[2 + rank + axis] = graph.constant(place)
        is_inside = is_inside & (place >= 0) & (place < n)
    return places, graph.constant(is_inside)


def _unfold_axis(
    x: Tensor, axis: int, count: int, kernel: int, stride: int, pad: int, dilation: int
) -> Tensor:
    """The axis becomes two: the windows, and their taps."""
    reach = kernel * dilation
    rows = -(-reach // stride)
    x = _part(x, axis, -pad, (count + rows - 1) * stride)
    if _goes_by_window(count, rows):
        parts = [_split(_part(x, axis, at * stride, reach), axis, 1) for at in range(count)]
        seen = fn.concatenate(parts, axis)
    else:
        # Splitting off an outer axis of 1, rather than an inner one, keeps the pixels adjacent.
        x = _swapped(_split(x, axis, 1), axis) if stride == 1 else _split(x, axis, count + rows - 1)
        widths = [min(stride, reach - row * stride) for row in range(rows)]
        parts = [x.slice(axis, r, r + count).slice(axis + 1, 0, w) for r, w in enumerate(widths)]
        seen = fn.concatenate(parts, axis + 1)
    if dilation == 1:
        return seen
    return _merged(_split(seen, axis + 1, kernel).slice(axis + 2, 0, 1), axis + 1)


def _fold_axis(x: Tensor, axis: int, stride: int, dilation: int) -> Tensor:
    """The windows at `axis` and their taps after it become one axis, padding included."""
    if dilation > 1:
        x = _merged(_part(_split(x, axis + 1, x.shape[axis + 1]), axis + 2, 0, dilation), axis + 1)
    count, reach = x.shape[axis : axis + 2]
    rows = -(-reach // stride)
    if _goes_by_window(count, rows):
        windows = [x.slice(axis, at, at + 1) for at in range(count)]
        return _merged(_staggered_sum(windows, axis + 1, stride), axis)
    chunks = [_part(x, axis + 1, row * stride, stride) for row in range(rows)]
    return _merged(_staggered_sum(chunks, axis, 1), axis)


def _staggered_sum(parts: Sequence[Tensor], axis: int, step: int) -> Tensor:
    """The sum of overlapping parts of one shape, each `step` further along `axis` than the last."""
    placed, size = {step * number: part for number, part in enumerate(parts)}, parts[0].shape[axis]
    if len(parts) > _MOST_PARTS_BY_STRETCH:
        padded = [_part(part, axis, -at, max(placed) + size) for at, part in placed.items()]
        return functools.reduce(operator.add, padded)
    # Each stretch between two edges sums the parts that cover it, so no zeros are written or read.
    sums = []
    for low, high in itertools.pairwise(sorted({*placed, *(at + size for at in placed)})):
        covering = [at for at in placed if at <= low < at + size]
        terms = [placed[at].slice(axis, low - at, high - at) for at in covering]
        sums.append(functools.reduce(operator.add, terms))
    return fn.concatenate(sums, axis)


def _goes_by_window(count: int, rows: int) -> bool:
    return rows > max(count, _FEW_PARTS)


def _part(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """`length` elements from `start` on, with zeros for those that x lacks."""
    first = min(max(start, 0), x.shape[axis])
    inside = x.slice(axis, first, max(min(start + length, x.shape[axis]), first))
    before = replaced((0,) * x.ndim, axis, min(max(-start, 0), length))
    return fn.pad(inside, before, replaced(x.shape, axis, length))


def _split(x: Tensor, axis: int, outer: int) -> Tensor:
    return x.reshape((*x.shape[:axis], outer, x.shape[axis] // outer, *x.shape[axis + 1 :]))


def _merged(x: Tensor, axis: int) -> Tensor:
    return x.reshape((*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _swapped(x: Tensor, axis: int) -> Tensor:
    return x.permute((*range(axis), axis + 1, axis, *range(axis + 2, x.ndim)))
