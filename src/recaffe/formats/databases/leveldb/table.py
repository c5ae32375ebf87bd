"""Tables: sorted entries in blocks, each compressed with Snappy, and an index of the blocks."""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import BinaryIO

from recaffe.formats.caffe.wire import varint
from recaffe.formats.databases.leveldb.coding import (
    KEY_TRAILER,
    Block,
    Cursor,
    DamageError,
    Entry,
    checksum,
)

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5  # A block's kind of compression, and its checksum.
_PLAIN, _SNAPPY = b"\0", b"\1"
_BLOCK_BYTES = 4096

Pair = tuple[bytes, bytes]


def read_entries(path: str, size: int) -> Iterator[Entry]:
    """Every entry, in order, of a table that the manifest says has `size` bytes."""
    if (actual := os.path.getsize(path)) < size:
        raise DamageError(f"it has {actual:,} of its {size:,} bytes")
    footer = _read(path, max(size - _FOOTER_BYTES, 0), _FOOTER_BYTES)
    if not footer.endswith(_MAGIC):
        raise DamageError("it does not end as a table does")
    cursor = Cursor(footer)
    _filters = _locate(cursor, path, size)
    index = read_block(_locate(cursor, path, size))
    for _, place, _ in _spans(index):
        block = _locate(Cursor(index, place), path, size)
        for key, start, end in _spans(read_block(block)):
            sequence, kind = divmod(int.from_bytes(key[-KEY_TRAILER:], "little"), 256)
            yield Entry(key[:-KEY_TRAILER], -sequence, kind, block, start, end)


def read_block(block: Block) -> bytes:
    from cramjam import DecompressionError, snappy

    stored = _read(block.path, block.offset, block.size + _TRAILER_BYTES)
    if checksum(stored[:-4]) != stored[-4:]:
        raise DamageError(f"the block at byte {block.offset:,} does not match its checksum")
    contents, compression = stored[: block.size], stored[block.size : block.size + 1]
    if compression == _PLAIN:
        return contents
    try:
        return bytes(snappy.decompress_raw(contents))
    except DecompressionError:
        raise DamageError("a block is compressed, but not with Snappy") from None


def _read(path: str, offset: int, size: int) -> bytes:
    """Read part of a file, and close it.

    A database has thousands of files, and threads and forks then share nothing.
    """
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        return file.read(size)


def _locate(cursor: Cursor, path: str, file_size: int) -> Block:
    block = Block(path, cursor.varint(), cursor.varint())
    if block.offset + block.size + _TRAILER_BYTES > file_size:
        raise DamageError("it points beyond its own end")
    return block


def _spans(block: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each key, and where its value starts and ends. A key omits what it shares with the last."""
    restarts = int.from_bytes(block[-4:], "little")
    cursor, key = Cursor(block, 0, len(block) - 4 * (restarts + 1)), b""
    while cursor.has_more():
        shared, unshared, size = cursor.varint(), cursor.varint(), cursor.varint()
        key = key[:shared] + cursor.take(unshared)
        yield key, *cursor.skip(size)


def write(file: BinaryIO, pairs: Iterable[Pair]) -> None:
    """A table of sorted stored keys and their values."""
    index = [(group[-1][0], _write_block(file, group)) for group in _groups(pairs)]
    places = _write_block(file, []) + _write_block(file, index)  # The first is of no filters.
    file.write(places.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC)


def _groups(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    group, size = [], 0
    for key, value in pairs:
        group.append((key, value))
        size += len(key) + len(value)
        if size >= _BLOCK_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _write_block(file: BinaryIO, pairs: Sequence[Pair]) -> bytes:
    """Returns where the block is. Keys are written whole, so a search can restart at each."""
    from cramjam import snappy

    entries = [b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in pairs]
    restarts = [0, *accumulate(map(len, entries[:-1]))]
    plain = b"".join([*entries, struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))])
    packed = bytes(snappy.compress_raw(plain))
    # LevelDB's rule: decompressing is worth its time only if it saves an eighth.
    stored = packed + _SNAPPY if len(packed) < len(plain) * 7 // 8 else plain + _PLAIN
    place = varint(file.tell()) + varint(len(stored) - 1)
    file.write(stored + checksum(stored))
    return place
