"""A net's weights, which a script may read and replace before there is an engine to take them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.errors import ShapeError, UsageError
from recaffe.formats.caffe.weights import StoredLayer
from recaffe.net.blobs.blob import Blob
from recaffe.net.net import Net

Array = NDArray[np.float32]
# An engine layer's name, and which of its weights.
Slot = tuple[str, int]

# What stands in for the last weight of a layer that has the others.
_LAST_WEIGHTS = {
    "BatchNorm": 1,
    "Convolution": 0,
    "Deconvolution": 0,
    "InnerProduct": 0,
    "Scale": 0,
}


class Weights:
    """A net's weights, by layer, which scripts may replace.

    As in OpenCV, only the number of values in a weight matters, and not its shape.
    """

    def __init__(self, origin: str = "") -> None:
        # The file that they came from, if any.
        self.origin = origin
        self._arrays: dict[str, dict[int, Array]] = defaultdict(dict)
        self._in_engine: dict[Slot, Blob] = {}

    def take(self, name: str, stored: StoredLayer) -> None:
        positions = stored.positions or range(len(stored.blobs))
        self._arrays[name].update(zip(positions, (b.data for b in stored.blobs), strict=True))

    def of(self, name: str) -> list[Array]:
        """A layer's own arrays, which must not be changed."""
        return [array for _, array in sorted(self._arrays[name].items())]

    def get(self, slot: Slot) -> Array | None:
        return self._arrays[slot[0]].get(slot[1])

    def replace(self, layer: str, slots: Sequence[Slot], values: Sequence[ArrayLike]) -> bool:
        """Replace weights, and return whether any is new to the engine.

        If one array does not fit, none is taken.
        """
        arrays = [np.array(value, np.float32) for value in values]
        for slot, array in zip(slots, arrays, strict=True):
            if slot in self._in_engine and self._in_engine[slot].count != array.size:
                raise UsageError(
                    f"layer {layer!r} has weights of {[a.shape for a in self.of(slots[0][0])]}, "
                    f"not of {[array.shape for array in arrays]}"
                )
        for (name, index), array in zip(slots, arrays, strict=True):
            self._arrays[name][index] = array
            if (name, index) in self._in_engine:
                self._in_engine[name, index].assign(array)
        return any(slot not in self._in_engine for slot in slots)

    def load_into(self, net: Net) -> None:
        self._in_engine, loaded = {}, set()
        for wired in net.layers:
            own, count = self._arrays[wired.name], len(wired.weights)
            default = _LAST_WEIGHTS.get(wired.definition.type)
            if own and count and count - 1 not in own and default is not None:
                own[count - 1] = np.full(wired.weights[-1].shape, default, np.float32)
            if count and any(i >= count or own[i].size != wired.weights[i].count for i in own):
                inputs = ", ".join(str(net.blobs[name].shape) for name in net.inputs)
                raise ShapeError(
                    f"{wired.place}: its weights are {[a.shape for a in self.of(wired.name)]}, but "
                    f"for an input of {inputs} it needs {[blob.shape for blob in wired.weights]}; "
                    "check the input's size, and that the two files belong together"
                )
            for index, blob in enumerate(wired.weights):
                if index in own:
                    # In the form that the engine takes over, so that there is only one copy.
                    own[index] = np.require(own[index], np.float32, ["C", "W", "A"])
                    blob.assign(own[index])
                    loaded.add(blob.data_memory)
                    self._in_engine[wired.name, index] = blob
        for wired in net.layers:
            if any(blob.data_memory not in loaded for blob in wired.weights):
                cause = (
                    f"{self.origin} has none for it" if self.origin else "no file of them was given"
                )
                raise UsageError(
                    f"{wired.place}: it needs weights, and {cause}; read the net with its trained "
                    "weights, or set this layer's `blobs`"
                )
