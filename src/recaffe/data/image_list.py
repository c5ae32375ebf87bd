"""The image files that a list names."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.data.decoders import Decoders
from recaffe.data.images import Images
from recaffe.errors import DataError, FileError
from recaffe.formats.datasets.lists import ImageList
from recaffe.vision.decode import Decoder


class ListedImages(Images):
    """The images that a list names. All are looked for at the start, not hours into training."""

    def __init__(self, listing: ImageList, decoder: Decoder) -> None:
        self._listing, self._decoder, self._elsewhere = listing, decoder, Decoders()
        missing = (index for index in range(len(listing)) if not listing.find(listing[index]))
        if (first := next(missing, None)) is not None:
            raise FileError(
                f"{self.describe(first)}: image not found ({1 + sum(1 for _ in missing)} of "
                f"{len(listing)} are missing). Correct root_folder or the list."
            )
        self.shape = next(self.read(np.zeros(1, np.int64)))[0].shape

    def __len__(self) -> int:
        return len(self._listing)

    def describe(self, index: int) -> str:
        return self._listing.describe(self._listing[index])

    def read(self, indices: NDArray[np.int64]) -> Iterator[tuple[NDArray[Any], int]]:
        entries = [self._listing[index] for index in indices.tolist()]
        paths = [self._listing.find(entry) or entry.name for entry in entries]
        # A worker stays in the folder that it started in.
        images = self._elsewhere(self._decoder.read, [os.path.abspath(path) for path in paths])
        for entry, path, image in zip(entries, paths, images, strict=True):
            try:
                image = self._decoder.read(path) if image is None else image
            except (DataError, FileError) as error:
                raise type(error)(f"{self._listing.path}:{entry.line}: {error}") from None
            yield image, entry.label
