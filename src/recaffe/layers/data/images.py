"""Data and ImageData."""

from __future__ import annotations

import logging
from pathlib import Path

from recaffe.data.database import DatabaseImages
from recaffe.data.image_list import ListedImages
from recaffe.data.images import ImageLoader, Images
from recaffe.data.source import Loader
from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.formats.datasets.lists import ImageList
from recaffe.layers.base import Call, Tops, register
from recaffe.layers.data.resizing import RESIZING_FIELDS, resizes_at_random, resizing_loader
from recaffe.layers.data.source import SourceLayer
from recaffe.layers.data.transform import Transform, size_setting
from recaffe.vision.decode import Decoder

log = logging.getLogger(__name__)


class _LabelledImages(SourceLayer):
    top_count = (1, 2)
    fork_fields = RESIZING_FIELDS

    def loader(self, images: Images, shuffle: bool, prefetch: int = 4) -> Loader:
        settings, context, first = self.definition.transform_param, self.context, images.describe(0)
        if resizes_at_random(settings):
            loader = resizing_loader(images, settings, context.training, shuffle)
            self._transform = Transform.after_the_host(settings, context, loader.shape, first)
            return loader
        self._transform = Transform(settings, context, images.shape, first)
        return ImageLoader(images, self._transform.geometry, shuffle, prefetch)

    def forward(self, call: Call) -> Tops:
        images, labels, *placements = call.hosted
        data = self._transform(images, placements[0] if placements else None)
        return [data, labels][: len(self.definition.top)]


@register("Data")
class Data(_LabelledImages):
    """Transformed images (N, C, H, W) and their labels (N), from an LMDB or LevelDB."""

    settings_field = "data_param"

    def open(self, path: Path, settings: Message) -> Loader:
        transform = self.definition.transform_param
        if transform.force_color and transform.force_gray:
            raise DefinitionError("give force_color or force_gray, but not both")
        channels = 3 if transform.force_color else 1 if transform.force_gray else None
        images = DatabaseImages(path, channels)
        log.info("Opened %s %s", images.backend, path)
        if channels and not images.encoded:
            log.warning("force_color and force_gray have no effect on %s: it is not encoded.", path)
        return self.loader(images, settings.shuffle, min(settings.prefetch, 64))


@register("ImageData")
class ImageData(_LabelledImages):
    """Transformed images (N, C, H, W) and their labels (N), from the files in a list."""

    settings_field = "image_data_param"

    def open(self, path: Path, settings: Message) -> Loader:
        size = size_setting(settings, "new_height", "new_width")
        listing = ImageList(path, self.root_folder(settings))
        log.info("A total of %d images.", len(listing))
        if self.context.training and not settings.shuffle and listing.is_sorted_by_class():
            log.warning(
                "%s is sorted by class, so batches will hold one class each and training will go "
                "badly. Set shuffle: true in image_data_param.",
                path,
            )
        images = ListedImages(listing, Decoder(3 if settings.is_color else 1, size))
        return self.loader(images, settings.shuffle)
