"""What a layer is: it checks its settings, declares its weights and writes its forward in ops.

Errors raised by a layer need not name it: the net adds the file and the layer.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Graph, Tensor

MANY = 1 << 30
Tops = Tensor | Sequence[Tensor | None]


@dataclass(frozen=True)
class Context:
    """What a layer knows of its surroundings."""

    training: bool
    # The layer's own stream, so that one layer's draws never move another's.
    seed: np.random.SeedSequence
    # The definition's folder, where files are sought after the working directory.
    folder: Path | None = None
    # This process's place in data-parallel training.
    rank: int = 0
    world: int = 1


class Weight(NamedTuple):
    shape: Shape
    # A FillerParameter, or a constant.
    filler: Message | float = 0.0
    # False for statistics, which the solver must leave alone.
    learned: bool = True


class Call(ABC):
    """One tracing of a layer's forward."""

    graph: Graph
    bottoms: list[Tensor]
    weights: list[Tensor]
    # The results of a HostLayer's host call.
    hosted: list[Tensor]

    @abstractmethod
    def uniform(self, shape: Shape) -> Tensor:
        """Random numbers in [0, 1), new in each forward."""

    @abstractmethod
    def update_weight(self, index: int, value: Tensor) -> None:
        """Replace a weight, once for each real forward."""

    @abstractmethod
    def state(self, name: str, shape: Shape) -> Tensor:
        """What the last forward gave to `carry`; zeros at first, and when the size changes."""

    @abstractmethod
    def carry(self, name: str, value: Tensor) -> None: ...

    @abstractmethod
    def require(self, good: Tensor, values: Tensor, describe: Callable[[float], str]) -> None:
        """Raise a DataError after the pass, describing one of `values` for which `good` is 0."""


class Layer(ABC):
    # The least and the most that the layer takes.
    bottom_count: ClassVar[tuple[int, int]] = (1, 1)
    top_count: ClassVar[tuple[int, int]] = (1, 1)
    # The default loss_weight of the first top. A loss with no top gets a nameless one.
    loss_weight: ClassVar[float] = 0.0
    # Bottoms from this one on, such as labels, never get a gradient.
    differentiable_bottoms: ClassVar[int] = MANY
    # Whether the tops are the first bottom's data under another name or shape.
    shares_data: ClassVar[bool] = False
    # Those of the fields that formats/caffe/extensions.py refuses which this layer implements.
    fork_fields: ClassVar[tuple[str, ...]] = ()
    # Whether a forward leaves something behind on the host, so that callers must take turns.
    has_side_effects = False

    def __init__(self, definition: Message, context: Context) -> None:
        self.definition = definition
        self.context = context
        self.name: str = definition.name

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        """Check the settings, once, against the bottoms' first shapes, and declare weights."""
        return ()

    @abstractmethod
    def forward(self, call: Call) -> Tops:
        """The tops, for bottoms of any shape. Traced again for each; must not change `self`.

        A top of None keeps what its blob holds, which starts as `initial_top`.
        """

    def initial_top(self, index: int) -> tuple[Shape, float]:
        """The shape and constant value of a top that `forward` leaves alone."""
        raise NotImplementedError


class HostLayer(Layer):
    """A layer whose forward begins with a call on the host: to read data, or to select from it.

    The call happens once for each real forward. Its results may change shape from call to
    call, and reach `forward` as `call.hosted`.
    """

    # The bottoms that the call reads. Reading any ends a segment of the plan.
    host_bottoms: Sequence[int] = ()
    # Whether a top changes shape on most calls. Later layers then get a segment of their own.
    shapes_vary: ClassVar[bool] = False

    @abstractmethod
    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        """The shape and type of each result, to size the net before any call."""

    @abstractmethod
    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        """Do the host's part, giving arrays of float32 or uint8.

        `bottoms` are only to be read, and only during the call.
        """

    def position(self) -> Any:
        """JSON from which `seek` continues exactly, or None if there is nothing to save."""
        return None

    def seek(self, position: Any) -> None:
        raise NotImplementedError


class BlobLayer(Layer):
    """A layer that works on blobs themselves, as pycaffe's Python layers do."""

    bottom_count = top_count = (0, MANY)
    has_side_effects = True

    @abstractmethod
    def attach(
        self, bottoms: list[Any], tops: list[Any], weights: list[Any], new_blob: Callable[..., Any]
    ) -> None:
        """Set up on these blobs. Weights are made by `new_blob(shape)` and appended."""

    @abstractmethod
    def reshape_blobs(self) -> None: ...

    @abstractmethod
    def forward_blobs(self) -> None: ...

    @abstractmethod
    def backward_blobs(self, propagate_down: list[bool]) -> None: ...

    def forward(self, call: Call) -> Tops:
        raise TypeError("a layer that works on blobs is not traced")


REGISTRY: dict[str, type[Layer]] = {}
# Types that a custom layer may take over, since users had these names before recaffe did.
REPLACEABLE: set[str] = set()
_LayerClass = TypeVar("_LayerClass", bound=type[Layer])


def register(*type_names: str, replaceable: bool = False) -> Callable[[_LayerClass], _LayerClass]:
    def add(layer_class: _LayerClass) -> _LayerClass:
        REGISTRY.update(dict.fromkeys(type_names, layer_class))
        REPLACEABLE.update(type_names if replaceable else ())
        return layer_class

    return add


def canonical_axis(axis: int, shape: Shape, field: str = "axis") -> int:
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(f"{field} is {axis}, but the bottom {shape} has {len(shape)} axes")
    return axis % len(shape)
