"""A layer in its place in a net."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Put `place` before the message of any error of ours."""
    try:
        yield
    except ShapeMismatch as error:
        raise ShapeError(f"{place}: {error}") from None
    except RecaffeError as error:
        if not str(error).startswith(place):
            error.args = (f"{place}: {error}",)
        raise
