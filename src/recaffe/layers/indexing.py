"""Layers that pick rows by number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import MANY, Call, HostLayer, Layer, Tops, Weight, register


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    return fn.gather(table, {0: indices.reshape((indices.size,) + (1,) * (table.ndim - 1))})


def _checked_rows(call: Call, table: Tensor, indices: Tensor, advice: str) -> Tensor:
    count = table.shape[0]
    call.require(
        (indices > -1) * (indices < count),
        indices,
        lambda index: f"index {index:g} is outside the valid range 0 to {count - 1}; {advice}",
    )
    return _rows(table, indices)


@register("Embed")
class Embed(Layer):
    """y = W[x] + b: indices (...) to (..., num_output), with W of (input_dim, num_output)."""

    differentiable_bottoms = 0

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.embed_param
        if not settings.input_dim or not settings.num_output:
            raise DefinitionError("input_dim and num_output must be 1 or more")
        weights = [Weight((settings.input_dim, settings.num_output), settings.weight_filler)]
        if settings.bias_term:
            weights.append(Weight((settings.num_output,), settings.bias_filler))
        return weights

    def forward(self, call: Call) -> Tops:
        (indices,), (table, *bias) = call.bottoms, call.weights
        rows = _checked_rows(call, table, indices, "number the entries from 0, or raise input_dim")
        return sum(bias, rows).reshape((*indices.shape, table.shape[1]))


@register("BatchReindex")
class BatchReindex(Layer):
    """y[i] = x[indices[i]]: x (N, ...) and indices (M) to (M, ...)."""

    bottom_count = (2, 2)
    differentiable_bottoms = 1

    def forward(self, call: Call) -> Tops:
        x, indices = call.bottoms
        if not x.ndim or indices.ndim != 1:
            raise ShapeError(
                f"the bottoms must be a batch and one axis of indices, not {x.shape} and "
                f"{indices.shape}"
            )
        return _checked_rows(call, x, indices, "each must be a row of the first bottom")


@register("Filter")
class Filter(HostLayer):
    """The rows of each bottom for which the last bottom, of one value a row, is not 0."""

    bottom_count = (2, MANY)
    top_count = (1, MANY)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        if len(self.definition.top) != len(shapes) - 1:
            raise DefinitionError("there must be one top for each bottom but the last")
        self.host_bottoms = [len(shapes) - 1]
        return ()

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        return [(shapes[-1][:1], "float32")]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        return [np.flatnonzero(bottoms[0]).astype(np.float32)]

    def forward(self, call: Call) -> Tops:
        *batches, selector = call.bottoms
        if not selector.ndim or math.prod(selector.shape[1:]) != 1:
            raise ShapeError(f"the last bottom must have one value a row, but is {selector.shape}")
        for x in batches:
            if x.shape[:1] != selector.shape[:1]:
                raise ShapeError(f"the bottom {x.shape} needs the {selector.size} rows of the last")
        return [_rows(x, call.hosted[0]) for x in batches]
