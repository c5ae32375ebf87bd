"""What an importer gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from recaffe.dnn.layer import Layer
from recaffe.dnn.weights import Weights
from recaffe.formats.caffe.schema import Message
from recaffe.formats.model_file import ModelFile
from recaffe.graph.ops import Shape
from recaffe.net.wiring.build import LayerFactory


@dataclass
class Imported:
    """No layer of the file's definition works in place, and no two have one name."""

    file: ModelFile
    weights: Weights
    layers: list[Layer] = field(default_factory=list)

    def add(self, name: str, kind: str, definition: Message) -> Layer:
        bottoms, tops = list(definition.bottom), list(definition.top)
        self.layers.append(Layer(name, kind, definition, bottoms, tops, self.weights))
        return self.layers[-1]

    def inputs(self) -> dict[str, Shape | None]:
        """The shapes that the definition gives, if it does."""
        found: dict[str, Shape | None] = {}
        for layer in self.file.definition.layer:
            for index, top in enumerate(layer.top if layer.type == "Input" else ()):
                shapes = layer.input_param.shape
                found[top] = tuple(shapes[index % len(shapes)].dim) if shapes else None
        return found

    def outputs(self) -> list[Layer]:
        """The layers whose results no other reads."""
        read = {name for layer in self.file.definition.layer for name in layer.bottom}
        ends = [
            each for each in self.layers if each.type == "Silence" or read.isdisjoint(each.tops)
        ]
        heads = {each.bottoms[0] for each in ends if each.region}
        return [each for each in ends if each.region or heads.isdisjoint(each.tops)]

    def own_types(self) -> Mapping[str, LayerFactory]:
        """What makes the engine's layers, for the types that may not be Caffe's."""
        return {}
