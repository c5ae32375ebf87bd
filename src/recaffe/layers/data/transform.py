"""`transform_param`, in ops: top = (mirror(crop(resize(x) - mean))) * scale."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from recaffe.data.images import Geometry
from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.blobs import read_blob
from recaffe.formats.datum import describe_shape
from recaffe.formats.files import locate
from recaffe.formats.images import MAX_PIXELS
from recaffe.formats.resize import resize, taps
from recaffe.formats.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor, replaced
from recaffe.layers.base import Context

log = logging.getLogger(__name__)


def size_setting(settings: Message, height: str, width: str) -> tuple[int, int] | None:
    """Two fields that are given together or not at all."""
    size = getattr(settings, height), getattr(settings, width)
    if any(size) and not all(size):
        raise DefinitionError(f"give both {height} and {width}, or neither")
    if size[0] * size[1] > MAX_PIXELS:
        raise DefinitionError(f"{height} by {width} is beyond the limit of {MAX_PIXELS:,} pixels")
    return size if any(size) else None


def read_mean(settings: Message, channels: int, folder: Path | None) -> NDArray[np.float32] | None:
    """The mean image, or the mean values as an image of one pixel."""
    values = np.array(settings.mean_value, np.float32)
    if not settings.HasField("mean_file"):
        if len(values) not in (0, 1, channels):
            raise DefinitionError(
                f"mean_value is given {len(values)} times; give it once, or once for each of the "
                f"{channels} channel(s)"
            )
        return values.reshape(-1, 1, 1) if len(values) else None
    if len(values):
        raise DefinitionError("give mean_file or mean_value, but not both")
    log.info("Loading mean file from: %s", settings.mean_file)
    mean = read_blob(locate(settings.mean_file, folder, "mean file"))
    if mean.shape[:-3] not in ((), (1,)) or mean.ndim < 3:
        raise ShapeError(f"{settings.mean_file} holds {mean.shape}, which is not one image")
    return mean.reshape(mean.shape[-3:])


class Transform:
    """For images that are stored as `shape`, the first of which `origin` names."""

    def __init__(self, settings: Message, context: Context, shape: Shape, origin: str) -> None:
        self.geometry = Geometry(
            resize=size_setting(settings, "resize_height", "resize_width"),
            mean_file=settings.mean_file or None,
            crop=(settings.crop_size,) * 2 if settings.crop_size else None,
            random_crop=context.training,
            mirror=settings.mirror,
        )
        self._scale: float = settings.scale
        self._mean = read_mean(settings, shape[0], context.folder)
        if self._mean is not None and self.geometry.mean_file:
            size = self.geometry.resize or shape[1:]
            if self._mean.shape not in (shape, (shape[0], *size)):
                raise ShapeError(
                    f"the mean in {settings.mean_file} is {describe_shape(self._mean.shape)}, but "
                    f"{origin} is {describe_shape(shape)}. Run compute_image_mean on this data, "
                    "or use mean_value"
                )
            self._mean = resize(self._mean, *size)

    def __call__(self, images: Tensor, placements: Tensor | None) -> Tensor:
        """`placements` has each crop's top and left, and 1 to mirror it. Without, it is centred."""
        size = self.geometry.resize or images.shape[2:]
        crop = self.geometry.crop or size
        corner = [(whole - part) // 2 for whole, part in zip(size, crop, strict=True)]
        rows = images.graph.constant(np.arange(crop[0]).reshape(1, 1, -1, 1))
        columns = images.graph.constant(np.arange(crop[1]).reshape(1, 1, 1, -1))
        if placements is None:
            rows, columns = rows + corner[0], columns + corner[1]
        else:
            top, left, flip = per_sample(placements)
            rows, columns = top + rows, left + fn.where(flip, crop[1] - 1 - columns, columns)

        def cut(x: Tensor) -> Tensor:
            if placements is None:
                return x.box((0, 0, *corner), (*x.shape[:2], *crop))
            return fn.gather(x, {2: rows, 3: columns})

        if size == images.shape[2:]:
            pixels = cut(images)
        else:
            pixels = _resized(images, size, {2: rows, 3: columns})
        if self._mean is not None:
            mean = images.graph.constant(self._mean[None])
            pixels = pixels - (cut(mean) if self.geometry.mean_file else mean)
        return pixels * self._scale


def per_sample(table: Tensor) -> list[Tensor]:
    """The columns of (N, K), each shaped to broadcast over a batch of images."""
    count, width = table.shape
    return [table.slice(1, k, k + 1).reshape((count, 1, 1, 1)) for k in range(width)]


def _resized(images: Tensor, size: Shape, wanted: dict[int, Tensor]) -> Tensor:
    """The `wanted` rows and columns of the images at `size`. The rest is never computed."""
    x = images
    # Scattered reads along a row are the slow part, so they go where there are fewer rows.
    for axis in (3, 2) if images.shape[2] < size[0] else (2, 3):
        shape = replaced((1, 1, 1, 1), axis, size[axis - 2])
        before, after, weight = (
            fn.gather(x.graph.constant(table.reshape(shape)), {axis: wanted[axis]})
            for table in taps(images.shape[axis], size[axis - 2])
        )
        start = fn.gather(x, {axis: before})
        x = start + (fn.gather(x, {axis: after}) - start) * weight
    return fn.floor(x + 0.5) if images.dtype == "uint8" else x
