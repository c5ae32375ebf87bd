"""Writes a new database, which appears under its name only when it is complete."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from recaffe.errors import FileError, UsageError
from recaffe.formats.atomic import atomic_directory
from recaffe.formats.databases.leveldb.writer import LevelDbWriter
from recaffe.formats.files import PathLike

BACKENDS = ("lmdb", "leveldb")
MAX_KEY_BYTES = 511
_TRANSACTION_BYTES = 4 << 20

_Records: TypeAlias = list[tuple[bytes, bytes]]
_Commit: TypeAlias = Callable[[_Records], None]


class Writer:
    """Gathers records into transactions of a bounded size."""

    def __init__(self, commit: _Commit) -> None:
        self.count = 0
        self._commit = commit
        self._pending: _Records = []
        self._pending_bytes = 0

    def put(self, key: bytes, value: bytes) -> None:
        self._pending.append((key, value))
        self._pending_bytes += len(key) + len(value) + 200  # What Python spends on a record.
        self.count += 1
        if self._pending_bytes >= _TRANSACTION_BYTES:
            self.flush()

    def flush(self) -> None:
        self._commit(self._pending)
        self._pending, self._pending_bytes = [], 0


def detect_backend(path: Path) -> str | None:
    """Which kind of database a folder holds, if any.

    LMDB comes first: Caffe leaves LevelDB's files in one that it opened as the wrong kind.
    """
    if (path / "data.mdb").is_file():
        return "lmdb"
    return "leveldb" if (path / "CURRENT").is_file() else None


def check_destination(path: PathLike, overwrite: bool) -> None:
    """Refuse a path that a new database may not take.

    Only a database or an empty folder is ever replaced.
    """
    path = Path(path)
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not detect_backend(path):
        raise FileError(f"{path} already exists and is not a database. Choose another name.")
    if not overwrite:
        raise FileError(f"{path} already exists. Choose another name, or pass --overwrite.")


@contextmanager
def create_database(
    path: PathLike, backend: str = "lmdb", overwrite: bool = False
) -> Iterator[Writer]:
    if backend not in BACKENDS:
        raise UsageError(f"Unknown database backend {backend!r}: use lmdb or leveldb.")
    check_destination(path, overwrite)
    store = _lmdb_store if backend == "lmdb" else _leveldb_store
    replace = overwrite or not detect_backend(Path(path))
    with atomic_directory(path, replace) as folder, store(folder, Path(path)) as commit:
        writer = Writer(commit)
        yield writer
        writer.flush()


@contextmanager
def _lmdb_store(folder: Path, name: Path) -> Iterator[_Commit]:
    import lmdb

    def commit(records: _Records) -> None:
        while True:
            try:
                with environment.begin(write=True) as transaction:
                    cursor = transaction.cursor()
                    # Appending fills pages to the brim, but skips keys that are out of order.
                    if cursor.putmulti(records, append=True)[1] < len(records):
                        cursor.putmulti(records)
                return
            except lmdb.MapFullError:
                environment.set_mapsize(2 * environment.info()["map_size"])

    try:
        # Publishing syncs the files, once. On Windows, `create` garbles a name that is not ASCII.
        with lmdb.open(os.fspath(folder), 16 << 20, sync=False, create=False) as environment:
            yield commit
    except lmdb.Error as error:
        raise _cannot_write(name, error) from None


@contextmanager
def _leveldb_store(folder: Path, name: Path) -> Iterator[_Commit]:
    writer = LevelDbWriter(folder)

    def commit(records: _Records) -> None:
        try:
            writer.add_table(records)
        except OSError as error:
            raise _cannot_write(name, error.strerror) from None

    yield commit
    writer.write_manifest()


def _cannot_write(name: Path, cause: object) -> FileError:
    return FileError(
        f"{name}: cannot write the database ({cause}). Check that the disk has room; "
        "earlier files are untouched."
    )
