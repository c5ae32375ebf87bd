"""Batches of labelled images, left as stored for the device to resize, crop and mirror."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.data.datum import describe_shape
from recaffe.data.sampling import Order, Samples
from recaffe.data.source import Batch, Loader, Schedule, Spread
from recaffe.errors import DataError
from recaffe.vision.resize import resize

_CHEAP_BYTES = 1 << 20


class Images(ABC):
    """Numbered records, each a (channels, height, width) image and a label."""

    shape: tuple[int, ...]  # These describe the first record.
    dtype: str = "uint8"
    encoded: bool = True

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def describe(self, index: int) -> str: ...

    @abstractmethod
    def read(self, indices: NDArray[np.int64]) -> Iterator[tuple[NDArray[Any], int]]: ...

    def read_raw(self, indices: NDArray[np.int64]) -> Batch | None:
        """Images and labels as two arrays, if there is a quick way to them."""
        return None


@dataclass(frozen=True)
class Geometry:
    """What happens to each image, in this order."""

    resize: tuple[int, int] | None = None
    mean_file: str | None = None  # A mean image ties every record to the first one's size.
    crop: tuple[int, int] | None = None
    random_crop: bool = False
    mirror: bool = False

    @property
    def is_random(self) -> bool:
        return self.mirror or (self.random_crop and self.crop is not None)

    def windows(self, size: tuple[int, ...], random: NDArray[np.int64]) -> NDArray[np.int64]:
        """The crops of images of this (height, width), as rows of tops and of lefts."""
        size = self.resize or size
        slack = np.subtract(size, self.crop or size)[:, None]
        if self.random_crop:
            return np.asarray(random[:2] % (slack + 1))
        return np.broadcast_to(slack // 2, random[:2].shape)


class ImageLoader(Loader):
    """Batches of images, float32 labels and, if the geometry is random, placements.

    A placement is the crop's top, its left, and 1 to mirror it. Only where a batch has records
    of another size than the first does the host resize or crop them, so that they stack.
    """

    def __init__(
        self, images: Images, geometry: Geometry, shuffle: bool = False, prefetch: int = 4
    ) -> None:
        self.images, self.geometry = images, geometry
        self._order = Order([len(images)], shuffle)
        self._prefetch = max(prefetch, 1)
        self._check(0, images.shape)

    def __len__(self) -> int:
        return len(self.images)

    def layout(self, batch_size: int) -> list[tuple[tuple[int, ...], str]]:
        arrays = [((batch_size, *self.images.shape), self.images.dtype), ((batch_size,), "float32")]
        return [*arrays, ((batch_size, 3), "float32")] if self.geometry.is_random else arrays

    def schedule(self, batch_size: int) -> Schedule:
        batch_bytes = batch_size * int(np.prod(self.images.shape))
        if self.images.encoded or batch_bytes > _CHEAP_BYTES:
            return Schedule(ahead=self._prefetch)
        return Schedule(batches=min(_CHEAP_BYTES // batch_bytes, 64), ahead=0)

    def advice(self) -> str:
        if not self.images.encoded:
            return super().advice()
        return (
            "Decoding pictures is slow: store them raw, at the size that training needs, with "
            "convert_imageset --resize_height --resize_width and without --encoded"
        )

    def load(self, samples: Samples, spread: Spread) -> Batch | None:
        indices = self._order.records(samples)
        geometry = self.geometry
        random = samples.random(3) if geometry.is_random else np.zeros((3, len(indices)), np.int64)
        batch = self.images.read_raw(indices)
        if batch is None:
            if len(indices) > samples.batch_size:
                return None
            batch = self._assemble(indices, random, spread)
        if not geometry.is_random:
            return batch
        flips = random[2] % 2 * geometry.mirror
        placements = np.column_stack([*geometry.windows(batch[0].shape[2:], random), flips])
        return (*batch, placements.astype(np.float32))

    def _assemble(
        self, indices: NDArray[np.int64], random: NDArray[np.int64], spread: Spread
    ) -> Batch:
        def read(part: slice) -> list[tuple[NDArray[Any], int, bool]]:
            records = []
            for row, (image, label) in enumerate(self.images.read(indices[part]), part.start):
                usual = image.shape == self.images.shape
                if not usual:
                    self._check(int(indices[row]), image.shape)
                records.append((image if usual else self._fit(image, random, row), label, usual))
            return records

        def fit_the_rest(part: slice) -> list[NDArray[Any]]:
            rows = range(len(images))[part]
            return [self._fit(images[i], random, i) if usual[i] else images[i] for i in rows]

        images, labels, usual = map(list, zip(*spread(read, len(indices)), strict=True))
        if not all(usual):
            images = spread(fit_the_rest, len(images))
        for index, image in zip(indices.tolist(), images, strict=True):
            if image.shape != images[0].shape:
                raise DataError(
                    f"{self.images.describe(index)} is {describe_shape(image.shape)}, but its "
                    f"batch began with {describe_shape(images[0].shape)}. Give transform_param a "
                    "crop_size, or a resize_height and resize_width, or resize the images."
                )
        return np.stack(images), np.array(labels, np.float32)

    def _fit(self, image: NDArray[Any], random: NDArray[np.int64], row: int) -> NDArray[Any]:
        geometry = self.geometry
        if geometry.resize:
            return resize(image, *geometry.resize)
        if geometry.crop:
            top, left = geometry.windows(image.shape[1:], random[:, row : row + 1])[:, 0]
            return image[:, top : top + geometry.crop[0], left : left + geometry.crop[1]].copy()
        return image

    def _check(self, index: int, shape: tuple[int, ...]) -> None:
        geometry, first = self.geometry, self.images.shape
        size = geometry.resize or shape[1:]
        if shape[0] != first[0]:
            fault = f"the first record is {describe_shape(first)}"
            if self.images.encoded:
                fault += ". Set force_color or force_gray in transform_param"
        elif geometry.mean_file and not geometry.resize and shape != first:
            fault = f"the mean in {geometry.mean_file} is {describe_shape(first)}. Use mean_value"
        elif geometry.crop and (geometry.crop[0] > size[0] or geometry.crop[1] > size[1]):
            fault = f"the crop of {describe_shape(geometry.crop)} does not fit in "
            fault += f"{describe_shape(size)}. Use a smaller crop_size, or larger images"
        else:
            return
        raise DataError(f"{self.images.describe(index)} is {describe_shape(shape)}, but {fault}.")
