"""Finds LevelDB's records by number."""

import heapq
import logging
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from recaffe.errors import FileError
from recaffe.formats.databases.base import Database, Indices, Values
from recaffe.formats.databases.leveldb import log, manifest, table
from recaffe.formats.databases.leveldb.coding import KEY_TRAILER, VALUE, Block, DamageError, Entry
from recaffe.formats.files import PathLike, reading

logger = logging.getLogger(__name__)


class LevelDbReader(Database):
    """Reads a LevelDB by record number.

    It reads every record once, to note where each is: LevelDB neither counts nor numbers them. The
    records of a log stay in memory, as they do in LevelDB.
    """

    backend = "leveldb"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._keys = bytearray()
        self._key_ends = array("q", [0])
        # For each record: its holder's number, and where in the holder its value starts and ends.
        self._places = array("q")
        self._holders: list[Block | bytes] = []
        for _, entries in groupby(_all_entries(path.resolve()), lambda entry: entry.key):
            newest = next(entries)
            if newest.kind == VALUE:
                self._note(newest)

    def __len__(self) -> int:
        return len(self._key_ends) - 1

    def key(self, index: int) -> bytes:
        return bytes(self._keys[self._key_ends[index] : self._key_ends[index + 1]])

    def read(self, indices: Indices) -> Values:
        places = np.frombuffer(self._places, np.int64).reshape(-1, 3)[indices]
        contents = {number: _load(self._holders[number]) for number in set(places[:, 0].tolist())}
        values = [contents[number][start:end] for number, start, end in places.tolist()]
        sizes = places[:, 2] - places[:, 1]
        ends = np.cumsum(sizes)
        return Values(np.frombuffer(b"".join(values), np.uint8), ends - sizes, ends)

    def _note(self, entry: Entry) -> None:
        if not self._holders or self._holders[-1] is not entry.holder:
            self._holders.append(entry.holder)
        self._keys += entry.key
        self._key_ends.append(len(self._keys))
        self._places.extend((len(self._holders) - 1, entry.start, entry.end))


def _load(holder: Block | bytes) -> memoryview:
    if isinstance(holder, bytes):
        return memoryview(holder)
    with _reading(holder.path):
        return memoryview(table.read_block(holder))


def _all_entries(folder: Path) -> Iterator[Entry]:
    """Every write that the database keeps, sorted, whether or not a later one hides it."""
    with _reading(folder / "CURRENT"):
        manifest_path = manifest.find(folder)
    with _reading(manifest_path):
        contents = manifest.read(manifest_path)
    logs = [sorted(_log_entries(path)) for path in _live_logs(folder, contents)]
    runs = [
        chain.from_iterable(_table_entries(folder, one) for one in run)
        for run in _sorted_runs(contents.tables)
    ]
    return heapq.merge(*logs, *runs, key=lambda entry: entry[:2])


def _sorted_runs(tables: list[manifest.Table]) -> list[list[manifest.Table]]:
    """The tables, in as few series as can be, such that each is in order when read end to end."""
    runs: list[list[manifest.Table]] = []
    for one in sorted(tables, key=lambda one: one.smallest[:-KEY_TRAILER]):
        first = one.smallest[:-KEY_TRAILER]
        run = next((run for run in runs if run[-1].largest[:-KEY_TRAILER] < first), None)
        if run is None:
            runs.append([one])
        else:
            run.append(one)
    return runs


def _live_logs(folder: Path, contents: manifest.Manifest) -> list[Path]:
    logs = {int(path.stem): path for path in folder.glob("*.log") if path.stem.isdecimal()}
    if contents.first_log and contents.first_log not in logs:
        logger.warning(
            "%s lacks %06d.log, which held its last records. Copy it with all its files.",
            folder,
            contents.first_log,
        )
    return [
        path for n, path in logs.items() if n >= contents.first_log or n == contents.previous_log
    ]


def _log_entries(path: Path) -> Iterator[Entry]:
    with _reading(path):
        yield from log.read_entries(path)


def _table_entries(folder: Path, one: manifest.Table) -> Iterator[Entry]:
    old_name = folder / f"{one.number:06}.sst"  # Until LevelDB 1.14.
    path = old_name if old_name.exists() else old_name.with_suffix(".ldb")
    with _reading(path):
        yield from table.read_entries(str(path), one.size)


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        with reading(path, "LevelDB file"):
            yield
    except DamageError as error:
        raise FileError(
            f"{path}: cannot read this LevelDB: {error}. Copy or convert it again."
        ) from None
