"""The images in an LMDB or LevelDB."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.data import datum
from recaffe.data.decoders import Decoders
from recaffe.data.images import Images
from recaffe.data.source import Batch
from recaffe.errors import DataError
from recaffe.formats.databases import Database, open_database
from recaffe.formats.files import PathLike
from recaffe.vision.decode import Decoder


class DatabaseImages(Images):
    """The records of an LMDB or LevelDB. Encoded ones get `channels`: 1, 3, or None as stored."""

    def __init__(self, path: PathLike, channels: int | None = None) -> None:
        self._database = open_database(path)
        self.backend = self._database.backend
        self._decoder = Decoder(channels)
        self._elsewhere, self.encoded = Decoders(), False
        first, _ = next(self.read(np.zeros(1, np.int64)))
        self.shape, self.dtype = first.shape, first.dtype.name
        self.encoded = datum.parse(self._database.value(0)).encoded
        is_raw = self.dtype == "uint8" and not self.encoded
        self._layout = datum.RawLayout(self.shape) if is_raw else None

    def __len__(self) -> int:
        return len(self._database)

    def describe(self, index: int) -> str:
        return self._database.describe(index)

    def read(self, indices: NDArray[np.int64]) -> Iterator[tuple[NDArray[Any], int]]:
        values = self._database.read(indices)
        stored = [values.value(row) for row in range(len(indices))]
        decode = functools.partial(_image_of, self._decoder)
        images = self._elsewhere(decode, stored) if self.encoded else [None] * len(stored)
        for index, value, image in zip(indices.tolist(), stored, images, strict=True):
            name = _Name(self._database, index)
            try:
                record = datum.parse(value)
                image = datum.to_array(record, self._decoder, name) if image is None else image
            except DataError as error:
                raise DataError(f"{name}: {error}.") from None
            yield image, record.label

    def read_raw(self, indices: NDArray[np.int64]) -> Batch | None:
        return self._layout.unpack(self._database.read(indices)) if self._layout else None


def _image_of(decoder: Decoder, value: bytes) -> NDArray[Any]:
    return datum.to_array(datum.parse(value), decoder, "")


class _Name:
    """A record's name, looked up only if a message needs it."""

    def __init__(self, database: Database, index: int) -> None:
        self._database, self._index = database, index

    def __str__(self) -> str:
        return self._database.describe(self._index)
