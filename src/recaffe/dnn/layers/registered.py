"""Layers that a script writes in NumPy, as for `cv2.dnn_registerLayer`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.dnn.layers.base import OpenCvLayer
from recaffe.dnn.opencv import replaced
from recaffe.errors import ShapeError
from recaffe.graph.ops import Shape
from recaffe.layers.base import MANY, Call, HostLayer, Tops, Weight

# By type. The last one counts. As in OpenCV, they belong to the process.
CLASSES: dict[str, list[Callable[..., Any]]] = defaultdict(list)


def registerLayer(type: str, layerClass: Callable[..., Any]) -> None:
    """Compute layers of this type with `layerClass(params, blobs)`, in nets that have yet to run.

    The object has `getMemoryShapes(shapes)` and `forward(arrays)`, each from a list to a list.
    """
    if not callable(layerClass):
        raise TypeError("class must be callable")
    CLASSES[type].append(layerClass)
    if theirs := replaced.get("dnn_registerLayer"):
        theirs(type, layerClass)


def unregisterLayer(type: str) -> None:
    """Undo the last `registerLayer` of this type."""
    if CLASSES[type]:
        CLASSES[type].pop()
        if theirs := replaced.get("dnn_unregisterLayer"):
            theirs(type)


class Registered(OpenCvLayer, HostLayer):
    bottom_count = (1, MANY)
    top_count = (1, MANY)
    differentiable_bottoms = 0

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        blobs = tuple(blob.copy() for blob in self.blobs)
        self._instance = CLASSES[self.definition.type][-1](dict(self.params), blobs)
        self.host_bottoms = range(len(shapes))
        self._bottom_shapes: list[Shape] | None = None
        return ()

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        # Classes keep what they work out here for `forward`, so it is asked at every change.
        if list(shapes) != self._bottom_shapes:
            self._bottom_shapes = None
            answer = self._instance.getMemoryShapes(list(shapes))
            self._top_shapes = [tuple(map(int, shape)) for shape in answer]
            if len(self._top_shapes) < len(self.definition.top):
                raise ShapeError(f"getMemoryShapes must give a shape for each top, not {answer}")
            self._bottom_shapes = list(shapes)
        return [(shape, "float32") for shape in self._top_shapes]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        self.expected_results([bottom.shape for bottom in bottoms])
        answer = self._instance.forward(tuple(bottom.copy() for bottom in bottoms))
        tops = [np.asarray(top, np.float32, order="C") for top in answer]
        if (shapes := [top.shape for top in tops]) != self._top_shapes:
            raise ShapeError(f"forward gave {shapes}, but getMemoryShapes {self._top_shapes}")
        return tops

    def forward(self, call: Call) -> Tops:
        return call.hosted[: len(self.definition.top)]
