"""Strided windows onto memory, and the arithmetic of layouts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from recaffe.graph.ops import Shape
from recaffe.graph.tensor import ITEM_SIZES

# Axes from outermost to innermost in memory.
Order = tuple[int, ...]


class View(NamedTuple):
    """A tensor in memory: a device's allocation or, while planning, a stand-in for one.

    `offset` and `strides` count elements. Strides are never negative.
    """

    memory: Any
    offset: int
    shape: Shape
    strides: Shape
    dtype: str = "float32"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def item_size(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def span(self) -> int:
        """The number of elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> Order:
        # Axes of size 1 tie with their inner neighbour, and go outside it.
        axes = range(len(self.shape))
        return tuple(sorted(axes, key=lambda a: (-self.strides[a] * self.shape[a], self.shape[a])))

    def is_dense(self, order: Order | None = None) -> bool:
        """Whether the elements lie without gaps in this order (Caffe's by default)."""
        dense = dense_strides(self.shape, order)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )

    def box(self, start: Sequence[int], shape: Shape) -> View:
        offset = sum(first * stride for first, stride in zip(start, self.strides, strict=True))
        return View(self.memory, self.offset + offset, shape, self.strides, self.dtype)

    def permute(self, axes: Sequence[int]) -> View:
        shape = tuple([self.shape[axis] for axis in axes])
        strides = tuple([self.strides[axis] for axis in axes])
        return View(self.memory, self.offset, shape, strides, self.dtype)

    def broadcast_strides(self, rank: int) -> Shape:
        """The strides with which to read this as an operand of a map of `rank` axes."""
        own = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return (0,) * (rank - len(own)) + tuple(own)

    def reshape(self, shape: Shape) -> View | None:
        """The same elements under another shape, or None if that takes a copy."""
        if self.size <= 1:
            return View(self.memory, self.offset, shape, dense_strides(shape), self.dtype)
        runs = [(n, s) for n, (s,) in merge_axes(self.shape, [self.strides])]
        strides = []
        left, stride = runs.pop()
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return View(self.memory, self.offset, shape, tuple(reversed(strides)), self.dtype)


def dense_strides(shape: Shape, order: Order | None = None) -> Shape:
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def plain_order(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else plain_order(rank)


def merge_axes(
    shape: Shape, strides: Sequence[Shape], order: Sequence[int] | None = None
) -> list[tuple[int, Shape]]:
    """The fewest loops that walk the axes in `order`, outermost first.

    Each is a count and a stride for every operand. Axes of size 1 need no loop.
    """
    loops: list[tuple[int, Shape]] = []
    for axis in range(len(shape)) if order is None else order:
        size = shape[axis]
        if size == 1:
            continue
        steps = tuple([operand[axis] for operand in strides])
        if loops and loops[-1][1] == tuple([step * size for step in steps]):
            loops[-1] = (loops[-1][0] * size, steps)
        else:
            loops.append((size, steps))
    return loops
