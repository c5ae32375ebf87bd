"""`transform_param`, in ops: top = (mirror(crop(resize(x) - mean))) * scale."""

from __future__ import annotations

import copy
import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from recaffe.data.datum import describe_shape
from recaffe.data.images import Geometry
from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.blobs import read_blob
from recaffe.formats.caffe.schema import Message
from recaffe.formats.files import locate
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor, replaced
from recaffe.layers.base import Context
from recaffe.vision.crops import Crop
from recaffe.vision.decode import MAX_PIXELS
from recaffe.vision.normalize import normalize
from recaffe.vision.resize import WEIGHT_ONE, resize, taps

log = logging.getLogger(__name__)


def size_setting(settings: Message, height: str, width: str) -> tuple[int, int] | None:
    """The size in two fields, which are given together or not at all."""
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
    """`transform_param` in ops, for images stored as `shape`. `origin` names the first."""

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

    @classmethod
    def after_the_host(
        cls, settings: Message, context: Context, shape: Shape, origin: str
    ) -> Transform:
        """The transform of images that the host has cut to `shape`. A larger mean is centred."""
        uncut = copy.deepcopy(settings)
        for field in ("crop_size", "mean_file", "mean_value"):
            uncut.ClearField(field)
        transform = cls(uncut, context, shape, origin)
        transform._mean = mean = read_mean(settings, shape[0], context.folder)
        if mean is not None and settings.mean_file:
            top, left = np.subtract(mean.shape[1:], shape[1:]) // 2
            if len(mean) != shape[0] or min(top, left) < 0:
                raise ShapeError(
                    f"the mean in {settings.mean_file} is {describe_shape(mean.shape)}, but "
                    f"{origin} becomes {describe_shape(shape)}. Use mean_value"
                )
            transform._mean = Crop(top, left, shape[1], shape[2])(mean)
            transform.geometry = Geometry(mean_file=settings.mean_file)
        return transform

    def __call__(self, images: Tensor, placements: Tensor | None) -> Tensor:
        """Resize, crop, mirror and normalise a batch.

        `placements` has each crop's top and left, and 1 to mirror it. Without, it is centred.
        """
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
        mean = None if self._mean is None else images.graph.constant(self._mean[None])
        if mean is not None and self.geometry.mean_file:
            mean = cut(mean)
        return normalize(pixels, mean, self._scale)


def per_sample(table: Tensor) -> list[Tensor]:
    """The columns of (N, K), each shaped to broadcast over a batch of images."""
    count, width = table.shape
    return [table.slice(1, k, k + 1).reshape((count, 1, 1, 1)) for k in range(width)]


def _resized(images: Tensor, size: Shape, wanted: dict[int, Tensor]) -> Tensor:
    """`vision.resize` in ops, for only the `wanted` rows and columns of the images at `size`."""
    is_bytes = images.dtype == "uint8"

    def lookups(axis: int) -> list[Tensor]:
        sources, weights = taps(images.shape[axis], size[axis - 2])
        tables = *sources.T, *(np.rint(weights * WEIGHT_ONE) if is_bytes else weights).T
        shape = replaced((1, 1, 1, 1), axis, size[axis - 2])
        constants = (images.graph.constant(table.reshape(shape)) for table in tables)
        return [fn.gather(constant, {axis: wanted[axis]}) for constant in constants]

    *rows, upper, lower = lookups(2)
    left, right, first, second = lookups(3)

    def across(x: Tensor) -> Tensor:
        blend = fn.gather(x, {3: left}) * first + fn.gather(x, {3: right}) * second
        return fn.floor(blend * (1 / 16)) if is_bytes else blend

    # Scattered reads along a row are the slow part, so they go where there are fewer rows.
    if images.shape[2] < 2 * size[0]:
        wide = across(images)
        above, below = (fn.gather(wide, {2: row}) for row in rows)
    else:
        above, below = (across(fn.gather(images, {2: row})) for row in rows)
    if not is_bytes:
        return above * upper + below * lower
    return fn.floor((_high_half(above, upper) + _high_half(below, lower) + 2) * (1 / 4))


def _high_half(value: Tensor, weight: Tensor) -> Tensor:
    """value * weight >> 16, in two parts, since the product has more bits than float32."""
    high = fn.floor(value * (1 / 256))
    return fn.floor(
        (high * weight + fn.floor((value - high * 256) * weight * (1 / 256))) * (1 / 256)
    )
