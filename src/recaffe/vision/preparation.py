"""From pictures to a net's input, in two halves.

The host decodes and resizes, and leaves bytes. The rest is ops, compiled into the net's plan, so
that only those bytes travel to the device.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DataError, FileError, ShapeError, UsageError
from recaffe.formats.caffe.blobs import read_blob
from recaffe.formats.files import reading
from recaffe.formats.model_file import ImageSettings
from recaffe.graph import functions as fn
from recaffe.graph.tensor import Tensor
from recaffe.vision.decode import MAX_PIXELS, Decoder, ImageLike, Pixels
from recaffe.vision.normalize import normalize
from recaffe.vision.resize import Sampling, resize, resize_into

Size = tuple[int, int]
# Darknet fills a letterbox's bars with mid grey, which no byte holds.
_BAR = 127.5


class Placement(NamedTuple):
    """Where the whole picture lies in the net's input. A crop leaves part of it outside."""

    top: int
    left: int
    height: int
    width: int


def letterboxed(image_size: Sequence[int], input_size: Sequence[int]) -> Placement:
    """Where an image lies if it keeps its proportions and is centred, as in Darknet."""
    (rows, columns), (height, width) = image_size, input_size
    tall = max(1, min(height, rows * width // columns))
    wide = max(1, min(width, columns * height // rows))
    return Placement((height - tall) // 2, (width - wide) // 2, tall, wide)


class Prepared(NamedTuple):
    """One picture, as the host leaves it."""

    pixels: Pixels
    placement: Placement
    # The picture's own.
    size: Size


class ImageBatch(NamedTuple):
    """What is sent to the device."""

    # (images, planes, height, width, values of a pixel), so planar or interleaved.
    pixels: Pixels
    # A `Placement` for each image, which only a letterbox needs.
    placements: NDArray[np.float32] | None = None


class Preparation:
    """Resize, crop the centre, order the channels, subtract the mean and scale. It never mirrors.

    `shape` is the (channels, height, width) of the net's input. `stored_size` is one that pictures
    get first, as the training's records did. Arrays are blue first, unless `arrays_are_rgb`.
    """

    def __init__(
        self,
        settings: ImageSettings,
        shape: Sequence[int],
        *,
        stored_size: Size | None = None,
        arrays_are_rgb: bool = False,
    ) -> None:
        channels, usual = shape[0], (shape[1], shape[2])
        size, crop = _sides("size", settings.size), _sides("crop", settings.crop)
        self._shorter_side = size[0] if size and np.ndim(settings.size or 0) == 0 else None
        self._resized = None if self._shorter_side else size or (None if crop else usual)
        self._size = crop or self._resized or usual
        # The shape of each result.
        self.shape = (channels, *self._size)
        self.has_letterbox = bool(settings.letterbox)
        self._arrays_are_rgb, self.is_rgb = arrays_are_rgb, bool(settings.rgb)
        self._decoder = Decoder(channels, stored_size)
        if not all(self._size):
            raise UsageError("the input has no height and width of its own; give a size")
        if self.has_letterbox and (crop or self._shorter_side):
            raise UsageError(
                "a letterbox shows the whole picture: give a height and a width, no crop"
            )
        if size and crop and (size[0] < crop[0] or size[1] < crop[1]):
            raise UsageError(f"the crop {crop} does not fit in the size {size}")
        self.mean = self._cropped_mean(settings.mean, stored_size)
        std = _by_channel("std", 1 if settings.std is None else settings.std, channels)
        if not (std > 0).all():
            raise UsageError(f"std must be positive, not {settings.std!r}")
        self.scale = np.float32(1 if settings.scale is None else settings.scale) / std

    def __call__(self, image: ImageLike) -> Prepared:
        """The host's half, for one picture. Any thread may call it."""
        if self.shape[0] not in (1, 3):
            raise UsageError(f"the net's input has {self.shape[0]} channels, and images 1 or 3")
        pixels = self._decoder.load(image, is_rgb=self._arrays_are_rgb)
        return self.of_planes(pixels, f"{image}: " if isinstance(image, str | os.PathLike) else "")

    def of_planes(self, pixels: NDArray[Any], place: str = "") -> Prepared:
        """The same for a record of (channels, height, width), blue first, which may be floats."""
        pixels = pixels[::-1] if self._arrays_are_rgb else pixels
        size = pixels.shape[1], pixels.shape[2]
        top, left, height, width = placement = self._place(size)
        if self.has_letterbox:
            result = np.zeros(self.shape, pixels.dtype)
            resize_into(pixels, result[:, top : top + height, left : left + width])
        elif height < self._size[0] or width < self._size[1]:
            raise DataError(
                f"{place}the image is {height}x{width}, and {self._size[0]}x{self._size[1]} are "
                "cropped from it without resizing. Use a larger image, or give a size."
            )
        elif (height, width) == size:
            result = pixels[:, -top : self._size[0] - top, -left : self._size[1] - left]
        else:
            result = np.empty(self.shape, pixels.dtype)
            shown = Sampling(height / size[0], -top), Sampling(width / size[1], -left)
            resize_into(pixels, result, shown)
        return Prepared(result, placement, size)

    def batch(self, images: Sequence[Prepared]) -> ImageBatch:
        pixels = np.empty((len(images), *self.shape, 1), np.uint8)
        for target, image in zip(pixels, images, strict=True):
            target[..., 0] = image.pixels
        if not self.has_letterbox:
            return ImageBatch(pixels)
        return ImageBatch(
            pixels, np.array([x.placement for x in images], np.float32).reshape(-1, 4)
        )

    def as_it_is(self, images: Pixels) -> ImageBatch | None:
        """An array of (images, height, width, channels), if the host need not touch it."""
        return ImageBatch(images[:, None]) if self.takes_as_it_is(images.shape[1:]) else None

    def takes_as_it_is(self, shape: Sequence[int]) -> bool:
        """Whether the device can do all that a picture of (height, width, channels) needs."""
        size = shape[0], shape[1]
        is_sized = self._place(size)[2:] == size and self._decoder.size in (None, size)
        covers = size[0] >= self._size[0] and size[1] >= self._size[1]
        has_channels = shape[2] == self.shape[0] and self.shape[0] in (1, 3)
        return is_sized and covers and has_channels and not self.has_letterbox

    def trace(self, pixels: Tensor, placements: Tensor | None = None) -> Tensor:
        """The device's half, from an `ImageBatch` to the net's input."""
        (count, _, *size, _), (channels, height, width) = pixels.shape, self.shape
        x = pixels.permute((0, 1, 4, 2, 3)).reshape((count, channels, *size))
        x = x.box((0, 0, (size[0] - height) // 2, (size[1] - width) // 2), (count, *self.shape))
        if placements is not None:
            x = fn.where(_inside(placements, self._size), x, _BAR)

        def normalized(part: Tensor, wanted: slice) -> Tensor:
            mean, scale = (part.graph.constant(a[None, wanted]) for a in (self.mean, self.scale))
            return normalize(part, mean, scale)

        if self.is_rgb == self._arrays_are_rgb or channels == 1:
            return normalized(x, slice(None))
        planes = [normalized(x.slice(1, 2 - c, 3 - c), slice(c, c + 1)) for c in range(3)]
        return fn.concatenate(planes, 1)

    def floats(self, image: ImageLike) -> NDArray[np.float32]:
        """Both halves on the host, for those who want to see the net's input."""
        return self.floats_of(self(image))

    def floats_of(self, prepared: Prepared) -> NDArray[np.float32]:
        pixels, (top, left, height, width), _ = prepared
        x = pixels[:: 1 if self.is_rgb == self._arrays_are_rgb else -1].astype(np.float32)
        if self.has_letterbox:
            x[:, :top] = x[:, top + height :] = x[:, :, :left] = x[:, :, left + width :] = _BAR
        return normalize(x, self.mean, self.scale)

    def _place(self, size: Size) -> Placement:
        (rows, columns), (height, width) = size, self._size
        if self.has_letterbox:
            return letterboxed(size, self._size)
        if side := self._shorter_side:
            size = rows * side // min(size), columns * side // min(size)
        tall, wide = self._resized or size
        return Placement(-((tall - height) // 2), -((wide - width) // 2), tall, wide)

    def _cropped_mean(self, given: Any, stored_size: Size | None) -> NDArray[np.float32]:
        channels, height, width = self.shape
        is_file = isinstance(given, str | os.PathLike)
        mean = _read_mean(given) if is_file else 0 if given is None else given
        if np.ndim(mean) < 3:
            return _by_channel("mean", mean, channels)
        image = np.asarray(mean, np.float32)
        if image.shape[:-3] not in ((), (1,)) or image.shape[-3] not in (1, channels):
            raise ShapeError(
                f"{given if is_file else 'the mean'} holds {image.shape}, which is not one image "
                f"of the input's {channels} channel(s). Use the mean of the training data."
            )
        tall, wide = self._resized or stored_size or np.maximum(image.shape[-2:], self._size)
        top, left = (tall - height) // 2, (wide - width) // 2
        whole = resize(image.reshape(image.shape[-3:]), tall, wide)
        return np.broadcast_to(whole[:, top : top + height, left : left + width], self.shape)


def _inside(placements: Tensor, size: Size) -> Tensor:
    """1 where each image lies, and 0 on its bars."""
    count, graph = placements.shape[0], placements.graph
    top, left, height, width = (
        placements.slice(1, k, k + 1).reshape((count, 1, 1, 1)) for k in range(4)
    )
    rows = graph.constant(np.arange(size[0]).reshape(1, 1, -1, 1)) - top
    columns = graph.constant(np.arange(size[1]).reshape(1, 1, 1, -1)) - left
    return (rows >= 0) * (rows < height) * ((columns >= 0) * (columns < width))


def _sides(name: str, given: int | Sequence[int] | None) -> Size | None:
    if given is None:
        return None
    sides = np.ravel(given)
    is_sound = sides.dtype.kind in "iu" and sides.size in (1, 2) and (sides > 0).all()
    if not is_sound or int(sides[0]) * int(sides[-1]) > MAX_PIXELS:
        raise UsageError(
            f"{name} must be a height and a width, or one side, of at most {MAX_PIXELS:,} "
            f"pixels in all; not {given!r}"
        )
    return int(sides[0]), int(sides[-1])


def _by_channel(name: str, given: Any, channels: int) -> NDArray[np.float32]:
    values = np.ravel(np.asarray(given, np.float32))
    if len(values) not in (1, channels):
        raise UsageError(
            f"{name} needs one value, or one for each of {channels} channels, but is given "
            f"{len(values)} times"
        )
    if not np.isfinite(values).all():
        raise UsageError(f"{name} must be finite, not {given!r}")
    return np.broadcast_to(values.reshape(-1, 1, 1), (channels, 1, 1))


def _read_mean(path: str | os.PathLike[str]) -> NDArray[Any]:
    if Path(path).suffix.lower() != ".npy":
        return read_blob(path)
    try:
        with reading(path, "mean file"):
            return np.asarray(np.load(path))
    except (ValueError, EOFError):
        raise FileError(f"{path} is not a whole .npy file of numbers.") from None
