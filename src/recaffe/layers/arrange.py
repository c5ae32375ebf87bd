"""Layers that move elements about without changing them."""

from __future__ import annotations

from recaffe.errors import DefinitionError
from recaffe.graph import functions as fn
from recaffe.layers.base import MANY, Call, Layer, Tops, canonical_axis, register


@register("Split")
class Split(Layer):
    """Each top is the bottom, with a gradient of its own."""

    top_count = (1, MANY)
    shares_data = True

    def forward(self, call: Call) -> Tops:
        return call.bottoms * len(self.definition.top)


@register("Concat")
class Concat(Layer):
    """The bottoms, joined along `axis`."""

    bottom_count = (1, MANY)

    def forward(self, call: Call) -> Tops:
        settings = self.definition.concat_param
        if settings.HasField("axis") and settings.HasField("concat_dim"):
            raise DefinitionError("concat_dim is the old name of axis; give only one of them")
        axis = settings.concat_dim if settings.HasField("concat_dim") else settings.axis
        return fn.concatenate(call.bottoms, canonical_axis(axis, call.bottoms[0].shape))
