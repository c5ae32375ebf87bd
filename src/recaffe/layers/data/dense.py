"""Images with a label for each pixel: SegNet's, DeepLab's and HED's data layers."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path

import numpy as np

from recaffe.data.datum import describe_shape
from recaffe.data.records import RecordLoader
from recaffe.data.source import Batch, Loader
from recaffe.errors import DataError, DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.formats.datasets.lists import Entry, ImageList, PairList
from recaffe.graph import functions as fn
from recaffe.layers.base import Call, Tops, register
from recaffe.layers.data.source import SourceLayer
from recaffe.layers.data.transform import Transform, size_setting
from recaffe.vision.crops import choose_crop
from recaffe.vision.decode import MAX_PIXELS, Decoder, Pixels
from recaffe.vision.interpolation import interpolate
from recaffe.vision.resize import resize


class _LabelledPixels(SourceLayer):
    """A source of images with a label for each pixel.

    The host resizes, crops and mirrors an image with its labels. The device does the rest.
    """

    top_count = (2, 2)

    @abstractmethod
    def prepare(self, entry: Entry, random: np.random.Generator) -> Batch: ...

    def loader(self, listing: ImageList, settings: Message) -> Loader:
        self._listing, self._size = listing, size_setting(settings, "new_height", "new_width")
        self._decoders = Decoder(3 if settings.is_color else 1), Decoder(1)

        def describe(index: int) -> str:
            return listing.describe(listing[index])

        def prepare(index: int, random: np.random.Generator) -> Batch:
            try:
                return self.prepare(listing[index], random)
            except DataError as error:
                raise DataError(f"{describe(index)}: {str(error).rstrip('.')}.") from None

        advice = "Give new_height and new_width, or a crop."
        loader = RecordLoader(len(listing), prepare, describe, settings.shuffle, advice)
        self._transform = Transform.after_the_host(
            self.definition.transform_param, self.context, loader.shape, describe(0)
        )
        return loader

    def read(self, entry: Entry, name: str, *, is_labels: bool = False) -> Pixels:
        path = self._listing.find(entry._replace(name=name)) or self._listing.root + name
        return self._decoders[is_labels].read(path)

    def sized(self, image: Pixels, labels: Pixels, mode: str) -> tuple[Pixels, Pixels]:
        """An image and its labels at the layer's size. `mode` says how to resize the labels."""
        if self._size:
            return resize(image, *self._size), interpolate(labels, *self._size, mode)
        if image.shape[1:] != labels.shape[1:]:
            raise DataError(
                f"it is {describe_shape(image.shape)} and its labels are "
                f"{describe_shape(labels.shape)}. They must match"
            )
        return image, labels

    def pair(self, entry: Entry, mode: str) -> tuple[Pixels, Pixels]:
        image = self.read(entry, entry.name)
        return self.sized(image, self.read(entry, entry.partner, is_labels=True), mode)

    def cropped(
        self, images: Batch, size: tuple[int, int] | None, random: np.random.Generator
    ) -> Batch:
        """An image and its labels, cut and mirrored together as `transform_param` says."""
        where = {
            "anywhere": self.context.training,
            "mirror": self.definition.transform_param.mirror,
        }
        crop = choose_crop(images[0].shape, size, random, **where)
        return tuple(crop(image) for image in images)

    def crop_size(self) -> tuple[int, int] | None:
        transform = self.definition.transform_param
        if transform.mean_file or transform.resize_height:
            raise DefinitionError("give mean_value, not mean_file; and resize with new_height")
        sides = size_setting(transform, "crop_height", "crop_width")
        if sides and transform.crop_size:
            raise DefinitionError("give crop_size, or crop_height and crop_width, but not both")
        return (transform.crop_size,) * 2 if transform.crop_size else sides


