"""Outputs that appear whole or not at all: written under a temporary name, synced, renamed."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from recaffe.errors import FileError, UsageError
from recaffe.formats.files import PathLike


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path to write. When the block ends well, it replaces `path`."""
    if os.path.isdir(path):
        raise FileError(f"{path}: cannot write a file here: it is a folder.")
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device, such as /dev/stdout, is written to and never replaced.
        with _writing(path):
            yield Path(path)
        return
    with _staged(path) as (temporary, target):
        temporary.touch(exist_ok=False)
        yield temporary
        _sync(temporary)
        with suppress(OSError):
            shutil.copymode(target, temporary)
        os.replace(temporary, target)


def write_together(files: Iterable[tuple[PathLike, Iterable[bytes | memoryview]]]) -> None:
    """Write each path's chunks. No file is replaced until all are whole, and old never meets new.

    The files appear in order, so a later one may point to an earlier.
    """
    with ExitStack() as stack:
        staged = []
        for path, chunks in files:
            if os.path.isdir(path):
                raise FileError(f"{path}: cannot write a file here: it is a folder.")
            temporary, target = stack.enter_context(_staged(path))
            with open(temporary, "xb") as file:
                file.writelines(chunks)
            _sync(temporary)
            with suppress(OSError):
                shutil.copymode(target, temporary)
            staged.append((temporary, target))
        # No call renames two files at once. Between the renames, the old ones are whole here.
        aside = [(old, new.with_suffix(".previous")) for new, old in staged[::-1] if old.exists()]
        with ExitStack() as undo:
            for source, destination in aside + staged:
                source.rename(destination)
                undo.callback(destination.rename, source)
            undo.pop_all()
        for _, previous in aside:
            _remove(previous)


def check_writable(path: PathLike, size: int) -> None:
    """Fail as writing `size` bytes to `path` would, as far as can be told without writing them."""
    with _staged(path) as (temporary, target):
        if os.path.isdir(target):
            raise FileError(f"{path}: cannot write a file here: it is a folder.")
        # Only creating a name as long as the real one shows whether Windows finds it too long.
        probe = temporary.with_name(target.name[len(temporary.name) :] + temporary.name)
        try:
            with open(probe, "xb") as file:
                file.truncate(size)
        finally:
            _remove(probe)


@contextmanager
def atomic_directory(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yields an empty temporary folder to fill. When the block ends well, it becomes `path`."""
    _check_replaceable(path, overwrite)
    with _staged(path) as (temporary, target):
        temporary.mkdir()
        yield temporary
        for entry in (*temporary.rglob("*"), temporary):
            _sync(entry)
        _check_replaceable(path, overwrite)
        if not target.exists():
            temporary.rename(target)
            return
        # No portable call swaps two folders. Between the renames, the old one is whole here.
        previous = temporary.with_suffix(".previous")
        target.rename(previous)
        try:
            temporary.rename(target)
        except BaseException:
            previous.rename(target)
            raise
        _remove(previous)


def _check_replaceable(path: PathLike, overwrite: bool) -> None:
    if not os.path.exists(path):
        return
    if not overwrite:
        raise FileError(f"{path} already exists. Remove it, or choose another name.")
    if Path.cwd().resolve().is_relative_to(Path(path).resolve()):
        raise FileError(f"{path} holds the working directory, so it will not be overwritten.")


@contextmanager
def _staged(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """A temporary name and the final one. Whatever keeps the temporary name is removed."""
    with _writing(path):
        # Through a link, replace what it points to.
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".{target.name[:48]}.{secrets.token_hex(4)}.partial")
        try:
            yield temporary, target
        finally:
            _remove(temporary)
        _sync(target.parent)


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cause += ". Free some space, or write elsewhere; earlier files are untouched"
        elif error.errno in (errno.EEXIST, errno.ENOTDIR):
            cause = "part of the path is a file, not a folder"
        raise FileError(f"{path}: cannot write: {cause}.") from error


def _sync(path: Path) -> None:
    if not path.is_dir():
        with open(path, "rb+") as file:
            os.fsync(file.fileno())
        return
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def protect_inputs(inputs: Iterable[PathLike | None], *outputs: PathLike) -> None:
    """Refuse to write over a file that the same job reads."""
    present = [path for path in inputs if path and os.path.exists(path)]
    for output in filter(os.path.exists, outputs):
        if any(os.path.samefile(path, output) for path in present):
            raise UsageError(
                f"{output} is itself one of the inputs, and writing would overwrite it; choose "
                "another name."
            )
