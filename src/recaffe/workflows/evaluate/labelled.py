"""Labelled images from class folders, a list or a database, in one form."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recaffe.data.database import DatabaseImages
from recaffe.data.examples import is_database
from recaffe.errors import DataError
from recaffe.formats.datasets.lists import ImageList
from recaffe.formats.files import PathLike, locate
from recaffe.vision.decode import ImageLike
from recaffe.vision.folders import class_folders


class Example(NamedTuple):
    # How a report names it.
    name: str
    image: ImageLike
    label: int


class Labelled(NamedTuple):
    size: int
    example: Callable[[int], Example]
    # The classes' names, where the data gives them.
    names: Sequence[str] = ()


def open_labelled(
    data: PathLike, root: PathLike | None, names: Sequence[str], classes: int, channels: int
) -> Labelled:
    """Open class folders, a list or a database as labelled images.

    `names` are the model's for its `classes`, if it has any. `root` is that of a list.
    """
    path = locate(data, None, "data")
    if is_database(path):
        return _from_database(DatabaseImages(path, channels))
    if path.is_dir():
        return _from_folders(path, names, classes)
    listing = ImageList(path, os.fspath(root or ""))

    def example(index: int) -> Example:
        entry = listing[index]
        beside = path.parent / entry.name
        file = listing.find(entry) or (os.path.join(root, entry.name) if root else str(beside))
        return Example(file, file, entry.label)

    return Labelled(len(listing), example)


def _from_database(records: DatabaseImages) -> Labelled:
    def example(index: int) -> Example:
        planes, label = next(records.read(np.array([index])))
        if planes.dtype != np.uint8 or len(planes) not in (1, 3):
            raise DataError(
                f"{records.describe(index)} is not an image. Score it with `caffe test`."
            )
        return Example(records.describe(index), planes.transpose(1, 2, 0), label)

    return Labelled(len(records), example)


def _from_folders(root: Path, names: Sequence[str], classes: int) -> Labelled:
    """The images of class folders.

    A folder's class is the one of its name, or of its number, or else of its place in order.
    """
    folders = class_folders(root)
    if names and set(folders) <= set(names):
        labels = [names.index(name) for name in folders]
    elif all(name.isdecimal() and int(name) < classes for name in folders):
        labels = [int(name) for name in folders]
    elif not names and len(folders) == classes:
        labels, names = list(range(classes)), list(folders)
    elif names:
        stranger = next(name for name in folders if name not in names)
        known = ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)
        raise DataError(f"{root / stranger}: the model has no such class, only {known}.")
    else:
        raise DataError(
            f"{root} has {len(folders)} class folders, and the model {classes} classes with no "
            "names. Give their names with --labels, or call the folders by their numbers."
        )
    examples = [
        Example(file, file, label)
        for files, label in zip(folders.values(), labels, strict=True)
        for file in files
    ]
    return Labelled(len(examples), examples.__getitem__, names)
