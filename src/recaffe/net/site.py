"""A layer in its place in a net."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from recaffe.errors import RecaffeError, ShapeError
from recaffe.graph.tensor import ShapeMismatch
from recaffe.layers.base import Layer
from recaffe.net.blob import Blob
from recaffe.net.cell import Cell


class Fault(NamedTuple):
    """A check made on the device. The cell holds minus infinity, or else a value that failed."""

    cell: Cell
    error: Callable[[float], RecaffeError]


@dataclass(eq=False)
class Site:
    index: int
    layer: Layer
    # How messages name it: the file and the layer.
    place: str
    bottoms: list[Blob]
    tops: list[Blob]
    weights: list[Blob] = field(default_factory=list)
    loss_weights: list[float] = field(default_factory=list)
    # Whether the tops are on the bottom's cell, and so are never written.
    aliases_bottom: bool = False
    # Tops that the forward leaves alone.
    held_tops: list[Blob] = field(default_factory=list)

    needs_backward: bool = False
    # False for statistics, which never get a gradient.
    learned: list[bool] = field(default_factory=list)
    bottom_gradients: list[bool] = field(default_factory=list)
    weight_gradients: list[bool] = field(default_factory=list)

    # The results of the host call.
    feeds: list[Cell] = field(default_factory=list)
    states: dict[str, Cell] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    # Nameless values that backward needs, by their place among the layer's traced values.
    saved: dict[int, Cell] = field(default_factory=dict)
    draws_random: bool = False

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def written_tops(self) -> list[Blob]:
        return [] if self.aliases_bottom else [t for t in self.tops if t not in self.held_tops]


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
