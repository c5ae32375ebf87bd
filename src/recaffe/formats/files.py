"""Finding and reading the files that users name, with errors that say what went wrong."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from recaffe.errors import FileError

log = logging.getLogger(__name__)

PathLike: TypeAlias = str | os.PathLike[str]

ENCODINGS = ["utf-8", "gb18030", "latin-1"]


def read_bytes(path: PathLike, what: str, limit: int | None = None) -> bytes:
    """A file's contents. `what` names it in errors: "mean file". `limit` bounds its size."""
    with reading(path, what), open(path, "rb") as file:
        if limit is None:
            return file.read()
        contents = file.read(limit + 1)
    if len(contents) > limit:
        raise FileError(
            f"{path}: larger than the limit of {limit >> 20} MiB for a {what}. Is it one?"
        )
    return contents


def decode_text(contents: bytes, path: PathLike | None = None) -> str:
    """Text in UTF-8, in UTF-16 with its mark, or as Chinese or Western Windows saves it.

    Those last two cannot be told apart, so given its file's `path`, this warns of the guess.
    """
    from bs4.dammit import UnicodeDammit  # Too slow for `import caffe`.

    if not contents:
        return ""  # It would log this as a failure.
    decoded = UnicodeDammit(contents, user_encodings=ENCODINGS)
    # What holds a NUL is no text at all, and its reader says so.
    if path and b"\0" not in contents and not str(decoded.original_encoding).startswith("utf"):
        log.warning(
            "%s is not Unicode, and reading it as %s may garble its letters. Save it as UTF-8.",
            *(path, decoded.original_encoding),
        )
    return decoded.unicode_markup or ""


def read_text(path: PathLike, what: str, limit: int | None = None) -> str:
    """As `read_bytes`, decoded."""
    return decode_text(read_bytes(path, what, limit), path)


@contextmanager
def reading(path: PathLike, what: str) -> Iterator[None]:
    """Turns the system's errors in reading `path` into ours."""
    if "\0" in os.fspath(path):
        raise _not_found(path, None, what)
    try:
        yield
    except OSError as error:
        if not os.path.exists(path):
            raise _not_found(path, None, what) from None
        cause = "it is a folder" if os.path.isdir(path) else error.strerror or error
        raise FileError(f"{path}: cannot read the {what}: {cause}.") from None


def locate(path: PathLike, beside: Path | None, what: str) -> Path:
    """Finds a file or folder that a definition names.

    Caffe looks only in the working directory. We then look next to `beside`, which is the
    definition's file or its folder.
    """
    if not os.fspath(path):
        raise FileError(f"The path of the {what} is empty.")
    if os.path.exists(path):
        return Path(path)
    if beside is None or os.path.isabs(path):
        raise _not_found(path, None, what)
    folder = Path(beside) if os.path.isdir(beside) else Path(beside).parent
    # A project's files name each other from its root ("examples/mnist/net.prototxt"). The parts
    # of the path that repeat the definition's own folder are therefore tried without.
    parts, own = Path(path).parts, folder.absolute().parts
    repeated = [n for n in range(1, len(parts)) if parts[:n] == own[-n:]]
    for skip in (0, *repeated):
        found = folder.joinpath(*parts[skip:])
        if os.path.exists(found):
            log.warning("The %s %s is not in the working directory; using %s", what, path, found)
            return found
    raise _not_found(path, folder, what)


def _not_found(path: PathLike, folder: Path | None, what: str) -> FileError:
    name = os.fspath(path)
    escaped = re.sub(r"[\x00-\x1f]", lambda match: repr(match[0])[1:-1], name)
    message = f"{escaped}: {what} not found"
    if not os.path.isabs(name):
        message += f" in the working directory ({os.getcwd()})"
    if folder is not None and folder.absolute() != Path.cwd():
        message += f" or in {folder}"
    message += "."
    if escaped != name:
        message += (
            " The path holds a control character, as a Windows path does once \\t or \\n in it is"
            " read as an escape. Write it with forward slashes."
        )
    elif os.name != "nt" and re.search(r"\\|^[A-Za-z]:/", name):
        message += " This is a Windows path. Give the place on this machine, with forward slashes."
    return FileError(message)