@register("DenseImageData")
class DenseImageData(_LabelledPixels):
    """Images (N, C, H, W) and a label for each pixel (N, 1, H, W), from a list of pairs of files.

    ENet's `label_divide_factor` shrinks the labels.
    """

    settings_field = "dense_image_data_param"

    def open(self, path: Path, settings: Message) -> Loader:
        transform = self.definition.transform_param
        if transform.mirror or transform.crop_size or transform.resize_height:
            raise DefinitionError(
                "labels must move with their images: mirror, crop and resize in "
                "dense_image_data_param, not in transform_param"
            )
        if settings.mean_file or not settings.label_divide_factor:
            raise DefinitionError("mean_file belongs in transform_param; the factor is 1 or more")
        self._crop = size_setting(settings, "crop_height", "crop_width")
        return self.loader(PairList(path, self.root_folder(settings), "label image"), settings)

    def prepare(self, entry: Entry, random: np.random.Generator) -> Batch:
        settings, pair = self.definition.dense_image_data_param, self.pair(entry, "NEAREST")
        crop = choose_crop(pair[0].shape, self._crop, random, anywhere=True, mirror=settings.mirror)
        size = (side // settings.label_divide_factor or 1 for side in (crop.height, crop.width))
        return crop(pair[0]), interpolate(crop(pair[1]), next(size), next(size), "NEAREST")

    def forward(self, call: Call) -> Tops:
        images, labels = call.hosted
        return [self._transform(images, None), labels]


@register("ImageSegData", replaceable=True)
class ImageSegData(_LabelledPixels):
    """DeepLab's images (N, C, H, W), labels (N, 1, H, W) and the images' sizes (N, 1, 1, 2).

    Each is enlarged by one of `scale_factors`, and padded below and to the right to hold the crop,
    with the mean and with `ignore_label`. By `label_type`, a line gives a file of labels, one label
    for all pixels, or none.
    """

    top_count = (2, 3)
    settings_field = "image_data_param"
    fork_fields = (
        *(f"transform_param.{name}" for name in ("scale_factors", "crop_height", "crop_width")),
        *(f"image_data_param.{name}" for name in ("label_type", "ignore_label")),
    )

    def open(self, path: Path, settings: Message) -> Loader:
        self._crop, root = self.crop_size(), self.root_folder(settings)
        self._factors = list(self.definition.transform_param.scale_factors) or [1.0]
        if not all(0 < factor <= 100 for factor in self._factors):
            raise DefinitionError("scale_factors must be above 0, and at most 100")
        if settings.label_type == settings.PIXEL:
            return self.loader(PairList(path, root, "label image"), settings)
        return self.loader(ImageList(path, root), settings)

    def prepare(self, entry: Entry, random: np.random.Generator) -> Batch:
        settings, image = self.definition.image_data_param, self.read(entry, entry.name)
        stored = image.shape[1:]
        # Padding is told apart by a plane of its own, since the mean is not a whole number.
        label = entry.label if settings.label_type == settings.IMAGE else settings.ignore_label
        labels = np.full((1, *stored), label % 256, np.uint8)
        if settings.label_type == settings.PIXEL:
            labels = self.read(entry, entry.partner, is_labels=True)
        image, labels = self.sized(image, labels, "NEAREST")

        factor = np.float32(random.choice(self._factors))
        height, width = (max(int(side * factor), 1) for side in image.shape[1:])
        if height * width > MAX_PIXELS:
            raise DataError(f"enlarged, it is beyond {MAX_PIXELS:,} pixels; lower scale_factors")
        image, labels = resize(image, height, width), interpolate(labels, height, width, "NEAREST")
        lacking = np.subtract(self._crop or (height, width), (height, width)).clip(0)
        margins = [(0, 0), (0, lacking[0]), (0, lacking[1])]
        padded = tuple(np.pad(x, margins) for x in (image, labels, np.ones_like(labels)))
        image, labels, is_picture = self.cropped(padded, self._crop, random)
        sizes = np.minimum(stored, image.shape[1:]).astype(np.float32).reshape(1, 1, 2)
        return image, labels, is_picture, sizes

    def forward(self, call: Call) -> Tops:
        images, labels, is_picture, sizes = call.hosted
        images = fn.where(is_picture, self._transform(images, None), 0)
        labels = fn.where(is_picture, labels, self.definition.image_data_param.ignore_label)
        return [images, labels, sizes][: len(self.definition.top)]


@register("ImageLabelmapData", replaceable=True)
class ImageLabelmapData(_LabelledPixels):
    """HED's images (N, C, H, W) and maps of edges (N, 1, H, W), from a list of pairs of files.

    A map is 1 where it is brighter than half. Elsewhere it is 0, or in RCF its grey over 255.
    """

    settings_field = "image_data_param"
    shapes_vary = True
    fork_fields = ("dialect: HED", "dialect: RCF")

    def open(self, path: Path, settings: Message) -> Loader:
        self._crop = self.crop_size()
        return self.loader(PairList(path, self.root_folder(settings), "map of edges"), settings)

    def prepare(self, entry: Entry, random: np.random.Generator) -> Batch:
        return self.cropped(self.pair(entry, "LINEAR"), self._crop, random)

    def forward(self, call: Call) -> Tops:
        images, greys = call.hosted
        faint = greys / 255 if self.definition.dialect == self.definition.RCF else 0
        return [self._transform(images, None), fn.where(greys > 127, 1, faint)]
