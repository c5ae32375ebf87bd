"""A net with OpenCV's methods."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe import backends
from recaffe.dnn.blobs import scalar
from recaffe.errors import UsageError
from recaffe.net.blobs.blob import Blob
from recaffe.runtime.context import ExecutionContext
from recaffe.vision.normalize import normalize

logger = logging.getLogger(__name__)

DNN_BACKEND_DEFAULT = 0
DNN_BACKEND_INFERENCE_ENGINE = 2
DNN_BACKEND_OPENCV = 3
DNN_BACKEND_CUDA = 5
DNN_TARGET_CPU = 0
DNN_TARGET_OPENCL = 1
DNN_TARGET_OPENCL_FP16 = 2
DNN_TARGET_CUDA = 6
DNN_TARGET_CUDA_FP16 = 7
_GPU_KINDS = {
    DNN_TARGET_OPENCL: "opencl",
    DNN_TARGET_OPENCL_FP16: "opencl",
    DNN_TARGET_CUDA: "cuda",
    DNN_TARGET_CUDA_FP16: "cuda",
}

Array = NDArray[np.float32]


@dataclass
class Layer:
    """A layer as OpenCV lists it."""

    name: str
    type: str
    # The engine's blob that holds its result, and what makes OpenCV's form of that.
    blob: str
    postprocess: Callable[[Array, Sequence[int]], Array] | None = None
    weights: Sequence[Blob] = field(default=(), repr=False)
    top_names: Sequence[str] = ()

    @property
    def blobs(self) -> tuple[Array, ...]:
        """Copies of the weights. Assigning some replaces the first ones."""
        return tuple(weight.read() for weight in self.weights)

    @blobs.setter
    def blobs(self, arrays: Sequence[ArrayLike]) -> None:
        self.assign(arrays)

    def assign(self, arrays: Sequence[ArrayLike], first: int = 0) -> None:
        """Replace the weights from number `first` on. If one array does not fit, none is taken."""
        weights = self.weights[first : first + len(arrays)]
        if [np.size(array) for array in arrays] != [weight.count for weight in weights]:
            raise UsageError(
                f"layer {self.name!r} has weights of {[w.shape for w in self.weights]}, not of "
                f"{[np.shape(array) for array in arrays]}"
            )
        for weight, array in zip(weights, arrays, strict=True):
            weight.assign(np.array(array, np.float32))

    def outputNameToIndex(self, outputName: str) -> int:
        return self.top_names.index(outputName) if outputName in self.top_names else -1


class Net:
    """Made by the `readNet` functions. Layers are numbered from 1, and results are copies."""

    def __init__(
        self, context: ExecutionContext, layers: Sequence[Layer], outputs: Sequence[str]
    ) -> None:
        # A script may change this net's weights and its device, so the context is not shared.
        self._context, self._net = context, context.net
        self._layers, self._outputs, net = list(layers), tuple(outputs), context.net
        self._by_name = {layer.name: layer for layer in layers}
        writers = {top.name: wired for wired in net.layers for top in wired.tops}
        for layer in layers:
            writer = writers[layer.blob]
            layer.weights = () if layer.type in ("Region", "Silence") else writer.weights
        # (width, height), as the definition has it.
        self.input_size = net.blobs[net.inputs[0]].shape[:1:-1] if net.inputs else ()
        self._has_input = False
        self._nanoseconds = 0

    def empty(self) -> bool:
        return not self._layers

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._layers)

    def getLayerId(self, layer: str) -> int:
        return self.getLayerNames().index(layer) + 1 if layer in self._by_name else -1

    def getLayer(self, layerId: int | str) -> Layer:
        if isinstance(layerId, str) and layerId in self._by_name:
            return self._by_name[layerId]
        if layerId in (0, "_input"):
            return Layer("_input", "", "", top_names=self._net.inputs)
        if not isinstance(layerId, str) and 1 <= layerId <= len(self._layers):
            return self._layers[layerId - 1]
        raise UsageError(f"{self._net.origin} has no layer {layerId!r}; see getLayerNames()")

    def getParam(self, layer: int | str, numParam: int = 0) -> Array:
        weight = self._owner(layer, numParam).weights[numParam]
        return weight.read()

    def setParam(self, layer: int | str, numParam: int, blob: ArrayLike) -> None:
        self._owner(layer, numParam).assign([blob], numParam)

    def _owner(self, layer: int | str, number: int) -> Layer:
        found = self.getLayer(layer)
        if not 0 <= number < (count := len(found.weights)):
            raise UsageError(f"layer {layer!r} has {count} weight(s), so no number {number}")
        return found

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return self._outputs

    def getUnconnectedOutLayers(self) -> NDArray[np.int32]:
        return np.array([self.getLayerId(name) for name in self._outputs], np.int32)

    def getPerfProfile(self) -> tuple[int, NDArray[np.float64]]:
        """The last forward's nanoseconds. Layers are fused, so their own times are NaN."""
        return self._nanoseconds, np.full(len(self._layers), np.nan)

    def setPreferableBackend(self, backendId: int) -> None:
        """Accepted; the target alone chooses the device."""

    def setPreferableTarget(self, targetId: int) -> None:
        """The first GPU of that kind, in float32, or else the CPU."""
        kind = _GPU_KINDS.get(targetId)
        names = [name for name in backends.gpu_names() if name.startswith(kind)] if kind else []
        if targetId != DNN_TARGET_CPU and not names:
            logger.warning("There is no device for target %d; using the CPU.", targetId)
        self._net.move_to(names[0] if names else "cpu")

    def setInput(
        self,
        blob: ArrayLike,
        name: str = "",
        scalefactor: float = 1.0,
        mean: ArrayLike | None = None,
    ) -> None:
        """The input of this name, or the first, becomes (blob - mean) * scalefactor."""
        net, values = self._net, np.asarray(blob, np.float32, order="C")
        if not net.inputs or (name and name not in net.inputs):
            raise UsageError(f"{net.origin} has no input {name!r}; its inputs are {net.inputs}")
        offsets = None
        if mean is not None and any(means := scalar(mean)):
            if values.ndim != 4 or values.shape[1] > 4:
                raise UsageError(f"a mean is for images of up to 4 channels, not {values.shape}")
            offsets = np.array(means[: values.shape[1]], np.float32)[:, None, None]
        if offsets is not None or scalefactor != 1:
            values = normalize(values, offsets, np.float32(scalefactor))
        self._context.send({name or net.inputs[0]: values})
        self._has_input = True

    def forward(
        self,
        outputName: str | Sequence[str] | None = None,
        outBlobNames: Sequence[str] | None = None,
    ) -> Any:
        """The result of a layer, by default the last. For a list of names, a tuple of results."""
        net, started = self._net, time.perf_counter_ns()
        if not self._has_input:
            raise UsageError(f"{net.origin}: call setInput before forward")
        wanted = outBlobNames if outBlobNames is not None else outputName
        if wanted is None or isinstance(wanted, str):
            return self.forward([wanted or self._layers[-1].name])[0]
        layers = [self.getLayer(name) for name in wanted]
        blobs = self._context.compute(layer.blob for layer in layers)
        shape = net.blobs[net.inputs[0]].shape
        results = [
            layer.postprocess(blobs[layer.blob], shape) if layer.postprocess else blobs[layer.blob]
            for layer in layers
        ]
        self._nanoseconds = time.perf_counter_ns() - started
        return tuple(results)
