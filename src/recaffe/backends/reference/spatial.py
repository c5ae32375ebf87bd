"""Convolution and pooling, one tap of the window at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.graph.ops import Shape, Window

Array = NDArray[Any]
Index = tuple[Any, ...]


def _taps(window: Window, inner: Shape, outer: Shape) -> Iterator[tuple[int, Index, Index, Index]]:
    """Each tap's number and place in the kernel, the inputs it sees, and the outputs that do."""
    for number, tap in enumerate(itertools.product(*map(range, window.kernel))):
        seen, seeing = [], []
        for axis, position in enumerate(tap):
            stride = window.stride[axis]
            shift = position * window.dilation[axis] - window.pad[axis]
            first = max(0, -(shift // stride))
            count = max(0, min(outer[axis], (inner[axis] - 1 - shift) // stride + 1) - first)
            start = first * stride + shift
            seen.append(slice(start, start + count * stride, stride))
            seeing.append(slice(first, first + count))
        yield number, (..., *tap), (..., *seen), (..., *seeing)


def _grouped(array: Array, axis: int, groups: int) -> Array:
    shape = array.shape
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


def _flat(array: Array) -> Array:
    """(N, groups, C, *spatial) with the spatial axes joined, in double precision."""
    return array.reshape(*array.shape[:3], math.prod(array.shape[3:])).astype(np.float64)


def convolution(x: Array, weights: Array, window: Window, groups: int, shape: Shape) -> Array:
    y = _grouped(np.zeros(shape), 1, groups)
    for _, tap, seen, seeing in _taps(window, x.shape[2:], shape[2:]):
        product = _grouped(weights, 0, groups)[tap] @ _flat(_grouped(x, 1, groups)[seen])
        y[seeing] += product.reshape(y[seeing].shape)
    return y.reshape(shape)


def data_gradient(y: Array, weights: Array, window: Window, groups: int, shape: Shape) -> Array:
    x = _grouped(np.zeros(shape), 1, groups)
    for _, tap, seen, seeing in _taps(window, shape[2:], y.shape[2:]):
        transposed = _grouped(weights, 0, groups)[tap].swapaxes(1, 2)
        x[seen] += (transposed @ _flat(_grouped(y, 1, groups)[seeing])).reshape(x[seen].shape)
    return x.reshape(shape)


def weight_gradient(x: Array, y: Array, window: Window, groups: int, shape: Shape) -> Array:
    weights = _grouped(np.zeros(shape), 0, groups)
    for _, tap, seen, seeing in _taps(window, x.shape[2:], y.shape[2:]):
        inputs = _flat(_grouped(x, 1, groups)[seen]).swapaxes(2, 3)
        weights[tap] = (_flat(_grouped(y, 1, groups)[seeing]) @ inputs).sum(0)
    return weights.reshape(shape)


def max_pool(x: Array, window: Window, shape: Shape) -> tuple[Array, Array]:
    best = np.full(shape, np.finfo(np.float32).min)
    winner = np.full(shape, math.prod(window.kernel))
    for number, _, seen, seeing in _taps(window, x.shape[2:], shape[2:]):
        better = x[seen] > best[seeing]
        np.copyto(best[seeing], x[seen], where=better)
        np.copyto(winner[seeing], number, where=better)
    return best, winner


def sum_pool(x: Array, window: Window, shape: Shape) -> Array:
    y = np.zeros(shape)
    for _, _, seen, seeing in _taps(window, x.shape[2:], shape[2:]):
        y[seeing] += x[seen]
    return y


def pool_gradient(y: Array, winner: Array | None, window: Window, shape: Shape) -> Array:
    """Spread `y` over the winning tap of each window, or over all taps."""
    x = np.zeros(shape)
    for number, _, seen, seeing in _taps(window, shape[2:], y.shape[2:]):
        x[seen] += y[seeing] if winner is None else np.where(winner[seeing] == number, y[seeing], 0)
    return x
