"""SegNet's DenseImageData."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from recaffe.data.datum import describe_shape
from recaffe.data.sampling import Order, Samples
from recaffe.data.source import Batch, Loader, Spread
from recaffe.errors import DataError, DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.formats.datasets.lists import PairList
from recaffe.layers.base import Call, Tops, register
from recaffe.layers.data.source import SourceLayer
from recaffe.layers.data.transform import Transform, size_setting
from recaffe.vision.decode import Decoder, Pixels
from recaffe.vision.interpolation import interpolate


@register("DenseImageData")
class DenseImageData(SourceLayer):
    """Images (N, C, H, W) and a label for each pixel (N, 1, H, W), from a list of pairs of files.

    ENet's `label_divide_factor` shrinks the labels.
    """

    top_count = (2, 2)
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
        loader = _PairLoader(PairList(path, self.root_folder(settings), "label image"), settings)
        shape = loader.layout(1)[0][0][1:]
        self._transform = Transform(transform, self.context, shape, f"the first image in {path}")
        return loader

    def forward(self, call: Call) -> Tops:
        images, labels = call.hosted
        return [self._transform(images, None), labels]


class _PairLoader(Loader):
    def __init__(self, pairs: PairList, settings: Message) -> None:
        self._pairs, self._settings = pairs, settings
        self._size = size_setting(settings, "new_height", "new_width")
        self._crop = size_setting(settings, "crop_height", "crop_width")
        self._decoders = Decoder(3 if settings.is_color else 1, self._size), Decoder(1)
        self._order = Order([len(pairs)], settings.shuffle)
        self._shapes = [array.shape for array in self._sample(0, np.random.default_rng(0))]

    def __len__(self) -> int:
        return len(self._pairs)

    def layout(self, batch_size: int) -> list[tuple[tuple[int, ...], str]]:
        return [((batch_size, *shape), "uint8") for shape in self._shapes]

    def _sample(self, index: int, random: np.random.Generator) -> tuple[Pixels, Pixels]:
        entry, pairs = self._pairs[index], self._pairs
        image, labels = (
            decoder.read(pairs.find(entry._replace(name=name)) or pairs.root + name)
            for decoder, name in zip(self._decoders, (entry.name, entry.partner), strict=True)
        )
        if self._size:
            labels = interpolate(labels, *self._size, "NEAREST")
        height, width = self._crop or image.shape[1:]
        slack = np.subtract(image.shape[1:], (height, width))
        if image.shape[1:] != labels.shape[1:] or slack.min() < 0:
            raise DataError(
                f"{pairs.describe(entry)} is {describe_shape(image.shape)} and its labels are "
                f"{describe_shape(labels.shape)}. They must match, and hold any crop."
            )
        top, left = random.integers(slack + 1)
        step = -1 if self._settings.mirror and random.random() < 0.5 else 1
        image, labels = (
            x[:, top : top + height, left : left + width][..., ::step] for x in (image, labels)
        )
        factor = self._settings.label_divide_factor
        return image, interpolate(labels, height // factor or 1, width // factor or 1, "NEAREST")

    def load(self, samples: Samples, spread: Spread) -> Batch | None:
        jobs = list(zip(self._order.records(samples).tolist(), samples.generators(), strict=True))
        loaded = spread(lambda part: [self._sample(*job) for job in jobs[part]], len(jobs))
        for (index, _), (image, _) in zip(jobs, loaded, strict=True):
            if image.shape != loaded[0][0].shape:
                raise DataError(
                    f"{self._pairs.describe(self._pairs[index])} is {describe_shape(image.shape)}, "
                    "unlike the rest of its batch. Give new_height and new_width, or a crop."
                )
        return tuple(map(np.stack, zip(*loaded, strict=True)))
