"""The rows that OpenCV makes of a YOLO head."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recaffe.formats.darknet import DarknetOutput
from recaffe.graph.ops import Shape
from recaffe.vision import yolo_boxes
from recaffe.vision.boxes import Floats, suppress

Array = NDArray[np.float32]


class Region:
    """A row for each anchor of each cell: centre x and y, width, height, objectness, scores."""

    def __init__(self, output: DarknetOutput) -> None:
        self._head, section = output.head, output.section
        is_early = section.kind in ("region", "detection")
        self._threshold = section.number("thresh", 0.001 if is_early else 0.2)
        self.nms = 0.4 if is_early else section.number("nms_threshold", 0)

    def shape(self, head: Shape) -> Shape:
        """The shape of the rows. A batch of one has no axis for its images."""
        images, height, width, _ = head
        rows = height * width * len(self._head.anchors), 5 + self._head.classes
        return rows if images == 1 else (images, *rows)

    def __call__(self, values: Array, input_shape: Sequence[int]) -> Array:
        images = yolo_boxes.by_anchor(values, self._head)
        result = np.zeros(self.shape(values.shape), np.float32)
        for cells, rows in zip(images, result.reshape(-1, *result.shape[-2:]), strict=True):
            self._decode(cells, rows, input_shape[2:])
        return result

    def _decode(self, cells: Floats, rows: Array, input_size: Sequence[int]) -> None:
        head, flat = self._head, cells.reshape(len(rows), -1)
        places = list(np.indices(cells.shape[:3]).reshape(3, -1))
        rows[:, :4] = yolo_boxes.decode(cells, places, head, input_size)
        rows[:, 4] = yolo_boxes.objectness_of(flat, head)
        likely = np.flatnonzero(rows[:, 4] > self._threshold)
        classes = yolo_boxes.class_probabilities(flat[likely, head.first_class :], head)
        scores = classes * rows[likely, 4:5]
        owners, labels = np.nonzero(scores > self._threshold)
        if self.nms > 0:
            boxes = yolo_boxes.corners(rows[likely[owners], :4])
            kept = suppress(boxes, scores[owners, labels], self.nms, groups=labels)
            owners, labels = owners[kept], labels[kept]
        rows[likely[owners], 5 + labels] = scores[owners, labels]
