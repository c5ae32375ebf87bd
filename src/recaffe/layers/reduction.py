"""Layers that sum up or search an axis."""

from __future__ import annotations

import math

from recaffe.errors import DefinitionError
from recaffe.graph import functions as fn
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Layer, Tops, canonical_axis, register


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

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.argmax_param, call.bottoms
        along_axis, rank = settings.HasField("axis"), x.ndim
        if not along_axis:
            x = x.reshape((math.prod(x.shape[:1]), 1, math.prod(x.shape[1:])))
        axis = canonical_axis(settings.axis, x.shape) if along_axis else 2
        if not 1 <= settings.top_k <= x.shape[axis]:
            raise DefinitionError(
                f"top_k must be from 1 to {x.shape[axis]}, the number of values to choose from, "
                f"not {settings.top_k}"
            )
        indices = top_indices(x, axis, settings.top_k)
        y = fn.concatenate(indices, axis)
        if settings.out_max_val:
            values = fn.concatenate([value_at(x, axis, index) for index in indices], axis)
            y = values if along_axis else fn.concatenate([y, values], 1)
        return y.reshape(y.shape + (1,) * (rank - y.ndim))
