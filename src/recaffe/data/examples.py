"""A few examples of a net's input, spread evenly over a database or an array file."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.data.database import DatabaseImages
from recaffe.data.datum import describe_shape
from recaffe.errors import DataError, FileError
from recaffe.formats.files import reading

_DATABASE_FILES = ("data.mdb", "CURRENT")


def spread(total: int, most: int) -> list[int]:
    """Up to `most` evenly spaced indices, since sets are often sorted by class."""
    count = min(total, most)
    return [index * total // count for index in range(count)]


def is_database(path: Path) -> bool:
    return path.name == "data.mdb" or any((path / name).exists() for name in _DATABASE_FILES)


def records(path: Path, channels: int, most: int) -> tuple[int, Iterator[NDArray[Any]]]:
    """How many there are, and some of a database's images, as (channels, height, width)."""
    database = DatabaseImages(path, channels if channels in (1, 3) else None)

    def read(index: int) -> NDArray[Any]:
        image, _ = next(database.read(np.array([index])))
        if len(image) != channels:
            raise DataError(
                f"{database.describe(index)} is {describe_shape(image.shape)}, but the net takes "
                f"{channels} channel(s). Use the data that it was trained on."
            )
        return image

    indices = spread(len(database), most)
    return len(indices), map(read, indices)


def arrays(
    data: Path | NDArray[Any] | Mapping[str, NDArray[Any]], names: Sequence[str]
) -> dict[str, NDArray[Any]]:
    """For each input, its examples along the first axis, from memory or a .npy or .npz file."""
    path, stored = (data, _load(data)) if isinstance(data, Path) else ("the data", data)
    given = stored if isinstance(stored, Mapping) else {names[0]: stored}
    found = {name: np.asarray(array) for name, array in given.items()}
    if found.keys() != set(names):
        raise DataError(f"{path}: the net needs a .npz file of the arrays {', '.join(names)}.")
    counts = {array.shape[:1] for array in found.values()}
    are_numbers = all(array.dtype.kind in "biuf" for array in found.values())
    if len(counts) > 1 or counts & {(), (0,)} or not are_numbers:
        held = ", ".join(f"{array.dtype} {array.shape}" for array in found.values())
        raise DataError(
            f"{path} holds {held}. Give numbers, with equally many examples along each first axis."
        )
    return found


def _load(path: Path) -> NDArray[Any] | Mapping[str, NDArray[Any]]:
    try:
        with reading(path, "array file"):
            stored = np.load(path, mmap_mode="r")
            if isinstance(stored, np.ndarray):
                return stored
            with stored:
                return dict(stored)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise FileError(
            f"{path} is not a database, a folder of images, or a whole .npy or .npz file."
        ) from None
