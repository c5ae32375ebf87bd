"""A layer in its place in a net."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from recaffe.errors import RecaffeError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph.tensor import ShapeMismatch
from recaffe.layers.base import Layer
from recaffe.net.blobs.blob import Blob
from recaffe.net.blobs.synced_memory import SyncedMemory


class Fault(NamedTuple):
    """A check made on the device. The memory holds minus infinity, or else a value that failed."""

    memory: SyncedMemory
    error: Callable[[float], RecaffeError]


@dataclass(eq=False)
class WiredLayer:
    """A layer with its blobs, as Caffe's Net keeps them in bottom_vecs, top_vecs and params."""

    index: int
    layer: Layer
    # How messages name it: the file and the layer.
    place: str
    bottoms: list[Blob]
    tops: list[Blob]
    weights: list[Blob] = field(default_factory=list)
    loss_weights: list[float] = field(default_factory=list)
    # Whether the tops are on the bottom's memory, and so are never written.
    aliases_bottom: bool = False
    # Tops that the forward leaves alone.
    held_tops: list[Blob] = field(default_factory=list)

    needs_backward: bool = False
    # False for statistics, which never get a gradient.
    learned: list[bool] = field(default_factory=list)
    bottom_gradients: list[bool] = field(default_factory=list)
    weight_gradients: list[bool] = field(default_factory=list)

    # The results of the host call.
    feeds: list[SyncedMemory] = field(default_factory=list)
    states: dict[str, SyncedMemory] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    # Nameless values that backward needs, by their place among the layer's traced values.
    saved: dict[int, SyncedMemory] = field(default_factory=dict)
    draws_random: bool = False
    updates_weights: bool = False

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def definition(self) -> Message:
        return self.layer.definition

    @property
    def is_stateful(self) -> bool:
        """Whether one forward can affect the next. A user's Python layer is taken to."""
        remembers = bool(self.states) or self.draws_random or self.updates_weights
        return remembers or self.layer.has_side_effects

    @property
    def written_tops(self) -> list[Blob]:
        return [] if self.aliases_bottom else [t for t in self.tops if t not in self.held_tops]


def losses_of(layers: Sequence[WiredLayer]) -> list[Blob]:
    """The tops that have a loss weight."""
    return [
        top
        for wired in layers
        for top, weight in zip(wired.tops, wired.loss_weights, strict=True)
        if weight
    ]


class errors_at:
    """A context that puts `place` before the message of any error of ours."""

    __slots__ = ("_place",)

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ShapeMismatch):
            raise ShapeError(f"{self._place}: {error}") from None
        if isinstance(error, RecaffeError) and not str(error).startswith(self._place):
            error.args = (f"{self._place}: {error}",)
