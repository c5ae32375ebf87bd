"""A custom layer's settings: its function's keyword-only arguments, read as protobuf text."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from recaffe.errors import DefinitionError, UsageError
from recaffe.formats.caffe.prototxt import parse_message

_Field = descriptor_pb2.FieldDescriptorProto
_KINDS = {
    bool: _Field.TYPE_BOOL,
    int: _Field.TYPE_INT64,
    float: _Field.TYPE_DOUBLE,
    str: _Field.TYPE_STRING,
}


class Settings:
    """A custom layer's settings, from its function's keywords.

    Each has the type of its annotation, or else of its default. A tuple repeats.
    """

    def __init__(
        self, block: str, function: Callable[..., Any], arguments: Sequence[inspect.Parameter]
    ) -> None:
        self._block = block
        self._required = [a.name for a in arguments if a.default is a.empty]
        file = descriptor_pb2.FileDescriptorProto(name="settings.proto")
        message = file.message_type.add(name=block)
        for number, argument in enumerate(arguments, 1):
            kind, repeats = _kind_of(function, argument)
            label = _Field.LABEL_REPEATED if repeats else _Field.LABEL_OPTIONAL
            message.field.add(name=argument.name, number=number, type=_KINDS[kind], label=label)
        pool: Any = descriptor_pool.DescriptorPool()
        pool.Add(file)
        self._message = message_factory.GetMessageClass(pool.FindMessageTypeByName(block))

    def read(self, text: str) -> dict[str, Any]:
        """The keywords that `text` sets."""
        given = {
            field.name: value if type(value) in _KINDS else tuple(value)
            for field, value in parse_message(text, self._block, self._message()).ListFields()
        }
        if missing := [name for name in self._required if name not in given]:
            raise DefinitionError(f"{self._block} needs {' and '.join(missing)}")
        return given


def _kind_of(function: Callable[..., Any], argument: inspect.Parameter) -> tuple[type, bool]:
    """The type of a setting's values, and whether there are several."""
    hint = argument.annotation
    if isinstance(hint, str):
        # Alone, since the tensors' annotations may name what only a type checker imports.
        hint = eval(hint, getattr(inspect.unwrap(function), "__globals__", {}))
    if hint is argument.empty:
        repeats = isinstance(argument.default, tuple | list)
        kinds = set(map(type, argument.default if repeats else [argument.default]))
    else:
        repeats = typing.get_origin(hint) in (tuple, list, Sequence)
        kinds = set(typing.get_args(hint) or [hint]) - {..., type(None)}
    if len(kinds) != 1 or not kinds <= _KINDS.keys():
        raise UsageError(
            f"{function.__name__}: annotate the setting {argument.name!r} as float, int, bool or "
            "str, or as a tuple of one of those"
        )
    return kinds.pop(), repeats
