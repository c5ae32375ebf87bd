"""Short ways to a plain PNG's pixels. For a thumbnail, `Image.open` takes most of the time."""

import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_FIRST_CHUNK = 33
# By the header's last bytes: 8 bits a value, the colour type, and no interlacing.
_MODES = {b"\x08\0\0\0\0": "L", b"\x08\x02\0\0\0": "RGB"}
# These change no pixel.
_IGNORED = {b"pHYs", b"sRGB", b"gAMA", b"cHRM", b"tIME", b"bKGD"}
_MOST_PIXELS = 1 << 18
# The start of a zlib stream, and the most bytes in one of its uncompressed blocks.
_ZLIB_HEADER, _BLOCK_BYTES = b"\x78\x01", 0xFFFF

# Pillow's mode, the width and the height.
_Form = tuple[str, int, int]


def open_plain(contents: bytes) -> "Image | None":
    """Decode a small grey or RGB PNG. None for any other file, and for a damaged one."""
    parts = _parse(contents, _MOST_PIXELS)
    return _decode(*parts) if parts else None


def open_stacked(files: Sequence[bytes], most_pixels: int) -> Iterator[tuple[list[int], "Image"]]:
    """Decode the plain PNGs of each size as one tall image, and say which files it holds.

    Below each is a black row, which is what the next one's filters take to be above it.
    """
    groups: dict[_Form, dict[int, bytes]] = defaultdict(dict)
    for number, contents in enumerate(files):
        if parts := _parse(contents, most_pixels):
            (mode, width, height), stream = parts
            # A row begins with the number of its filter.
            row_bytes = 1 + width * len(mode)
            with suppress(zlib.error):
                rows = zlib.decompressobj().decompress(stream, height * row_bytes)
                if len(rows) == height * row_bytes:
                    groups[parts[0]][number] = rows + bytes(row_bytes)
    for (mode, width, height), group in groups.items():
        stream = _as_zlib(b"".join(group.values()))
        if stack := _decode((mode, width, (height + 1) * len(group)), stream):
            yield list(group), stack


def _parse(contents: bytes, most_pixels: int) -> tuple[_Form, bytes] | None:
    """A plain PNG's form and its compressed rows."""
    mode = _MODES.get(contents[24:29]) if contents.startswith(_START) else None
    if mode is None:
        return None
    width, height = struct.unpack_from(">II", contents, 16)
    if not 0 < width * height <= most_pixels:
        return None
    place, stream = _FIRST_CHUNK, []
    while place + 8 <= len(contents):
        length, kind = struct.unpack_from(">I4s", contents, place)
        if kind == b"IDAT":
            stream.append(contents[place + 8 : place + 8 + length])
        elif kind == b"IEND":
            return (mode, width, height), b"".join(stream)
        elif kind not in _IGNORED:
            break
        place += length + 12
    return None


def _decode(form: _Form, stream: bytes) -> "Image | None":
    import PIL.Image

    try:
        return PIL.Image.frombytes(form[0], form[1:], stream, "zip", form[0])
    except ValueError:
        return None


def _as_zlib(data: bytes) -> bytes:
    """Bytes as the start of a zlib stream, for Pillow, which stops reading at the last row.

    Even with no compression, `zlib.compress` takes longer than the decoding.
    """
    parts = [_ZLIB_HEADER]
    for start in range(0, len(data), _BLOCK_BYTES):
        block = data[start : start + _BLOCK_BYTES]
        parts += struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF), block
    return b"".join(parts)
