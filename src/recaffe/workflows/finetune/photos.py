"""Splitting class folders, and storing their photos in a database for each phase."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recaffe.data import datum
from recaffe.data.threads import map_on_threads
from recaffe.errors import DataError, FileError
from recaffe.formats.databases import create_database
from recaffe.vision.decode import encode
from recaffe.vision.preparation import Preparation

log = logging.getLogger(__name__)

# Beyond this, records are stored as JPEG files and not as pixels.
_MOST_RAW_BYTES = 2 << 30


class Photo(NamedTuple):
    path: str
    label: int


def split(
    classes: Mapping[str, Sequence[str]], share: float, seed: int
) -> tuple[list[Photo], list[Photo]]:
    """Shuffled photos to train on, and that `share` of each class, at least one, to test on."""
    random = np.random.default_rng(seed)
    training: list[Photo] = []
    testing: list[Photo] = []
    for label, (name, files) in enumerate(classes.items()):
        if len(files) < 2:
            raise DataError(
                f"The class {name!r} has one photo. It needs one to learn from and one to test "
                "on at the least; add more, or remove its folder."
            )
        photos = [Photo(files[index], label) for index in random.permutation(len(files))]
        held = min(max(round(share * len(files)), 1), len(files) - 1)
        testing += photos[:held]
        training += photos[held:]
    return [training[index] for index in random.permutation(len(training))], testing


def store(
    photos: Sequence[Photo],
    database: Path,
    preparation: Preparation,
    advance: Callable[[int], None],
) -> list[Photo]:
    """Write photos to a database, and return those stored. The others are logged as unreadable."""
    is_raw = len(photos) * math.prod(preparation.shape) <= _MOST_RAW_BYTES

    def record(photo: Photo) -> bytes | Exception:
        try:
            pixels = preparation(photo.path).pixels
        except (DataError, FileError) as error:
            return error
        if is_raw:
            return datum.pack_array(pixels, photo.label)
        return datum.pack_file(encode(pixels, "jpg"), photo.label)

    stored: list[Photo] = []
    with create_database(database, "lmdb", overwrite=True) as writer:
        for photo, value in zip(photos, map_on_threads(record, photos), strict=True):
            if isinstance(value, Exception):
                log.warning("Skipped %s", value)
            else:
                writer.put(b"%08d" % len(stored), value)
                stored.append(photo)
            advance(1)
        if not stored:
            raise DataError(f"None of the {len(photos)} photos for {database.name} could be read.")
    return stored
