"""Finding the fields of a net's text that the schema does not have."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.text_format import Tokenizer

from recaffe.formats.caffe.schema import pb


class UnknownField(NamedTuple):
    line: int
    # The position of the `layer` that it is in, or None.
    layer: int | None
    # The names of its blocks inside that layer, and its own.
    path: tuple[str, ...]
    value: str


def unknown_fields(text: str) -> Iterator[UnknownField]:
    """Each value of such a field, in a text whose syntax is sound."""
    tokens: Any = Tokenizer(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")))
    layer = -1

    def block(descriptor: Any, path: tuple[str, ...]) -> Iterator[UnknownField]:
        nonlocal layer
        while not (tokens.AtEnd() or tokens.TryConsume("}") or tokens.TryConsume(">")):
            name, known = tokens.token, descriptor and descriptor.fields_by_name.get(tokens.token)
            tokens.NextToken()
            tokens.TryConsume(":")
            is_list = tokens.TryConsume("[")
            while not (tokens.AtEnd() or (is_list and tokens.TryConsume("]"))):
                if tokens.TryConsume("{") or tokens.TryConsume("<"):
                    layer += (*path, name) == ("layer",)
                    yield from block(known and known.message_type, (*path, name))
                else:
                    line, value = tokens.ParseError("").GetLine() or 0, _value(tokens)
                    if not known and path[:1] == ("layer",):
                        yield UnknownField(line, layer, (*path[1:], name), value)
                    elif not known:
                        yield UnknownField(line, None, (*path, name), value)
                if not tokens.TryConsume(","):
                    tokens.TryConsume(";")
                if not is_list:
                    break

    return block(pb.NetParameter.DESCRIPTOR, ())


def _value(tokens: Tokenizer) -> str:
    if (word := tokens.token)[0] in "\"'":
        return tokens.ConsumeByteString().decode(errors="replace")
    tokens.NextToken()
    return word
