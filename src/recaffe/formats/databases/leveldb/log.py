"""Logs, which hold the writes that are in no table yet. A manifest has the same framing."""

import logging
import struct
from collections.abc import Iterator
from pathlib import Path

from recaffe.formats.databases.leveldb.coding import (
    DELETION,
    VALUE,
    Cursor,
    DamageError,
    Entry,
    checksum,
)

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 32768
_HEADER = struct.Struct("<4sHB")  # A fragment's checksum, size and kind.
_PADDING, _FULL, _FIRST, _MIDDLE, _LAST = range(5)


def read_records(path: Path) -> Iterator[bytes]:
    """Each whole record. Like LevelDB, this leaves out one that a crash cut short."""
    fragments: list[bytes] = []
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            for kind, fragment in _fragments(block):
                if (kind in (_MIDDLE, _LAST)) != bool(fragments):
                    raise DamageError("the parts of a record are out of order")
                fragments.append(fragment or b"")
                if kind in (_FULL, _LAST) and fragment is not None:
                    yield b"".join(fragments)
                    fragments.clear()
    if fragments:
        logger.warning(
            "%s ends inside a write, which is left out. Was its conversion or copying stopped?",
            path,
        )


def _fragments(block: bytes) -> Iterator[tuple[int, bytes | None]]:
    """The kind and bytes of each fragment in a block.

    One that the end of the file cuts has None.
    """
    position = 0
    while position + _HEADER.size <= len(block):
        expected, size, kind = _HEADER.unpack_from(block, position)
        start, end = position + _HEADER.size, position + _HEADER.size + size
        if kind == _PADDING and not any(block[position:]):
            return
        if len(block) < end <= _BLOCK_BYTES:
            yield kind, None
            return
        if checksum(block[start - 1 : end]) != expected:
            raise DamageError("a record does not match its checksum")
        yield kind, block[start:end]
        position = end


def read_entries(path: Path) -> Iterator[Entry]:
    """The writes of every batch, in the order that they were made."""
    for batch in read_records(path):
        cursor = Cursor(batch)
        first, count = struct.unpack("<QI", cursor.take(12))
        for sequence in range(first, first + count):
            kind, key = cursor.varint(), cursor.string()
            size = 0 if kind == DELETION else cursor.varint()
            if kind not in (DELETION, VALUE):
                raise DamageError(f"a write is of the unknown kind {kind}")
            yield Entry(key, -sequence, kind, batch, *cursor.skip(size))


def frame(record: bytes) -> bytes:
    """A file that holds this one record."""
    room = _BLOCK_BYTES - _HEADER.size
    parts = [record[start : start + room] for start in range(0, len(record), room)]
    kinds = [_FIRST, *[_MIDDLE] * (len(parts) - 2), _LAST] if len(parts) > 1 else [_FULL]
    return b"".join(
        _HEADER.pack(checksum(bytes([kind]) + part), len(part), kind) + part
        for kind, part in zip(kinds, parts, strict=True)
    )
