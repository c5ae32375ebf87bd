"""A confusion matrix as a picture."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from recaffe.errors import UsageError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.files import PathLike
from recaffe.vision.decode import ENCODINGS
from recaffe.vision.folders import is_image
from recaffe.vision.fonts import open_font

_MOST_CLASSES, _MOST_LETTERS = 30, 28
_CELL, _GAP, _LETTERS = 44, 10, 14
_RIGHT, _WRONG = np.array([33, 102, 172]), np.array([190, 60, 30])


def check_name(path: PathLike) -> None:
    if not is_image(path):
        raise UsageError(f"{path} must be named as an image, such as confusion.png.")


def draw_confusion(
    counts: NDArray[np.intp], labels: Sequence[str], path: PathLike, font: PathLike | None
) -> None:
    """Write a confusion matrix as a picture.

    A cell's shade is its share of its row. Of many classes, the most confused are shown.
    """
    check_name(path)
    involved = counts.sum(0) + counts.sum(1)
    mistakes = involved - 2 * counts.diagonal()
    present = np.flatnonzero(involved)
    shown = np.sort(present[np.argsort(-mistakes[present], kind="stable")[:_MOST_CLASSES]])
    title = "Rows: the true class. Columns: the answer."
    if len(shown) < len(present):
        title += f" The {len(shown)} most confused of {len(present)} classes."
    # The numbers still tell classes apart where the font lacks their letters.
    names = [f"{index}  {' '.join(labels[index].split())[:_MOST_LETTERS]}" for index in shown]
    letters = open_font(os.fspath(font) if font else None, _LETTERS)
    left = 2 * _GAP + int(max(map(letters.getlength, names)))
    top, side = 4 * _GAP + 2 * _LETTERS, _CELL * len(shown)
    width = max(left + side, _GAP + int(letters.getlength(title))) + _GAP
    picture = Image.new("RGB", (width, top + side + _GAP), "white")
    pen = ImageDraw.Draw(picture)
    pen.text((_GAP, _GAP), title, "black", letters)
    for row, (truth, name) in enumerate(zip(shown, names, strict=True)):
        y = top + row * _CELL
        pen.text((_GAP, y + _CELL / 2), name, "black", letters, "lm")
        pen.text((left + (row + 0.5) * _CELL, top - _GAP / 2), str(truth), "black", letters, "md")
        for column, answer in enumerate(shown):
            x, count = left + column * _CELL, counts[truth, answer]
            # The root keeps a few mistakes among many images visible.
            depth = (count / max(counts[truth].sum(), 1)) ** 0.5
            shade = 255 + depth * ((_RIGHT if truth == answer else _WRONG) - 255)
            pen.rectangle((x, y, x + _CELL, y + _CELL), tuple(shade.astype(int).tolist()), "#ccc")
            if count:
                ink = "white" if depth > 0.75 else "black"
                pen.text((x + _CELL / 2, y + _CELL / 2), str(count), ink, letters, "mm")
    with atomic_file(path) as staged:
        picture.save(staged, ENCODINGS[Path(path).suffix[1:].lower()][0])
