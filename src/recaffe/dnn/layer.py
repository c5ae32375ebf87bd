"""A layer as OpenCV lists it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import ArrayLike

from recaffe.dnn.layers.region import Region
from recaffe.dnn.opencv import catchable
from recaffe.dnn.weights import Array, Slot, Weights
from recaffe.errors import UsageError
from recaffe.formats.caffe.schema import Message, pb


@dataclass(eq=False, repr=False)
class Layer:
    name: str
    type: str
    # The engine's layer that gives its results, and the blobs that it reads and writes.
    definition: Message = field(default_factory=pb.LayerParameter)
    bottoms: Sequence[str] = ()
    tops: Sequence[str] = ()
    weights: Weights = field(default_factory=Weights)
    # Where its weights are, if they are not just those of `definition`.
    slots: Sequence[Slot] | None = None
    # What makes OpenCV's rows of a YOLO head.
    region: Region | None = None
    preferableTarget: int = 0
    # Called when it gains a weight, which may change what it computes.
    on_new_weights: Callable[[], None] = lambda: None

    def __repr__(self) -> str:
        return f"<dnn.Layer {self.name!r} ({self.type})>"

    @property
    def blobs(self) -> tuple[Array, ...]:
        """Copies of the weights. Assigning some replaces the first ones."""
        return tuple(array.copy() for array in self.stored())

    @blobs.setter
    def blobs(self, arrays: Sequence[ArrayLike]) -> None:
        self.assign(arrays)

    def stored(self) -> list[Array]:
        if self.slots is None:
            return self.weights.of(self.definition.name)
        return [array for array in map(self.weights.get, self.slots) if array is not None]

    @catchable
    def assign(self, arrays: Sequence[Any], first: int = 0) -> None:
        """Replace the weights from number `first` on. If one array does not fit, none is taken."""
        end = first + len(arrays)
        slots = (
            [(self.definition.name, i) for i in range(end)] if self.slots is None else self.slots
        )
        if first < 0 or end > len(slots):
            raise UsageError(
                f"layer {self.name!r} has {len(slots)} weight(s), so no number {end - 1}"
            )
        if self.weights.replace(self.name, slots[first:end], arrays):
            self.on_new_weights()

    def outputNameToIndex(self, outputName: str) -> int:
        return self.tops.index(outputName) if outputName in self.tops else -1
