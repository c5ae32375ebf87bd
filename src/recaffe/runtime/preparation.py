"""Finding out how a model's pictures are prepared: from its data layer, its format, or its user."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from recaffe.data.datum import describe_shape
from recaffe.data.images import ImageLoader
from recaffe.errors import DataError, FileError, ShapeError, UsageError
from recaffe.formats.caffe.schema import Message
from recaffe.formats.model_file import ImageSettings, ModelFile
from recaffe.graph.ops import Shape
from recaffe.layers.data.source import SourceLayer
from recaffe.layers.data.transform import read_mean
from recaffe.net.wiring.wired_layer import errors_at
from recaffe.runtime.deploy import data_layer, open_source, stated_shape
from recaffe.vision.preparation import Preparation, Size

# How many records are looked at to learn whether they have one size.
_SAMPLES = 16
_IMAGE_LAYERS = ("Data", "ImageData", "AnnotatedData")


def says_how_to_prepare(file: ModelFile) -> bool:
    layer = data_layer(file.definition)
    return bool(file.images.given) or (layer is not None and layer.type in _IMAGE_LAYERS)


def preparation_of(
    file: ModelFile,
    given: ImageSettings,
    input_shape: Shape | None = None,
    *,
    stored: Shape | None = None,
    arrays_are_rgb: bool = False,
) -> Preparation:
    """What the TEST phase does to its records, or the format asks for, but for what is `given`.

    `input_shape` is that of the net's input, which a data layer makes needless. `stored` is the
    shape of that layer's records, for when neither the data nor the settings tell it.
    """
    layer, place = data_layer(file.definition), file.origin
    settings, stored_size = given.over(file.images), None
    if layer is not None and layer.type in _IMAGE_LAYERS:
        place = f"{place}: layer {layer.name!r} ({layer.type})"
        stored = stored or _stored_shape(layer, file.origin)
        with errors_at(place):
            own, stored_size = _settings_of(layer, stored, Path(file.origin).parent)
        settings, shape = settings.over(own), stored
        stored_size = stored_size if given.size is None else None
    elif not settings.given:
        raise UsageError(
            f"{place} does not say how images are prepared; give the training definition, with "
            "its Data or ImageData layer, or give the mean, scale, std or rgb that it was trained "
            "with (a scale of 1 for none). A command takes those as flags. In Python, `load` "
            "takes them for read_images and for calls on images."
        )
    elif input_shape is None or len(input_shape) != 4:
        raise UsageError(f"{place} must have one input, of (images, channels, height, width)")
    else:
        shape = input_shape[1:]
    with errors_at(place):
        return Preparation(settings, shape, stored_size=stored_size, arrays_are_rgb=arrays_are_rgb)


def _settings_of(layer: Message, stored: Shape, folder: Path) -> tuple[ImageSettings, Size | None]:
    """Its transform_param, and the size that records have before that resizes them again."""
    transform, (channels, height, width) = layer.transform_param, stored
    records = (height, width) if height else None
    resized = (transform.resize_height, transform.resize_width) if transform.resize_height else None
    size = resized or records
    if not size and not transform.crop_size:
        raise DataError("its records differ in size, and it has no crop_size")
    mean = read_mean(transform, channels, folder)
    if mean is not None and not transform.mean_file:
        mean = mean.ravel()
    elif mean is not None and mean.shape not in (stored, (channels, *(size or (0, 0)))):
        raise ShapeError(
            f"the mean in {transform.mean_file} is {describe_shape(mean.shape)}, but the images "
            f"are {describe_shape((channels, *(size or (0, 0))))}"
        )
    settings = ImageSettings(size, transform.crop_size or None, mean=mean, scale=transform.scale)
    return settings, records if resized else None


def _stored_shape(layer: Message, origin: str) -> Shape:
    """That of the layer's records, with sizes of 0 if they differ."""
    try:
        source = open_source(layer, origin).layers[0]
    except FileError as error:
        shape = stated_shape(layer, origin)
        listed = layer.image_data_param
        if shape and listed.new_height:
            # The settings' own shape is the one after any second resize.
            return shape[0], listed.new_height, listed.new_width
        if shape and all(shape):
            return shape
        raise UsageError(
            f"{error}\nImages are resized as that data was. Mend the path, or give its size, as "
            "in --shape=3,256,256 to a command, or shape=(3, 256, 256) to a function"
        ) from None
    assert isinstance(source.layer, SourceLayer)
    loader = source.layer.source.loader
    if not isinstance(loader, ImageLoader):
        return source.tops[0].shape[1:]
    images = loader.images
    spread = np.unique(np.linspace(0, len(images) - 1, _SAMPLES).astype(np.int64))
    is_uniform = all(image.shape == images.shape for image, _ in images.read(spread))
    return images.shape if is_uniform else (images.shape[0], 0, 0)
