"""The lettering of the pictures that we draw."""

from __future__ import annotations

import functools
from typing import Any

from PIL import ImageFont

from recaffe.errors import FileError


@functools.lru_cache(maxsize=8)
def open_font(path: str | None, size: int) -> Any:
    """A TrueType or OpenType file, or else Pillow's own font, which has only Latin letters."""
    try:
        return ImageFont.load_default(size) if path is None else ImageFont.truetype(path, size)
    except OSError:
        raise FileError(f"{path}: this is missing, or not a TrueType or OpenType font.") from None
