"""The manifest, which says which tables and logs make up the database."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from recaffe.formats.caffe.wire import varint
from recaffe.formats.databases.leveldb import log
from recaffe.formats.databases.leveldb.coding import Cursor, DamageError, string

_COMPARATOR, _LOG, _NEXT_FILE, _LAST_SEQUENCE, _COMPACTED_TO, _REMOVED, _ADDED = range(1, 8)
_PREVIOUS_LOG = 9
_BYTEWISE = b"leveldb.BytewiseComparator"
_NAME = "MANIFEST-000001"

FIRST_TABLE = 2  # Tables, logs and manifests are numbered in one series.
# Tables of one level never overlap, but for those of level 0.
LAST_LEVEL = 6


class Table(NamedTuple):
    level: int
    number: int
    size: int
    smallest: bytes
    largest: bytes


class Manifest(NamedTuple):
    tables: list[Table]
    first_log: int  # The writes of earlier logs are in tables...
    previous_log: int  # ...but for this one's, under early versions.


def find(folder: Path) -> Path:
    name = (folder / "CURRENT").read_bytes().strip()
    if not name.removeprefix(b"MANIFEST-").isdigit():
        raise DamageError("it does not name a manifest")
    return folder / name.decode()


def read(path: Path) -> Manifest:
    """What is left after all the edits that the file lists."""
    tables: dict[tuple[int, int], Table] = {}
    numbers: dict[int, int] = {}
    for edit in map(Cursor, log.read_records(path)):
        while edit.has_more():
            tag = edit.varint()
            if tag in (_LOG, _PREVIOUS_LOG, _NEXT_FILE, _LAST_SEQUENCE):
                numbers[tag] = edit.varint()
            elif tag == _ADDED:
                level, number, size = edit.varint(), edit.varint(), edit.varint()
                tables[level, number] = Table(level, number, size, edit.string(), edit.string())
            elif tag == _REMOVED:
                tables.pop((edit.varint(), edit.varint()), None)
            elif tag == _COMPACTED_TO:
                _level, _key = edit.varint(), edit.string()
            elif tag != _COMPARATOR:
                raise DamageError(f"it has a field numbered {tag}, which LevelDB never writes")
            elif (order := edit.string()) != _BYTEWISE:
                raise DamageError(f"its keys are ordered by {order!r}, as Caffe's never are")
    if _LOG not in numbers:
        raise DamageError("it is incomplete")
    return Manifest(list(tables.values()), numbers[_LOG], numbers.get(_PREVIOUS_LOG, 0))


def write(folder: Path, tables: Iterable[Table], next_file: int, last_sequence: int) -> None:
    """The manifest of a database that is all in tables."""
    numbers = _LOG, 0, _NEXT_FILE, next_file, _LAST_SEQUENCE, last_sequence
    fields = [varint(_COMPARATOR), string(_BYTEWISE), *map(varint, numbers)]
    for table in tables:
        fields += map(varint, (_ADDED, table.level, table.number, table.size))
        fields += string(table.smallest), string(table.largest)
    (folder / _NAME).write_bytes(log.frame(b"".join(fields)))
    (folder / "CURRENT").write_bytes(f"{_NAME}\n".encode())
