"""One ONNX node as its operator's rule sees it, and the table of those rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from recaffe.formats.draft.model import Array, Draft, NoExactForm, Value

_REQUIRED: Any = object()


class Node:
    """An ONNX node, as a rule sees it.

    Each input is a Value, a constant array, a list of those, or None if it was left out.
    """

    def __init__(self, proto: NodeProto, inputs: Sequence[Any], opset: int, learned: bool) -> None:
        self.kind, self.inputs, self.opset = proto.op_type, list(inputs), opset
        self.output_count = len(proto.output)
        # Whether its constants are weights of the source, and so should go on learning.
        self.learned = learned
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        # An attribute that the rule never asks about may change the result, so it is refused.
        self.unread = set(self._attributes)

    @property
    def x(self) -> Value:
        """The first input, which the net computes."""
        if not isinstance(self.inputs[0], Value):
            raise NoExactForm("its first input is constant, and another is not")
        return self.inputs[0]

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(name)
        if name not in self._attributes:
            if default is _REQUIRED:
                raise ValueError(f"its attribute {name} is missing")
            return default
        value = helper.get_attribute_value(self._attributes[name])
        if isinstance(value, TensorProto):
            return numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    def require(self, name: str, *allowed: Any) -> Any:
        """An attribute that must have one of these values, of which the first is its default."""
        if (value := self.attribute(name, allowed[0])) not in allowed:
            raise NoExactForm(f"{name}={value} is not supported")
        return value

    def ignore(self, *names: str) -> None:
        self.unread.difference_update(names)

    def constant(self, index: int, name: str, default: Any = _REQUIRED) -> Any:
        """An input that must be constant. Older opsets have it as the attribute `name`."""
        given = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(given, Value):
            raise NoExactForm(f"its {name} must be constant, but the net computes it")
        value = self.attribute(name, default) if given is None else given
        return None if value is None else np.asarray(value)

    def integers(self, index: int, name: str, default: Any = _REQUIRED) -> list[int]:
        return [int(value) for value in self.constant(index, name, default).reshape(-1)]

    def axis(self, default: Any = _REQUIRED) -> int:
        return canonical(self.attribute("axis", default), self.x.ndim)


def canonical(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return axis % rank


Result: TypeAlias = Value | Array | Sequence[Any]
Rule: TypeAlias = Callable[[Draft, Node], Result]
OPERATORS: dict[str, Rule] = {}


def operator(*kinds: str) -> Callable[[Rule], Rule]:
    """Enter the rule that writes these operators' layers, and returns their output or outputs."""

    def enter(rule: Rule) -> Rule:
        OPERATORS.update(dict.fromkeys(kinds, rule))
        return rule

    return enter
