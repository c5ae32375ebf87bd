"""The half of OpenCV's `Net` that tells what is in it, without running it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.backends.base import Options
from recaffe.dnn.flops import count_flops
from recaffe.dnn.importers.base import Imported
from recaffe.dnn.layer import Layer
from recaffe.dnn.opencv import catchable_methods
from recaffe.dnn.weights import Array, Weights
from recaffe.errors import UsageError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.caffe.drawing import draw_net
from recaffe.formats.caffe.schema import pb
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ModelFile
from recaffe.graph.ops import Shape
from recaffe.net.net import Net as Engine
from recaffe.runtime.nets import open_net, with_shapes

# The shapes of a layer's inputs, and of its outputs.
_Shapes = tuple[list[Shape], list[Shape]]


@catchable_methods
class Description:
    """The part of `Net` that answers questions about its layers.

    Layers are numbered from 1. Number 0 stands for the inputs.
    """

    def __init__(self, imported: Imported | None = None) -> None:
        imported = imported or Imported(ModelFile("the net", pb.NetParameter()), Weights())
        self._origin, self._declared = imported.file.origin, imported.inputs()
        # What `setInputsNames` calls the inputs, and what the definition does.
        self._inputs = {name: name for name in self._declared}
        self._describe(imported)

    def _describe(self, imported: Imported) -> None:
        self._imported = imported
        self._layers = [Layer("_input", "", tops=list(self._inputs), slots=()), *imported.layers]
        self._ids = {layer.name: number for number, layer in enumerate(self._layers)}
        self._outputs = tuple(layer.name for layer in imported.outputs())

    @property
    def input_size(self) -> Shape:
        """The first input's (width, height) in the definition, or else ()."""
        shape = next(iter(self._declared.values()), None) or ()
        return shape[:1:-1] if len(shape) == 4 else ()

    def empty(self) -> bool:
        return not self._imported.layers

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._imported.layers)

    def getLayerId(self, layer: str) -> int:
        return self._ids.get(layer, -1)

    def getLayer(self, layerId: Any = None, layerName: str | None = None) -> Layer:
        wanted = layerId if layerName is None else layerName
        # OpenCV's older versions gave numbers as arrays of one, and scripts still wrap them so.
        number = self._ids.get(wanted, -1) if isinstance(wanted, str) else np.ravel(wanted)[0]
        if number not in range(len(self._layers)):
            raise UsageError(f"{self._origin} has no layer {wanted!r}; see getLayerNames()")
        return self._layers[int(number)]

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({layer.type or "__NetInputLayer__" for layer in self._layers}))

    def getLayersCount(self, layerType: str) -> int:
        return sum((layer.type or "__NetInputLayer__") == layerType for layer in self._layers)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return self._outputs

    def getUnconnectedOutLayers(self) -> NDArray[np.int32]:
        return np.array([self._ids[name] for name in self._outputs], np.int32)

    def getParam(self, layer: Any = None, numParam: int = 0, layerName: str | None = None) -> Array:
        found = self.getLayer(layer, layerName)
        if not 0 <= numParam < len(arrays := found.stored()):
            count = len(arrays)
            raise UsageError(f"layer {found.name!r} has {count} weight(s), so no number {numParam}")
        return arrays[numParam].copy()

    def setParam(
        self,
        layer: Any = None,
        numParam: int = 0,
        blob: ArrayLike = (),
        layerName: str | None = None,
    ) -> None:
        self.getLayer(layer, layerName).assign([blob], numParam)

    def setInputsNames(self, inputBlobNames: Sequence[str]) -> None:
        """Other names for the inputs, in their order."""
        self._inputs = dict(zip(inputBlobNames, self._declared, strict=False))
        self._layers[0].tops = list(self._inputs)

    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        self._declared[self._input(inputName)] = tuple(map(int, shape))

    def getLayersShapes(
        self, netInputShapes: Any = None, netInputShape: Any = None
    ) -> tuple[NDArray[np.int32], Any, Any]:
        """The layers' numbers, and for each the shapes of its inputs and of its outputs."""
        shapes = self._shapes(netInputShapes if netInputShape is None else netInputShape)
        inputs, outputs = (
            tuple(tuple(np.array(shape, np.int32) for shape in own) for own in side)
            for side in zip(*shapes, strict=True)
        )
        return np.arange(len(shapes), dtype=np.int32), inputs, outputs

    def getFLOPS(self, *args: Any, **kwargs: Any) -> int:
        """`([layerId,] netInputShapes)`: the operations of a forward, as OpenCV counts them."""
        return sum(count_flops(layer, *shapes) for layer, shapes in self._chosen(*args, **kwargs))

    def getMemoryConsumption(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """`([layerId,] netInputShapes)`: the bytes of weights, and of results with none fused."""
        chosen = self._chosen(*args, **kwargs)
        weights = sum(array.nbytes for layer, _ in chosen for array in layer.stored())
        return weights, sum(4 * math.prod(shape) for _, (_, tops) in chosen for shape in tops)

    def dump(self) -> str:
        """The net as a graph for Graphviz."""
        return draw_net(self._imported.file.definition, "TB", "raw").decode()

    def dumpToFile(self, path: PathLike) -> None:
        with atomic_file(path) as temporary:
            temporary.write_text(self.dump(), "utf-8")

    def _input(self, name: str) -> str:
        """The definition's name for the input of this name, or for the first."""
        if not self._inputs or (name and name not in self._inputs):
            known = list(self._inputs)
            raise UsageError(f"{self._origin} has no input {name!r}; its inputs are {known}")
        return self._inputs[name] if name else next(iter(self._inputs.values()))

    def _open(
        self, given: Mapping[str, Shape], device: str | None, options: Options | None = None
    ) -> Engine:
        """An engine without weights, for these shapes of inputs and else the definition's."""
        shapes = {}
        for name, declared in self._declared.items():
            if (shape := given.get(name, declared)) is None:
                raise UsageError(
                    f"{self._origin}: input {name!r} has no shape; call setInput on it"
                )
            shapes[name] = shape
        if (suited := self._imported.for_shapes(shapes)) is not self._imported:
            self._describe(suited)
        file = with_shapes(self._imported.file, shapes)
        return open_net(file, device=device, options=options, own_types=self._imported.own_types())

    def _shapes(self, given: Any) -> list[_Shapes]:
        """Each layer's input and output shapes.

        `given` is one shape, or one for each of the first inputs.
        """
        given = [] if given is None else list(given)
        each = [given] if given and np.ndim(given[0]) == 0 else given
        inputs = dict(zip(self._declared, (tuple(map(int, s)) for s in each), strict=False))
        blobs = self._open(inputs, "reference").blobs
        found = [([blobs[name].shape for name in self._declared],) * 2]
        for layer in self._imported.layers:
            bottoms, tops = ([blobs[n].shape for n in side] for side in (layer.bottoms, layer.tops))
            found.append((bottoms, [layer.region.shape(tops[0])] if layer.region else tops))
        return found

    def _chosen(
        self, *args: Any, layerId: Any = None, netInputShape: Any = None, netInputShapes: Any = None
    ) -> list[tuple[Layer, _Shapes]]:
        """One layer or all of them, with their shapes."""
        given = [
            each for each in (layerId, *args, netInputShape, netInputShapes) if each is not None
        ]
        if len(given) not in (1, 2):
            raise UsageError("give the inputs' shapes, after a layer's number for that layer alone")
        shapes = self._shapes(given[-1])
        pairs = list(zip(self._layers, shapes, strict=True))
        return [pair for pair in pairs if len(given) == 1 or pair[0] is self.getLayer(given[0])]
