"""Layers that users write as one function of tensors."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from recaffe.errors import DefinitionError, ShapeError, UsageError
from recaffe.formats.caffe.custom_blocks import squashed
from recaffe.formats.caffe.prototxt import to_text
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Graph, Tensor
from recaffe.layers import layer_types
from recaffe.layers.base import MANY, REPLACEABLE, Call, Layer, Tops, Weight
from recaffe.layers.settings import Settings

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass
class Tracing:
    """One run of a layer's function. The first has no `call`, and only finds the weights."""

    graph: Graph
    call: Call | None = None
    weights: list[Weight] = field(default_factory=list)

    def weight(self, weight: Weight) -> Tensor:
        index = len(self.weights)
        self.weights.append(weight)
        if self.call is None:
            return self.graph.input(weight.shape)
        made = [tensor.shape for tensor in self.call.weights]
        if made[index : index + 1] != [weight.shape]:
            raise ShapeError(
                f"for these bottoms weight {index} would be {weight.shape}, but the layer was "
                f"made with {made}"
            )
        return self.call.weights[index]

    def uniform(self, shape: Shape) -> Tensor:
        return self.call.uniform(shape) if self.call else self.graph.input(shape)


_tracing: ContextVar[Tracing] = ContextVar("tracing")


def tracing() -> Tracing:
    if (current := _tracing.get(None)) is None:
        raise UsageError("this op works only inside a function that @recaffe.layer decorates")
    return current


class Custom(Layer):
    """A user's layer, whose tops are `function(*bottoms, **settings)`."""

    top_count = (1, MANY)
    function: ClassVar[Callable[..., Any]]
    settings: ClassVar[Settings]
    takes_phase: ClassVar[bool]

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        definition = self.definition
        # A fork's layer that recaffe lacks may have a block that the schema does know.
        blocks = [
            to_text(value)
            for known, value in definition.ListFields()
            if known.message_type and squashed(known.name) == squashed(definition.type)
        ]
        self._keywords = self.settings.read(" ".join([definition.custom_param, *blocks]))
        if self.takes_phase:
            self._keywords["training"] = self.context.training
        first = Tracing(Graph())
        self._trace(first, [first.graph.input(shape) for shape in shapes])
        return first.weights

    def forward(self, call: Call) -> Tops:
        return self._trace(Tracing(call.graph, call), call.bottoms)

    def _trace(self, current: Tracing, bottoms: Sequence[Tensor]) -> Sequence[Tensor]:
        token = _tracing.set(current)
        current.graph.compares_elements = True
        try:
            result = type(self).function(*bottoms, **self._keywords)
        finally:
            current.graph.compares_elements = False
            _tracing.reset(token)
        tops = result if isinstance(result, tuple | list) else [result]
        wanted = max(len(self.definition.top), 1)
        if len(tops) != wanted or not all(isinstance(top, Tensor) for top in tops):
            raise DefinitionError(
                f"it has {wanted} top(s), each needing a tensor, but its function returned "
                f"{result!r}"
            )
        if self.loss_weight and tops[0].size == 1:
            return [tops[0].reshape(()), *tops[1:]]
        return tops


def layer(type_name: str, *, loss: bool = False) -> Callable[[_Function], _Function]:
    """Make a function of `recaffe.ops` the layer type `type_name`, backward included.

    Its positional arguments are the bottoms, and it returns the top, or a tuple of tops. Its
    keyword-only arguments are the layer's settings, but for `training`, which gives the phase.
    The first top of a `loss` has a loss_weight of 1.
    """
    if not (isinstance(type_name, str) and re.fullmatch(r"[A-Za-z]\w*", type_name, re.ASCII)):
        raise UsageError('name the type with letters and digits, as in @recaffe.layer("Mish")')

    def register(function: _Function) -> _Function:
        types = layer_types()
        if type_name not in REPLACEABLE and not issubclass(types.get(type_name, Custom), Custom):
            raise UsageError(f"{type_name} is one of recaffe's own layers; choose another name")
        arguments = list(inspect.signature(function).parameters.values())
        bottoms = [a for a in arguments if a.kind <= a.POSITIONAL_OR_KEYWORD]
        takes_any = any(a.kind == a.VAR_POSITIONAL for a in arguments)
        keywords = {a.name: a for a in arguments if a.kind == a.KEYWORD_ONLY}
        if odd := [a.name for a in bottoms if a.default not in (a.empty, None)]:
            raise UsageError(f"{function.__name__}: put * before {odd[0]} to make it a setting")
        takes_phase = keywords.pop("training", None) is not None
        block = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", type_name).lower() + "_param"
        least = sum(a.default is a.empty for a in bottoms)
        attributes = {
            "__doc__": function.__doc__,
            "function": staticmethod(function),
            "settings": Settings(block, function, [*keywords.values()]),
            "takes_phase": takes_phase,
            "bottom_count": (least, MANY if takes_any else len(bottoms)),
            "loss_weight": float(loss),
        }
        types[type_name] = type(type_name, (Custom,), attributes)
        return function

    return register
