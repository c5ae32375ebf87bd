"""Marking YOLOv2's detections right or wrong, as caffe-yolov2 and Intel Caffe do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError
from recaffe.graph.ops import Shape
from recaffe.layers.base import Call, Tops, Weight, register
from recaffe.layers.detection import yolo_labels
from recaffe.layers.detection.evaluate import VERDICT_WIDTH, Judge
from recaffe.layers.detection.yolo_labels import Objects
from recaffe.layers.detection.yolo_losses import anchor_sides, head_shape, predicted_boxes
from recaffe.vision.boxes import Floats, overlaps, suppress
from recaffe.vision.yolo_boxes import corners, sigmoid

_LEAST_SCORE = 0.005


@register("EvalDetection", replaceable=True)
class EvalDetection(Judge):
    """YOLOv2's head and RegionLoss's labels to (N, num_class + 4 * predictions).

    An image's row counts its objects of each class. Then come (class, score, true, false) for each
    detection that outlasts `nms`, and zeros. One that overlaps an object of its class by less than
    `threshold` is neither true nor false, as in the fork. A third bottom is not read.
    """

    bottom_count = (2, 3)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.eval_detection_param
        self._anchors = anchor_sides(settings, settings.num_object)[: settings.num_object]
        if settings.nms < 0:
            raise DefinitionError("give nms, such as 0.45: without it the fork detects nothing")
        return ()

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        classes = self.definition.eval_detection_param.num_class
        images, anchors, _, height, width = head_shape(shapes[0], len(self._anchors), classes)
        yolo_labels.fork_of(shapes[1], images)
        return [((images, classes + 4 * anchors * height * width), "float32")]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        classes = self.definition.eval_detection_param.num_class
        ((shape, _),) = self.expected_results([bottom.shape for bottom in bottoms])
        head = bottoms[0].reshape(head_shape(bottoms[0].shape, len(self._anchors), classes))
        labels = yolo_labels.objects_by_image(bottoms[1], len(head), classes)
        rows = np.zeros(shape, np.float32)
        for row, values, objects in zip(rows, np.moveaxis(head, 2, -1), labels, strict=True):
            judged = self._judge(values, objects)
            row[:classes] = np.bincount(objects.classes, minlength=classes)
            row[classes:][: judged.size] = judged.ravel()
        return [rows]

    def _judge(self, values: Floats, objects: Objects) -> Floats:
        settings = self.definition.eval_detection_param
        boxes = corners(predicted_boxes(values, self._anchors).reshape(-1, 4))
        values = values.reshape(len(boxes), -1)
        belief, classes = sigmoid(values[:, 4]), values[:, 5:].argmax(1)
        chance = 1 / np.exp(values[:, 5:] - values[:, 5:].max(1, keepdims=True)).sum(1)
        scores = (belief, chance, belief * chance)[settings.score_type]
        kept = np.flatnonzero(scores >= _LEAST_SCORE)
        kept = kept[suppress(boxes[kept], scores[kept], settings.nms)]
        kept = kept[np.argsort(classes[kept], kind="stable")]

        is_kin = classes[kept, None] == objects.classes
        table = np.where(is_kin, overlaps(boxes[kept], corners(objects.boxes)), -1)
        hits = np.flatnonzero(table.max(1, initial=-1) >= settings.threshold)
        true, false = np.zeros(len(kept), bool), ~is_kin.any(1)
        if len(hits):
            firsts = hits[np.unique(table[hits].argmax(1), return_index=True)[1]]
            false[hits], false[firsts], true[firsts] = True, False, True
        return np.column_stack([classes[kept], scores[kept], true, false])

    def forward(self, call: Call) -> Tops:
        return call.hosted[0]

    def verdicts(self, top: Floats) -> Floats:
        classes = self.definition.eval_detection_param.num_class
        totals = np.full((classes, VERDICT_WIDTH), -1.0)
        totals[:, 1], totals[:, 2] = np.arange(classes), top[:, :classes].sum(0)
        found = top[:, classes:].reshape(-1, 4)
        found = found[found[:, 1] > 0]
        # A detection that misses counts as false, as Pascal VOC's rules have it.
        judged = np.column_stack([np.zeros(len(found)), found[:, :3], 1 - found[:, 2]])
        return np.concatenate([totals, judged])
