"""Python layers: a user's class, working on blobs with NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any

from recaffe.errors import DefinitionError, UsageError
from recaffe.formats.caffe.schema import Message
from recaffe.layers.base import BlobLayer, register
from recaffe.layers.providers import import_beside


class Phase(IntEnum):
    """0 or 1, as in Caffe. As text it is its name, which py-faster-rcnn's layers count on."""

    TRAIN = 0
    TEST = 1

    def __str__(self) -> str:
        return self.name


class BlobVec(list[Any]):
    """A layer's weights."""

    def __init__(self, blobs: Iterable[Any] = ()) -> None:
        super().__init__(blobs)
        self.new_blob: Callable[..., Any] | None = None

    def add_blob(self, *shape: int) -> None:
        """Add a weight of zeros."""
        if self.new_blob is None:
            raise UsageError("weights can be added only by a Python layer, in its setup")
        self.append(self.new_blob(()))
        self[-1].reshape(*shape)


class Layer:
    """The base of Python layers. `bottom` and `top` are lists of blobs."""

    type = "Python"
    blobs: BlobVec
    param_str: str
    phase: int

    def __init__(self, definition: Message | None = None) -> None:
        self.blobs = BlobVec()

    def setup(self, bottom: Sequence[Any], top: Sequence[Any]) -> None:
        """Called once. Read `param_str` and add weights here."""

    def reshape(self, bottom: Sequence[Any], top: Sequence[Any]) -> None:
        """Called after `setup` and before every `forward`, to give the tops their shapes."""


@register("Python")
class Python(BlobLayer):
    """Whatever the class `python_param.layer` of `python_param.module` computes."""

    def attach(
        self, bottoms: list[Any], tops: list[Any], weights: list[Any], new_blob: Callable[..., Any]
    ) -> None:
        self._bottoms, self._tops = list(bottoms), list(tops)
        self.instance = layer = self._find_class()(self.definition)
        # Older forks, py-faster-rcnn among them, spell it with the underscore.
        layer.param_str = layer.param_str_ = self.definition.python_param.param_str
        layer.phase = Phase(self.definition.phase)
        layer.blobs = BlobVec()

        def new_weight(shape: Sequence[int]) -> Any:
            weights.append(new_blob(shape))
            return weights[-1]

        layer.blobs.new_blob = new_weight
        layer.setup(self._bottoms, self._tops)
        layer.blobs.new_blob = None

    def reshape_blobs(self) -> None:
        self.instance.reshape(self._bottoms, self._tops)

    def forward_blobs(self) -> None:
        self._method("forward")(self._bottoms, self._tops)

    def backward_blobs(self, propagate_down: list[bool]) -> None:
        self._method("backward")(self._tops, propagate_down, self._bottoms)

    def _method(self, name: str) -> Any:
        if not hasattr(self.instance, name):
            raise DefinitionError(f"class {type(self.instance).__name__} has no {name} method")
        return getattr(self.instance, name)

    def _find_class(self) -> Any:
        settings = self.definition.python_param
        if not settings.module or not settings.layer:
            raise DefinitionError('give python_param { module: "file_name" layer: "ClassName" }')
        module = import_beside(settings.module, self.context.folder)
        found = getattr(module, settings.layer, None)
        if not (isinstance(found, type) and issubclass(found, Layer)):
            raise DefinitionError(
                f"module {settings.module!r} has no subclass of caffe.Layer called "
                f"{settings.layer!r}"
            )
        return found
