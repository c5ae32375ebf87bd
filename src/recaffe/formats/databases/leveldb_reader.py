"""Finds LevelDB's records by number."""

import os
import shutil
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from recaffe.errors import FileError
from recaffe.formats.databases.base import Database, Indices, Values
from recaffe.formats.files import reading


def import_plyvel(path: Path) -> Any:
    try:
        import plyvel
    except ImportError:
        raise FileError(
            f"{path}: LevelDB needs the plyvel package. "
            "Run `pip install 'recaffe[leveldb]'`, or use LMDB."
        ) from None
    return plyvel


class LevelDbReader(Database):
    """LevelDB locks and rewrites a folder that it opens, even to read. So each reader, in each
    process, opens a temporary folder of links to the files, and the original is never touched.
    """

    backend = "leveldb"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = path.resolve()
        self._first_process = os.getpid()
        self._handles: dict[int, Any] = {}
        # LevelDB knows neither how many records it has nor which is the nth.
        self._keys = bytearray()
        self._key_ends = array("q", [0])
        with self._iterator(include_value=False) as keys:
            for key in keys:
                self._keys += key
                self._key_ends.append(len(self._keys))

    def __len__(self) -> int:
        return len(self._key_ends) - 1

    def key(self, index: int) -> bytes:
        return bytes(self._keys[self._key_ends[index] : self._key_ends[index + 1]])

    def read(self, indices: Indices) -> Values:
        values = []
        with self._iterator(include_key=False) as cursor:
            following = None
            for index in indices.tolist():
                if index != following:
                    cursor.seek(self.key(index))
                values.append(next(cursor))
                following = index + 1
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        ends = np.cumsum(sizes)
        return Values(np.frombuffer(b"".join(values), np.uint8), ends - sizes, ends)

    @contextmanager
    def _iterator(self, **options: bool) -> Iterator[Any]:
        plyvel = import_plyvel(self.path)
        try:
            with self._handle().iterator(fill_cache=False, verify_checksums=True, **options) as it:
                yield it
        except plyvel.Error as error:
            cause = os.fsdecode(error.args[0])
            raise FileError(
                f"{self.path}: cannot read this LevelDB ({cause}). Copy or convert it again."
            ) from None

    def _handle(self) -> Any:
        process = os.getpid()
        with _LOCKS.setdefault(process, threading.Lock()):
            if process not in self._handles:
                self._handles[process] = self._open_private_view(process)
        return self._handles[process]

    def _open_private_view(self, process: int) -> Any:
        view = Path(tempfile.mkdtemp(prefix="recaffe-leveldb-"))
        try:
            with reading(self._folder, "database"):
                for file in self._folder.iterdir():
                    if file.suffix in (".ldb", ".sst", ".log"):
                        (os.symlink if os.name == "posix" else shutil.copyfile)(
                            file, view / file.name
                        )
                    elif file.name.startswith(("CURRENT", "MANIFEST-")):
                        shutil.copyfile(file, view / file.name)
            handle = import_plyvel(self.path).DB(
                str(view), paranoid_checks=True, max_open_files=100
            )
        except BaseException:
            shutil.rmtree(view, ignore_errors=True)
            raise
        weakref.finalize(self, _close, handle, view, process)
        if process != self._first_process:
            from multiprocessing.util import Finalize

            # A forked worker ends without Python's exit handlers, but runs these.
            Finalize(None, shutil.rmtree, (view, True), exitpriority=0)
        return handle


_LOCKS: dict[int, threading.Lock] = {}  # By process: a child may inherit a lock that is held.
_INHERITED: list[Any] = []


def _close(handle: Any, view: Path, owner: int) -> None:
    if os.getpid() == owner:
        handle.close()
        shutil.rmtree(view, ignore_errors=True)
    else:
        _INHERITED.append(handle)  # Closing waits for a thread that a forked child lacks.
