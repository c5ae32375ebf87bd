"""Labelled boxes on a picture."""

from __future__ import annotations

import colorsys
import os
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from recaffe.detection.results import Detections
from recaffe.formats.files import PathLike
from recaffe.vision.decode import Pixels
from recaffe.vision.fonts import open_font

# Hues this far apart never repeat, and neighbours differ well.
_GOLDEN_RATIO = 0.618034


def draw(
    image: Pixels,
    found: Detections,
    names: Mapping[int, str] | None = None,
    font: PathLike | None = None,
) -> Pixels:
    """A copy of a (height, width, 3) image. The built-in font has only Latin letters."""
    picture = Image.fromarray(np.ascontiguousarray(image))
    pen, size = ImageDraw.Draw(picture), max(11, min(picture.size) // 32)
    letters, tall = open_font(os.fspath(font) if font else None, size), size * 4 // 3
    # The best comes last, and so lies on top.
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    for (left, top, right, bottom), score, label in reversed(list(rows)):
        shade = colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.65, 1)
        colour = tuple(round(255 * part) for part in shade)
        pen.rectangle((left, top, max(left, right), max(top, bottom)), None, colour, size // 8 + 1)
        text = " ".join(f"{(names or {}).get(label, label)} {score:.2f}".split())
        wide = pen.textlength(text, letters) + 6
        x, y = max(0, min(left, picture.width - wide)), max(0, top - tall)
        pen.rectangle((x, y, x + wide, y + tall), colour)
        pen.text((x + 3, y + size // 12), text, "black", letters)
    return np.array(picture)
