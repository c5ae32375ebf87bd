"""Rewrite the pools that the window kernel, whose vectors run along channels, would do badly.

Windows that overlap much are taken an axis at a time. So are those over few channels, where the
other axes then stand in for channels. A large maximum over a whole map is a reduction.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.ops import Window
from recaffe.graph.tensor import Function, Node, Tensor, replaced

_POOLS = (ops.MaxPool, ops.MaxPoolGradient, ops.SumPool, ops.SumPoolGradient)
_MOST_FEW_CHANNELS = 4
# How many windows may see one pixel before a second pass over the map costs less.
_MOST_OVERLAP = 36
_VECTOR = 16
_LEAST_REDUCED = 256
_LOWEST = float(np.finfo(np.float32).min)


def split_pools(function: Function) -> Function:
    """Rewrite large pooling windows into cheaper steps. The result needs pruning."""
    nodes = []
    for node in function.nodes:
        with node.outputs[0].graph.recording(node.origins) as written:
            values = _rewritten(node) if isinstance(node.op, _POOLS) else ()
        if not values:
            nodes.append(node)
        nodes += written
        nodes += [
            Node(ops.Identity(), (v,), (o,)) for v, o in zip(values, node.outputs, strict=False)
        ]
    return replace(function, nodes=nodes)


def _rewritten(node: Node) -> Sequence[Tensor]:
    op, x, y = node.op, node.inputs[0], node.outputs[0]
    assert isinstance(op, _POOLS)
    window, is_forward = op.window, isinstance(op, ops.MaxPool | ops.SumPool)
    size = (y if is_forward else x).shape[2:]
    overlap = math.prod(map(min, size, (k / s for k, s in zip(*window[:2], strict=True))))
    is_narrow = x.shape[1] <= _MOST_FEW_CHANNELS or (x.shape[1] < _VECTOR and size[-1] == 1)
    spatial = (x if is_forward else y).shape[2:]
    axes = [
        axis
        for axis, (n, count, kernel, stride, pad, _) in enumerate(
            zip(spatial, size, *window, strict=True)
        )
        if (count, kernel, pad) != (n, 1, 0) or min(stride, n) > 1
    ]
    if not (x.size and y.size and axes) or {x.dtype, y.dtype} != {"float32"}:
        return ()
    is_whole = {*size} == {1} and window.kernel == spatial and not any(window.pad)
    is_max = isinstance(op, ops.MaxPool | ops.MaxPoolGradient)
    if (
        is_max
        and is_whole
        and max(window.dilation) == 1
        and math.prod(window.kernel) >= _LEAST_REDUCED
    ):
        return _as_reduction(node, window.kernel)
    if not is_narrow and overlap <= _MOST_OVERLAP:
        return ()
    if isinstance(op, ops.MaxPoolGradient):
        return [_scattered(x, node.inputs[1], window, y.shape)]
    if len(node.outputs) == 2:
        largest, taps = _largest_and_taps(x, window, size, axes, is_narrow)
        return largest, taps.astype(node.outputs[1].dtype)
    # The last axis needs a transposition, so it goes where the map is smallest.
    for axis in axes if is_forward else axes[::-1]:
        x = _along(op, x, axis, y.shape[2 + axis], is_narrow)[0]
    return [x]


def _as_reduction(node: Node, kernel: ops.Shape) -> list[Tensor]:
    """A maximum over the whole map, which reductions take in any layout and on every core."""
    x, count, axes = node.inputs[0], math.prod(kernel), range(2, 2 + len(kernel))
    numbers = x.graph.constant(np.arange(count).reshape(kernel))
    if isinstance(node.op, ops.MaxPoolGradient):
        return [fn.where(fn.equal(numbers, node.inputs[1]), x, 0)]
    largest = fn.where(x > _LOWEST, x, _LOWEST).max(axes)
    first = -fn.where(fn.equal(x, largest), -numbers, -count).max(axes)
    return [largest, fn.where(largest > _LOWEST, first, count)]


def _along(op: ops.Op, x: Tensor, axis: int, count: int, is_narrow: bool) -> list[Tensor]:
    """`op` on one spatial axis, which becomes `count` long."""
    assert isinstance(op, _POOLS)
    shape, place = replaced(x.shape, 2 + axis, count), axis
    if is_narrow:
        outer, inner = math.prod(shape[: 2 + axis]), math.prod(shape[3 + axis :])
        order = (0, 2, 1) if inner >= min(outer, _VECTOR) else (2, 0, 1)
        x, place = x.reshape((outer, x.shape[2 + axis], inner)).permute(order), 0
    plain = [(value,) * (x.ndim - 2) for value in (1, 1, 0, 1)]
    window = Window(*(replaced(p, place, w[axis]) for p, w in zip(plain, op.window, strict=True)))
    pooled = replaced(x.shape, 2 + place, count)
    if isinstance(op, ops.MaxPool):
        results = [*fn.max_pool(x, window, pooled[2:])]
    else:
        results = [x.graph.apply(type(op)(window), (x,), pooled)]
    if is_narrow:
        return [y.permute([order.index(a) for a in range(3)]).reshape(shape) for y in results]
    return results


def _largest_and_taps(
    x: Tensor, window: Window, size: ops.Shape, axes: Sequence[int], is_narrow: bool
) -> tuple[Tensor, Tensor]:
    """Find the maxima and their taps, an axis at a time.

    From the last axis to the first, so that the first in row order still wins a tie.
    """
    taps = None
    for axis in reversed(axes):
        kernel, stride, pad, dilation = (each[axis] for each in window)
        x, own = _along(ops.MaxPool(window), x, axis, size[axis], is_narrow)
        number = own * math.prod(window.kernel[axis + 1 :])
        if taps is not None:
            row = fn.positions(own, 2 + axis) * stride - pad + own * dilation
            number = number + fn.where(own < kernel, fn.gather(taps, {2 + axis: row}), 0)
        taps = number
    assert taps is not None
    return x, taps


def _scattered(gradient: Tensor, taps: Tensor, window: Window, shape: ops.Shape) -> Tensor:
    """Each window's gradient, added where its maximum was: one step a window, however large."""
    places, is_missing = fn.tap_coordinates(taps, window)
    return fn.scatter_add(fn.where(is_missing, 0, gradient), dict(enumerate(places, 2)), shape)
