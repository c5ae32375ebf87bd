"""What an importer gives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from recaffe.dnn.layer import Layer
from recaffe.dnn.weights import Weights
from recaffe.formats.caffe.schema import Message
from recaffe.formats.model_file import ModelFile
from recaffe.graph.ops import Shape
from recaffe.net.wiring.build import LayerFactory


@dataclass
class Imported:
    """A model as OpenCV lists it.

    No layer of its definition works in place, and no two have one name.
    """

    file: ModelFile
    weights: Weights
    layers: list[Layer] = field(default_factory=list)
    # OpenCV 4's arrays have two axes or more, so its vectors are columns.
    has_vectors: ClassVar[bool] = False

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

    def suits(self, shapes: Mapping[str, Shape]) -> bool:
        """Whether the layers can take inputs of these shapes, as all but some of ONNX's can."""
        return all(
            shapes[name][axis : axis + 1] == (size,)
            for name, sizes in self.file.fixed_sizes.items()
            if name in shapes
            for axis, size in sizes.items()
        )

    def for_shapes(self, shapes: Mapping[str, Shape]) -> Imported:
        """This, or another that suits them."""
        return self

    def own_types(self) -> Mapping[str, LayerFactory]:
        """What makes the engine's layers, for the types that may not be Caffe's."""
        return {}


class Names:
    """Gives layers and blobs OpenCV's names.

    It numbers the layers that repeat a name, and a layer's result outlives the next one.
    """

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()
        self._latest: dict[str, str] = {}

    def layer(self, name: str) -> str:
        self._seen[name] += 1
        return name if self._seen[name] == 1 else self.layer(f"{name}_{self._seen[name] - 1}")

    def blob(self, name: str) -> str:
        """The blob that holds the latest value of this name."""
        return self._latest.get(name, name)

    def undo_in_place(self, layer: Message) -> None:
        rewritten = set(layer.bottom).intersection(layer.top)
        layer.bottom[:] = map(self.blob, list(layer.bottom))
        self._latest.update({name: f"{name} after {layer.name}" for name in rewritten})
        layer.top[:] = [self._latest[name] if name in rewritten else name for name in layer.top]
