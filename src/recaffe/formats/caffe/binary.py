"""Opens Caffe's binary files, and says what a file is when it is not the kind expected."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from google.protobuf.message import DecodeError

from recaffe.errors import FileError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.caffe.wire import SIZED, VARINT, Chunks, Reader, WireError
from recaffe.formats.files import PathLike, reading

WEIGHTS, STATE, BLOB = "weights file", "solver state", "binaryproto"
ONNX = "model in ONNX"

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_ADVICE = {
    (WEIGHTS, ONNX): " Give it as the model, or convert it with `recaffe import`.",
    ("net definition", ONNX): " Give it the suffix .onnx.",
    (WEIGHTS, STATE): " Use the .caffemodel saved with it, or resume from it with --snapshot.",
    (STATE, WEIGHTS): " Use the .solverstate saved with it, or start from it with --weights.",
}
_EMPTY, _TEXT = "it is empty", "it is text, such as a prototxt. Check the arguments"
_FOREIGN = {
    rb"\Z": _EMPTY,
    rb"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull` for the real file",
    rb"(?i)\s*<(!doctype|html)": "it is a web page, saved by a failed download",
    rb"PK\x03\x04|\x1f\x8b|7z\xbc\xaf|Rar!": "it is an archive. Unpack it first",
    rb"\x93NUMPY": "it is a NumPy array",
    re.escape(_HDF5_MAGIC): "it is an HDF5 file",
    rb"[^\x00-\x08\x0b\x0c\x0e-\x1f]{16,}\Z": _TEXT,
}


def is_hdf5(path: PathLike, what: str) -> bool:
    with reading(path, what), open(path, "rb") as file:
        return file.read(len(_HDF5_MAGIC)) == _HDF5_MAGIC


@contextmanager
def open_message(path: PathLike, what: str) -> Iterator[Reader]:
    """A reader for a file of the kind `what`. A WireError in the block becomes a FileError."""
    with reading(path, what), open(path, "rb") as file:
        head = file.read(512)
        reader = Reader(file)
        try:
            actual = _kind(reader)
            if actual not in (None, what) and not _foreign(head):
                raise wrong_kind(path, what, actual)
            yield reader
        except (WireError, DecodeError) as error:
            cause = str(error) if isinstance(error, WireError) else "it is damaged"
            raise FileError(f"{path}: cannot read the {what}: {_foreign(head) or cause}.") from None


def write_message(path: PathLike, chunks: Chunks) -> None:
    with atomic_file(path) as temporary, open(temporary, "wb") as file:
        file.writelines(chunks)


def wrong_kind(path: PathLike, what: str, actual: str) -> FileError:
    advice = _ADVICE.get((what, actual), " Check the arguments and their order.")
    return FileError(f"{path}: this is a {actual}, where a {what} is expected.{advice}")


def check_is_text(path: PathLike, what: str) -> None:
    """Refuse, by name, a file of a kind that people give in place of a prototxt."""
    with reading(path, what), open(path, "rb") as file:
        cause = _foreign(file.read(512))
        if cause not in (None, _EMPTY, _TEXT):
            raise FileError(f"{path}: cannot read the {what}: {cause}.") from None
        if cause is None and (actual := _kind(Reader(file))):
            raise wrong_kind(path, what, actual) from None


def _foreign(head: bytes) -> str | None:
    return next((cause for pattern, cause in _FOREIGN.items() if re.match(pattern, head)), None)


def _kind(reader: Reader) -> str | None:
    """Which kind of message a file holds.

    There is no magic number, but the first fields tell them apart.
    """
    tags = []
    with suppress(WireError):
        for field in islice(reader.fields(reader.whole), 7):
            tags.append(field.tag)
    # A version, perhaps the producer's name, and then a graph.
    if tags[:1] == [(1, VARINT)] and (7, SIZED) in tags and (2, VARINT) not in tags:
        return ONNX
    match tags[:2]:
        case [first, second] if first == (1, VARINT):
            return {(2, VARINT): BLOB, (2, SIZED): STATE, (3, SIZED): STATE}.get(second)
        case [first, second] if first == (5, SIZED) and second in ((6, SIZED), (7, SIZED)):
            return BLOB
        case [first, *_] if first in ((1, SIZED), (2, SIZED), (100, SIZED)):
            return WEIGHTS
    return None
