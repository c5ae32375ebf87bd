"""Combining bottoms of one shape, element by element."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.layers.base import MANY, Call, Layer, Tops, Weight, register


@register("Eltwise")
class Eltwise(Layer):
    """The product, maximum or sum of the bottoms; in a sum, each times its `coeff`."""

    bottom_count = (2, MANY)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.eltwise_param
        if settings.coeff and len(settings.coeff) != len(shapes):
            raise DefinitionError(f"give one coeff for each of the {len(shapes)} bottoms, or none")
        if settings.coeff and settings.operation == settings.PROD:
            raise DefinitionError("coeff is for SUM; remove it from PROD")
        return ()

    def forward(self, call: Call) -> Tops:
        settings, bottoms = self.definition.eltwise_param, call.bottoms
        if any(x.shape != bottoms[0].shape for x in bottoms):
            shapes = " and ".join(str(x.shape) for x in bottoms)
            raise ShapeError(f"the bottoms must have one shape, but are {shapes}")
        if settings.operation == settings.MAX:
            # At a tie Caffe's second bottom beats the first, and both beat later ones.
            return functools.reduce(fn.maximum, [bottoms[1], bottoms[0], *bottoms[2:]])
        if settings.operation == settings.PROD:
            return functools.reduce(operator.mul, bottoms)
        if settings.coeff:
            bottoms = [x * coeff for x, coeff in zip(bottoms, settings.coeff, strict=True)]
        return sum(bottoms[1:], bottoms[0])
