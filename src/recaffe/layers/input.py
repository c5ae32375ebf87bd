"""Layers whose tops come from the user, or from nowhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import pb
from recaffe.graph.ops import Shape
from recaffe.layers.base import MANY, Call, Layer, Tops, Weight, register
from recaffe.layers.fillers import check_filler, fill_in_graph


def _for_each_top(values: Sequence[Any], tops: int, field: str) -> list[Any]:
    if len(values) not in (1, tops):
        raise DefinitionError(
            f"{field} is given {len(values)} times; give it once, or once for each of the "
            f"{tops} top(s)"
        )
    return list(values) * (tops // len(values))


@register("Input")
class Input(Layer):
    """Tops that hold whatever the user writes into them."""

    bottom_count = (0, 0)
    top_count = (1, MANY)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        given = [tuple(shape.dim) for shape in self.definition.input_param.shape]
        self._shapes = _for_each_top(given or [(0,)], len(self.definition.top), "shape")
        return ()

    def forward(self, call: Call) -> Tops:
        return [None] * len(self._shapes)

    def initial_top(self, index: int) -> tuple[Shape, float]:
        return self._shapes[index], 0.0


@register("DummyData")
class DummyData(Layer):
    """Tops made by fillers: constants once, so that edits survive, and the others each forward."""

    bottom_count = (0, 0)
    top_count = (1, MANY)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings, tops = self.definition.dummy_data_param, len(self.definition.top)
        legacy = {name: getattr(settings, name) for name in ("num", "channels", "height", "width")}
        if not any(legacy.values()):
            self._shapes = _for_each_top([tuple(s.dim) for s in settings.shape], tops, "shape")
        elif settings.shape:
            raise DefinitionError("give shape, or num, channels, height and width, but not both")
        else:
            columns = [_for_each_top(sizes, tops, name) for name, sizes in legacy.items()]
            self._shapes = list(zip(*columns, strict=True))
        fillers = settings.data_filler or [pb.FillerParameter()]
        self._fillers = _for_each_top(fillers, tops, "data_filler")
        for filler, shape in zip(self._fillers, self._shapes, strict=True):
            check_filler(filler, shape)
        return ()

    def forward(self, call: Call) -> Tops:
        return [
            None if filler.type == "constant" else fill_in_graph(filler, shape, call)
            for filler, shape in zip(self._fillers, self._shapes, strict=True)
        ]

    def initial_top(self, index: int) -> tuple[Shape, float]:
        return self._shapes[index], self._fillers[index].value


@register("Parameter")
class Parameter(Layer):
    """The top is a learned weight of `shape`, at first zeros."""

    bottom_count = (0, 0)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        return [Weight(tuple(self.definition.parameter_param.shape.dim))]

    def forward(self, call: Call) -> Tops:
        return call.weights[0]
