"""The integers, strings, checksums and entries that all of LevelDB's files are made of."""

from typing import NamedTuple

from recaffe.formats.caffe.wire import varint

DELETION, VALUE = 0, 1
# A stored key ends with this many bytes: its entry's kind, and then its sequence number.
KEY_TRAILER = 8


class DamageError(Exception):
    """The bytes are not what LevelDB writes. The text says why, without naming the file."""


class Block(NamedTuple):
    """Where a block of a table is. Its trailer follows its `size` bytes."""

    path: str
    offset: int
    size: int


class Entry(NamedTuple):
    """One write. Entries sort by key, and then newest first."""

    key: bytes
    age: int  # Its sequence number, negated.
    kind: int
    holder: Block | bytes  # The value is bytes `start` to `end` of this.
    start: int
    end: int


class Cursor:
    """Reads fields in turn from the first `end` bytes of `data`."""

    def __init__(self, data: bytes, position: int = 0, end: int | None = None) -> None:
        self.data, self.position = data, position
        self.end = len(data) if end is None else end

    def has_more(self) -> bool:
        return self.position < self.end

    def skip(self, size: int) -> tuple[int, int]:
        """Steps over a field, and returns where it starts and ends."""
        start = self.position
        self.position += size
        if self.position > self.end:
            raise DamageError("a field runs past the end of its record")
        return start, self.position

    def take(self, size: int) -> bytes:
        start, end = self.skip(size)
        return self.data[start:end]

    def varint(self) -> int:
        value = shift = 0
        for position in range(self.position, self.end):
            byte = self.data[position]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                self.position = position + 1
                return value
            shift += 7
        raise DamageError("a number runs past the end of its record")

    def string(self) -> bytes:
        return self.take(self.varint())


def string(data: bytes) -> bytes:
    return varint(len(data)) + data


def stored_key(key: bytes, sequence: int) -> bytes:
    return key + (sequence << 8 | VALUE).to_bytes(KEY_TRAILER, "little")


def checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset so that data which holds a checksum still checks well."""
    from fastcrc import crc32

    crc = crc32.iscsi(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
