"""Doing to an image file what a training definition's TEST phase does to its records."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from recaffe.api.deploy import open_source, stated_shape
from recaffe.data.images import ImageLoader
from recaffe.errors import DataError, FileError, ShapeError, UsageError
from recaffe.formats.datum import describe_shape
from recaffe.formats.files import PathLike
from recaffe.formats.images import Decoder
from recaffe.formats.resize import resize
from recaffe.formats.schema import Message
from recaffe.graph.ops import Shape
from recaffe.layers.data.source import SourceLayer
from recaffe.layers.data.transform import read_mean
from recaffe.net.site import errors_at

# How many records are looked at to learn whether they have one size.
_SAMPLES = 16


class Preprocessing:
    """Resize as the records were, subtract the mean, crop the centre and scale. It never mirrors.

    `stored` is the records' shape, for when the data and the settings do not tell it.
    """

    def __init__(self, layer: Message, origin: str, stored: Shape | None = None) -> None:
        place = f"{origin}: layer {layer.name!r} ({layer.type})"
        if layer.type not in ("Data", "ImageData"):
            raise UsageError(
                f"{place} does not say how images are prepared; give the training definition, "
                "with its Data or ImageData layer"
            )
        settings = layer.transform_param
        channels, height, width = stored or _stored_shape(layer, origin)
        self._decoder = Decoder(channels, (height, width) if height else None)
        self._resize = settings.resize_height, settings.resize_width
        self._scale, self._crop = settings.scale, settings.crop_size
        size = self._resize if all(self._resize) else (height, width)
        # The shape of each result.
        self.shape: Shape = (channels, self._crop or size[0], self._crop or size[1])
        with errors_at(place):
            if channels not in (1, 3):
                raise UsageError(f"its records have {channels} channels, and images 1 or 3")
            if not all(self.shape):
                raise DataError("its records differ in size, and it has no crop_size")
            mean = read_mean(settings, channels, Path(origin).parent)
            if mean is not None and settings.mean_file:
                if mean.shape not in ((channels, height, width), (channels, *size)):
                    raise ShapeError(
                        f"the mean in {settings.mean_file} is {describe_shape(mean.shape)}, but "
                        f"the images are {describe_shape((channels, *size))}"
                    )
                mean = resize(mean, *size)
        self._mean = np.float32(0) if mean is None else mean

    def __call__(self, path: PathLike) -> NDArray[np.float32]:
        pixels = self._decoder.read(path)
        if all(self._resize):
            pixels = resize(pixels, *self._resize)
        _, height, width = self.shape
        top, left = (pixels.shape[1] - height) // 2, (pixels.shape[2] - width) // 2
        if min(top, left) < 0:
            raise DataError(
                f"{path}: the image is {describe_shape(pixels.shape[1:])}, and training cropped "
                f"{height}x{width} without resizing. Use a larger image."
            )
        centred = (pixels - self._mean)[:, top : top + height, left : left + width]
        return np.asarray(centred * np.float32(self._scale), np.float32)


def _stored_shape(layer: Message, origin: str) -> Shape:
    """That of the layer's records, with sizes of 0 if they differ."""
    try:
        source = open_source(layer, origin).sites[0].layer
    except FileError as error:
        shape = stated_shape(layer, origin)
        if shape and all(shape):
            return shape
        raise UsageError(
            f"{error}\nImages are resized as that data was. Mend the path, or give its size, as "
            "in --shape=3,256,256"
        ) from None
    assert isinstance(source, SourceLayer)
    loader = source.source.loader
    assert isinstance(loader, ImageLoader)
    images = loader.images
    spread = np.unique(np.linspace(0, len(images) - 1, _SAMPLES).astype(np.int64))
    is_uniform = all(image.shape == images.shape for image, _ in images.read(spread))
    return images.shape if is_uniform else (images.shape[0], 0, 0)
