"""A short way to a plain PNG's pixels. For a thumbnail, `Image.open` takes most of the time."""

import struct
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


def open_plain(contents: bytes) -> "Image | None":
    """Decode a small grey or RGB PNG. None for any other file, and for a damaged one."""
    import PIL.Image

    mode = _MODES.get(contents[24:29]) if contents.startswith(_START) else None
    if mode is None:
        return None
    size, place, stream = struct.unpack_from(">II", contents, 16), _FIRST_CHUNK, list[bytes]()
    if not 0 < size[0] * size[1] <= _MOST_PIXELS:
        return None
    try:
        while True:
            length, kind = struct.unpack_from(">I4s", contents, place)
            if kind == b"IEND":
                return PIL.Image.frombytes(mode, size, b"".join(stream), "zip", mode)
            if kind == b"IDAT":
                stream.append(contents[place + 8 : place + 8 + length])
            elif kind not in _IGNORED:
                return None
            place += length + 12
    except (struct.error, ValueError):
        return None
