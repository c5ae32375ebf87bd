"""AnnotatedData: images and their objects, from a database that convert_annoset made."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from recaffe.data import datum
from recaffe.data.sampling import Order, Samples
from recaffe.data.source import Batch, Loader, Spread
from recaffe.errors import DataError, DefinitionError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.databases import open_database
from recaffe.graph.ops import Shape
from recaffe.layers.base import Call, Tops, register
from recaffe.layers.data.source import SourceLayer
from recaffe.layers.data.transform import read_mean
from recaffe.layers.detection.augment import Augmenter
from recaffe.layers.detection.yolo_labels import ROW_WIDTH, as_rows
from recaffe.vision.box_coding import LABEL_WIDTH
from recaffe.vision.boxes import Floats
from recaffe.vision.decode import Decoder, Pixels
from recaffe.vision.normalize import normalize

log = logging.getLogger(__name__)

_TRANSFORMS = "resize_param distort_param expand_param emit_constraint crop_h crop_w"
_YOLO_ROWS = 300
_BATCHES_A_SIZE = 10


@register("AnnotatedData")
class AnnotatedData(SourceLayer):
    """Images (N, C, H, W), and a row for each of their objects in (1, 1, count, 8).

    A row is image, class, instance, left, top, right, bottom and difficult, with the box in
    fractions of the image. A batch without objects has one row of -1. From a database made for
    classification, the labels are (N, 1, 1, 1).

    MobileNet-YOLO's `yolo_data_type: 1` gives (N, 1, 300, 5): rows of class - 1 and the box's
    centre and sides, then zeros. Of several `resize_param`, one is drawn for every ten batches.
    """

    top_count = (1, 2)
    settings_field = "data_param"
    shapes_vary = True
    fork_fields = (*(f"transform_param.{n}" for n in _TRANSFORMS.split()), "dialect: FACEBOXES")

    def open(self, path: Path, settings: Message) -> Loader:
        transform, own = self.definition.transform_param, self.definition.annotated_data_param
        if own.yolo_data_type not in (0, 1) or own.anno_type != pb.AnnotatedDatum.BBOX:
            raise DefinitionError("only boxes are supported: a yolo_data_type of 0 or 1, and BBOX")
        if transform.force_color and transform.force_gray:
            raise DefinitionError("give force_color or force_gray, but not both")
        records = _Records(
            path, 3 if transform.force_color else 1 if transform.force_gray else None
        )
        self._has_boxes = records.has_boxes or own.HasField("anno_type")
        mean = read_mean(transform, records.channels, self.context.folder)
        self._mean_values = None if transform.HasField("mean_file") else mean
        augmenters = [
            Augmenter(self.definition, resize, mean, self.context.training)
            for resize in list(transform.resize_param) or [None]
        ]
        odds = np.array([resize.prob for resize in transform.resize_param])
        if len(odds) > 1 and not (odds.min() >= 0 < odds.sum()):
            raise DefinitionError("each resize_param needs a prob of 0 or more, and one above 0")
        return _AnnotatedLoader(
            records, augmenters, odds if len(odds) > 1 else np.ones(1), settings
        )

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        images, ((_, count, _), _), _ = self.source.loader.layout(self.batch_size)
        labels = (1, 1, count, LABEL_WIDTH) if self._has_boxes else (self.batch_size, 1, 1, 1)
        if self._has_boxes and self.definition.annotated_data_param.yolo_data_type:
            labels = (self.batch_size, 1, _YOLO_ROWS, ROW_WIDTH)
        return [images, (labels, "float32")]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        images, padded, classes = next(self.source)
        if not self._has_boxes:
            return [images, classes.reshape(-1, 1, 1, 1)]
        if (settings := self.definition.annotated_data_param).yolo_data_type:
            table = np.zeros((len(images), 1, _YOLO_ROWS, ROW_WIDTH), np.float32)
            for (own,), rows in zip(table, padded, strict=True):
                rows = rows[(rows[:, 0] >= 0) & (settings.train_diffcult | (rows[:, 7] == 0))]
                own[: len(rows)] = as_rows(rows[:_YOLO_ROWS])
            return [images, table]
        rows = padded[padded[..., 0] >= 0]
        return [images, (rows if len(rows) else padded[0, :1])[None, None]]

    def forward(self, call: Call) -> Tops:
        images, labels = call.hosted
        mean = None if self._mean_values is None else call.graph.constant(self._mean_values)
        images = normalize(images, mean, self.definition.transform_param.scale)
        return [images, labels][: len(self.definition.top)]


class _Records:
    def __init__(self, path: Path, channels: int | None) -> None:
        self.database, self._decoder = open_database(path), Decoder(channels)
        log.info("Opened %s %s", self.database.backend, path)
        self.channels = 0
        image, _, record = self.read(0)
        self.channels, self.has_boxes = len(image), record.HasField("type")

    def read(self, index: int) -> tuple[Pixels, Floats, Message]:
        name = self.database.describe(index)
        try:
            record = pb.AnnotatedDatum.FromString(self.database.value(index))
            if not record.datum.data:
                raise DecodeError
            image = datum.to_array(record.datum, self._decoder, name)
        except DecodeError:
            raise DataError(
                f"{name} is not an AnnotatedDatum of bytes. Make the database with convert_annoset."
            ) from None
        except DataError as error:
            raise DataError(f"{name}: {error}.") from None
        if self.channels not in (0, len(image)):
            raise DataError(
                f"{name} has {len(image)} channel(s), but the first record has {self.channels}. "
                "Set force_color or force_gray in transform_param."
            )
        rows = [
            (0, group.group_label, entry.instance_id, *_box_columns(entry.bbox))
            for group in record.annotation_group
            for entry in group.annotation
        ]
        return image, np.array(rows, np.float64).reshape(-1, LABEL_WIDTH), record


def _box_columns(box: Message) -> tuple[float, ...]:
    return box.xmin, box.ymin, box.xmax, box.ymax, box.difficult


class _AnnotatedLoader(Loader):
    """Batches of images, their objects' rows padded with rows of -1, and their own labels."""

    def __init__(
        self, records: _Records, augmenters: Sequence[Augmenter], odds: Floats, settings: Message
    ) -> None:
        self._records, self._augmenters, self._chances = records, augmenters, odds / odds.sum()
        self._order = Order([len(self)], settings.shuffle)
        image, labels, _ = self._sample(augmenters[0], 0, np.random.default_rng(0))
        self._first = image.shape, image.dtype.name, max(len(labels), 1)

    def __len__(self) -> int:
        return len(self._records.database)

    def layout(self, batch_size: int) -> list[tuple[tuple[int, ...], str]]:
        shape, dtype, objects = self._first
        labels = (batch_size, objects, LABEL_WIDTH)
        return [((batch_size, *shape), dtype), (labels, "float32"), ((batch_size,), "float32")]

    def _sample(
        self, augment: Augmenter, index: int, random: np.random.Generator
    ) -> tuple[NDArray[Any], Floats, int]:
        image, labels, record = self._records.read(index)
        try:
            return *augment(image, labels, random), record.datum.label
        except DataError as error:
            raise DataError(f"{self._records.database.describe(index)}: {error}.") from None

    def load(self, samples: Samples, spread: Spread) -> Batch | None:
        jobs = list(zip(self._order.records(samples).tolist(), samples.generators(), strict=True))
        turn = int(samples.numbers[0]) // (samples.batch_size * _BATCHES_A_SIZE)
        draw = np.random.default_rng([samples.seed, 2, turn])
        augment = self._augmenters[draw.choice(len(self._chances), p=self._chances)]
        loaded = spread(lambda part: [self._sample(augment, *job) for job in jobs[part]], len(jobs))
        images, labels, classes = zip(*loaded, strict=True)
        padded = np.full((len(jobs), max(1, *map(len, labels)), LABEL_WIDTH), -1, np.float32)
        for row, (image, own) in enumerate(zip(images, labels, strict=True)):
            if image.shape != images[0].shape:
                raise DataError(
                    f"{self._records.database.describe(jobs[row][0])} becomes "
                    f"{datum.describe_shape(image.shape)}, but its batch began with "
                    f"{datum.describe_shape(images[0].shape)}. Give transform_param a resize_param "
                    "that warps or pads, or use a batch_size of 1."
                )
            own[:, 0] = row
            padded[row, : len(own)] = own
        return np.stack(images), padded, np.array(classes, np.float32)
