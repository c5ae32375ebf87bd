"""Protobuf's binary encoding, for the outer levels of files that are mostly floats.

The protobuf library would hold three copies of a model and stops at 2 GiB. Here arrays move
between the file and their own memory once. Small messages are still left to the library.
"""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from recaffe.formats.files import decode_text

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5

Chunks: TypeAlias = list[bytes | memoryview]


class WireError(Exception):
    """The bytes are not the message expected. The text says why, without naming the file."""


class Field(NamedTuple):
    number: int
    kind: int
    value: int  # of a VARINT
    start: int  # the span of any other kind's bytes
    end: int

    @property
    def tag(self) -> tuple[int, int]:
        return self.number, self.kind


class Reader:
    """Walks the fields of a seekable file."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self.size = file.seek(0, io.SEEK_END)
        self.whole = Field(0, SIZED, 0, 0, self.size)

    def fields(self, message: Field) -> Iterator[Field]:
        position = message.start
        while position < message.end:
            self._file.seek(position)
            number, kind = divmod(self._varint(), 8)
            if number == 0 or kind not in (VARINT, FIXED64, SIZED, FIXED32):
                raise WireError(f"it is damaged at byte {position:,}")
            value = self._varint() if kind in (VARINT, SIZED) else 0
            start = self._file.tell()
            end = start + {VARINT: 0, FIXED64: 8, SIZED: value, FIXED32: 4}[kind]
            if end > message.end:
                if message is self.whole:
                    raise self._cut(f"and needs at least {end:,}")
                raise WireError(f"it is damaged at byte {position:,}")
            yield Field(number, kind, value, start, end)
            position = end

    def raw(self, field: Field) -> bytes:
        self._file.seek(field.start)
        return self._file.read(field.end - field.start)

    def text(self, field: Field) -> str:
        return decode_text(self.raw(field))

    def array(self, field: Field, dtype: str) -> NDArray[Any]:
        buffer = np.empty(field.end - field.start, np.uint8)
        self._file.seek(field.start)
        if (
            self._file.readinto(buffer.data) != buffer.size
            or buffer.size % np.dtype(dtype).itemsize
        ):
            raise WireError(f"it is damaged at byte {field.start:,}")
        return buffer.view(dtype)

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._file.read(1)
            if not byte:
                raise self._cut("which end inside a field")
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise WireError(f"it is damaged at byte {self._file.tell():,}")

    def _cut(self, detail: str) -> WireError:
        return WireError(
            f"it is truncated: it has {self.size:,} bytes, {detail}. Copy or download it again"
        )


def sized(number: int, chunks: Chunks) -> Chunks:
    """`chunks` as the contents of field `number`, without copying them."""
    return [varint(number * 8 + SIZED) + varint(sum(map(len, chunks))), *chunks]


def varint(value: int) -> bytes:
    """Seven bits a byte, lowest first. All bytes but the last have their top bit set."""
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
