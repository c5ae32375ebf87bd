"""Net and solver definitions, and any other message in protobuf's text format."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from google.protobuf import text_format

from recaffe.errors import DefinitionError, FileError
from recaffe.formats.caffe import binary, syntax
from recaffe.formats.caffe.custom_blocks import quote_custom_blocks
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.caffe.upgrade import upgrade_net, upgrade_solver
from recaffe.formats.files import PathLike, decode_text, read_bytes

MAX_BYTES = 16 << 20  # ResNet-152 takes 0.1 MiB

# A # with no quote after it on its line cannot be inside a string.
_COMMENT = re.compile(rb"""(?<!\S)#+[^"'#\r\n\0]*(?![^\r\n])""")


def read_net(path: PathLike) -> pb.NetParameter:
    """A net's definition, upgraded to the current form."""
    with text_of(path, "net definition") as text:
        return parse_net(text, str(path))


def read_solver(path: PathLike) -> pb.SolverParameter:
    """A solver's definition, upgraded to the current form along with any nets inside it."""
    with text_of(path, "solver definition") as text:
        return parse_solver(text, str(path))


def read_text_message(path: PathLike, message: Message) -> Message:
    """Fills `message` from a file, as it stands, and returns it."""
    with text_of(path, "prototxt file") as text:
        return parse_message(text, str(path), message)


def parse_net(text: str, origin: str = "<text>") -> pb.NetParameter:
    """As `read_net`, from text. `origin` names the text in errors."""
    net = parse_message(text, origin, pb.NetParameter())
    upgrade_net(net, origin)
    return net


def parse_solver(text: str, origin: str = "<text>") -> pb.SolverParameter:
    """As `read_solver`, from text."""
    # TSN's fork gives a list, with a GPU for each process, where Caffe takes one number.
    text = re.sub(r"\bdevice_id(?=\s*:\s*\[)", "device_ids", text)
    solver = parse_message(text, origin, pb.SolverParameter())
    upgrade_solver(solver, origin)
    return solver


def parse_message(
    text: str, origin: str, message: Message, *, skips_unknown: bool = False
) -> Message:
    """As `read_text_message`, from text. An unknown field is an error unless `skips_unknown`."""
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    syntax.check_characters(text, origin)
    text = quote_custom_blocks(text)
    try:
        text_format.Parse(text, message, allow_unknown_field=skips_unknown)
    except text_format.ParseError as error:
        raise syntax.explain(error, text, origin, message) from None
    if not message.IsInitialized():
        missing = ", ".join(message.FindInitializationErrors())
        raise DefinitionError(f"{origin}: these fields are required, but not set: {missing}.")
    return message


def to_text(message: Message) -> str:
    """A message as a prototxt."""
    return text_format.MessageToString(message, as_utf8=True)


@contextmanager
def text_of(path: PathLike, what: str) -> Iterator[str]:
    """A file's text. If the block fails, and the file is of another kind, the error says that."""
    try:
        yield _read_text(path, what)
    except (DefinitionError, FileError):
        if os.path.isfile(path):
            binary.check_is_text(path, what)
        raise


def _read_text(path: PathLike, what: str) -> str:
    contents = read_bytes(path, what, MAX_BYTES)
    if not contents.strip():
        raise DefinitionError(f"{path}: the {what} is empty.")
    # Comments go first: pasted from elsewhere, they need not be in the encoding of the strings.
    return decode_text(_COMMENT.sub(b"#", contents), path)
