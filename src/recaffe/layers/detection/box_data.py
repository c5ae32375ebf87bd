"""BoxData: images and their objects, from a database that caffe-yolov2's tool made."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from recaffe.data import datum
from recaffe.data.records import RecordLoader
from recaffe.data.source import Batch, Loader
from recaffe.errors import DataError, DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.formats.databases import open_database
from recaffe.layers.base import MANY, Call, Tops, register
from recaffe.layers.data.source import SourceLayer
from recaffe.layers.data.transform import Transform
from recaffe.layers.detection.yolo_labels import ROW_WIDTH
from recaffe.vision.boxes import Floats
from recaffe.vision.crops import choose_crop
from recaffe.vision.decode import Decoder, Pixels
from recaffe.vision.resize import resize

_MOST_OBJECTS = 30
_TRIES = 50


@register("BoxData", replaceable=True)
class BoxData(SourceLayer):
    """Images (N, C, H, W), and in each further top (N, 150): 30 rows of class, x, y, width, height.

    A record is a Datum of an encoded image, with six floats an object: class, difficult and the
    box. In training, a random window of 0.71 to 1 of each side is enlarged to the whole.
    """

    top_count = (1, MANY)
    settings_field = "data_param"
    fork_fields = ("data_param.side",)

    def open(self, path: Path, settings: Message) -> Loader:
        transform, database = self.definition.transform_param, open_database(path)
        if transform.mirror or transform.crop_size or transform.resize_height:
            raise DefinitionError("boxes would not follow a mirror, crop or resize; remove it")
        decoder = Decoder(3 if transform.force_color else 1 if transform.force_gray else None)

        def prepare(index: int, random: np.random.Generator) -> Batch:
            name = database.describe(index)
            try:
                record = datum.parse(database.value(index))
                if not record.encoded or len(record.float_data) % 6:
                    raise DataError("it is not an encoded image with six floats an object")
                image = datum.to_array(record, decoder, name)
            except DataError as error:
                raise DataError(f"{name}: {error}.") from None
            rows = np.delete(np.array(record.float_data, np.float32).reshape(-1, 6), 1, axis=1)
            if self.context.training:
                image, rows = _zoomed(image, rows, random)
            labels = np.zeros(_MOST_OBJECTS * ROW_WIDTH, np.float32)
            labels[: rows.size] = rows.ravel()[: labels.size]
            return image, labels

        advice = "Store the images at one size."
        loader = RecordLoader(len(database), prepare, database.describe, settings.shuffle, advice)
        self._transform = Transform(transform, self.context, loader.shape, database.describe(0))
        return loader

    def forward(self, call: Call) -> Tops:
        images, labels = call.hosted
        return [self._transform(images, None), *[labels] * (len(self.definition.top) - 1)]


def _zoomed(image: Pixels, rows: Floats, random: np.random.Generator) -> tuple[Pixels, Floats]:
    """A window that holds the centre of some object, and the objects whose centres it holds."""
    _, height, width = image.shape
    for _ in range(_TRIES):
        share = 1 - random.integers(30) / 100
        size = max(int(height * share) - 1, 1), max(int(width * share) - 1, 1)
        crop = choose_crop(image.shape, size, random, anywhere=True)
        boxes = rows[:, 1:] * ((width, height) * 2) - (crop.left, crop.top, 0, 0)
        boxes /= (crop.width, crop.height) * 2
        if (kept := ((boxes[:, :2] >= 0) & (boxes[:, :2] < 1)).all(1)).any():
            return resize(crop(image), height, width), np.hstack([rows[:, :1], boxes])[kept]
    return image, rows
