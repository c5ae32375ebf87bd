"""Layers that sum up or search an axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor, replaced
from recaffe.layers.base import Call, Context, HostLayer, Layer, Tops, canonical_axis, register

# A search reads the bottom twice for each value that it finds. Beyond this many, sorting is faster.
_MOST_SEARCHED = 8


@register("Reduction")
class Reduction(Layer):
    """`coeff` times the sum of x, abs(x) or x^2, or the mean, over the axes from `axis` on."""

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.reduction_param, call.bottoms
        axis, coeff = canonical_axis(settings.axis, x.shape), float(settings.coeff)
        if settings.operation == settings.ASUM:
            x = abs(x)
        elif settings.operation == settings.SUMSQ:
            x = x * x
        elif settings.operation == settings.MEAN:
            coeff /= max(math.prod(x.shape[axis:]), 1)
        return (x.sum(range(axis, x.ndim)) * coeff).reshape(x.shape[:axis])


def top_indices(x: Tensor, axis: int, count: int) -> list[Tensor]:
    """Where the `count` largest are along `axis`. Ties go to the highest index; NaN is largest."""
    keys, places = fn.where(fn.equal(x, x), x, math.inf), fn.positions(x, axis)
    best = keys.max([axis])
    found = [fn.where(fn.equal(keys, best), places, -1).max([axis])]
    while len(found) < count:
        left = fn.where(fn.equal(keys, best), places < found[-1], keys < best)
        best = fn.where(left, keys, -math.inf).max([axis])
        found.append(fn.where(left * fn.equal(keys, best), places, -1).max([axis]))
    return found


def value_at(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """x at one index along `axis`, as a sum, which fuses where a gather would not."""
    return fn.where(fn.equal(fn.positions(x, axis), index), x, 0).sum([axis])


@register("ArgMax")
class ArgMax(Layer):
    """The indices of the `top_k` largest values along `axis`, or with `out_max_val` the values.

    Without `axis` each sample is flattened, and the top is (N, 1, top_k), or (N, 2, top_k) with
    the values after the indices. Ties go to the highest index.
    """

    differentiable_bottoms = 0

    def __new__(cls, definition: Message, context: Context) -> ArgMax:
        sorts = definition.argmax_param.top_k > _MOST_SEARCHED
        return super().__new__(SortingArgMax if sorts else cls)

    def searched(self, shape: Shape) -> tuple[Shape, int]:
        """The shape in which the bottom is searched, and along which axis."""
        settings = self.definition.argmax_param
        if settings.HasField("axis"):
            axis = canonical_axis(settings.axis, shape)
        else:
            shape, axis = (math.prod(shape[:1]), 1, math.prod(shape[1:])), 2
        if not 1 <= settings.top_k <= shape[axis]:
            raise DefinitionError(
                f"top_k must be from 1 to {shape[axis]}, the number of values to choose from, "
                f"not {settings.top_k}"
            )
        return shape, axis

    def indices(self, call: Call, x: Tensor, axis: int) -> Tensor:
        return fn.concatenate(top_indices(x, axis, self.definition.argmax_param.top_k), axis)

    def forward(self, call: Call) -> Tops:
        settings, (bottom,) = self.definition.argmax_param, call.bottoms
        shape, axis = self.searched(bottom.shape)
        x = bottom.reshape(shape)
        y = self.indices(call, x, axis)
        if settings.out_max_val:
            values = fn.gather(x, {axis: y})
            y = values if settings.HasField("axis") else fn.concatenate([y, values], 1)
        return y.reshape(y.shape + (1,) * (bottom.ndim - y.ndim))


class SortingArgMax(ArgMax, HostLayer):
    """ArgMax with a large `top_k`, which the host finds by a partial sort."""

    host_bottoms = (0,)

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        shape, axis = self.searched(shapes[0])
        return [(replaced(shape, axis, self.definition.argmax_param.top_k), "float32")]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        shape, axis = self.searched(bottoms[0].shape)
        # NaN becomes infinity, and minus zero becomes zero.
        values = np.fmin(np.moveaxis(bottoms[0].reshape(shape), axis, -1), np.float32(np.inf))
        bits = np.add(values, 0, out=values).view(np.int32)
        # Each key is an index below the value's bits, which are made to order as integers do.
        halves = np.empty((*bits.shape, 2), "<i4")
        halves[..., 0], halves[..., 1] = np.arange(shape[axis]), bits ^ (bits >> 31 & 0x7FFFFFFF)
        keys, first = halves.view("<i8")[..., 0], shape[axis] - self.definition.argmax_param.top_k
        if first:
            keys.partition(first)
        keys[..., first:].sort()
        return [np.moveaxis(halves[..., first:, 0][..., ::-1], -1, axis).astype(np.float32, "C")]

    def indices(self, call: Call, x: Tensor, axis: int) -> Tensor:
        return call.hosted[0]
