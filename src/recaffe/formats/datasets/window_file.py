"""The window files of R-CNN, which the WindowData layer reads.

Each image has `# index`, its path, its channels, height and width, a count, and that many lines
of `label overlap x1 y1 x2 y2`. The corners are inclusive.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DataError, FileError
from recaffe.formats.datasets.lists import find_file, read_lines
from recaffe.formats.files import PathLike

WINDOW = np.dtype(
    [("image", "i4"), ("line", "i4"), ("label", "i4"), ("overlap", "f4"), ("box", "i4", 4)]
)


class WindowFile(NamedTuple):
    path: PathLike
    images: list[str]
    shapes: NDArray[np.int64]  # Each image's channels, height and width, as the file declares.
    windows: NDArray[np.void]


def read_windows(path: PathLike, root: str = "") -> WindowFile:
    lines = read_lines(path, "window file")
    images: list[str] = []
    shapes, windows = [], []
    for number, line in lines:
        if not line.startswith("#"):
            raise DataError(
                f"{path}:{number}: expected `# index`, not {line!r}. Is the count above too low?"
            )
        number, name = next(lines, (number, ""))
        image = find_file(root, name)
        if image is None:
            raise FileError(f"{path}:{number}: image {root + name!r} not found.")
        *shape, count = _header(lines, f"{path}:{number}")
        rows = list(islice(lines, count))
        if len(rows) < count:
            raise DataError(f"{path}: ends after {len(rows)} of the {count} windows of {name}.")
        windows.append(_windows(rows, len(images), path))
        images.append(image)
        shapes.append(shape)
    if not images:
        raise DataError(f"{path}: the window file is empty.")
    return WindowFile(path, images, np.array(shapes), np.concatenate(windows))


def _header(lines: Iterator[tuple[int, str]], place: str) -> list[int]:
    words: list[str] = []
    for _, line in lines:
        words += line.split()
        if len(words) >= 4:
            break
    if len(words) != 4 or not all(word.isdecimal() and len(word) < 10 for word in words):
        raise DataError(
            f"{place}: channels, height, width and a count of windows must follow the image, "
            f"not {' '.join(words)!r}."
        )
    return [int(word) for word in words]


def _windows(rows: list[tuple[int, str]], image: int, path: PathLike) -> NDArray[np.void]:
    windows = []
    for number, line in rows:
        try:
            label, overlap, *box = map(float, line.split())
            whole = [int(value) for value in (label, *box) if value == int(value)]
            usable = len(box) == 4 and len(whole) == 5 and max(map(abs, whole)) < 2**24
        except (ValueError, OverflowError):
            usable = False
        if not usable:
            raise DataError(
                f"{path}:{number}: expected `label overlap x1 y1 x2 y2`, all but the overlap "
                f"whole numbers, not {line!r}."
            )
        windows.append((image, number, whole[0], overlap, whole[1:]))
    return np.array(windows, WINDOW)
