"""From offsets and scores to a list of detections."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph.ops import Shape
from recaffe.layers.base import Call, HostLayer, Tops, Weight, register
from recaffe.layers.detection.results import ResultFiles
from recaffe.vision import box_coding
from recaffe.vision.boxes import Floats, Indices, ranked, suppress

log = logging.getLogger(__name__)


class _Detections(HostLayer):
    """A layer whose top is (1, 1, count, 7): image, class, score, left, top, right and bottom."""

    differentiable_bottoms = 0
    shapes_vary = True

    def read_settings(self, settings: Message) -> None:
        nms = settings.nms_param
        if not nms.nms_threshold >= 0 or not 0 < nms.eta <= 1:
            raise DefinitionError("nms_threshold must be 0 or more, and eta above 0 and at most 1")
        given = settings.HasField("confidence_threshold")
        self._least = settings.confidence_threshold if given else -math.inf
        self._background: int = settings.background_label_id

    def candidates(self, scores: Floats, top_k: int = -1) -> tuple[Indices, Indices]:
        """The classes and rows of the scores (rows, classes) that are worth decoding."""
        passed = np.greater(scores.T, self._least, order="C")
        if 0 <= self._background < len(passed):
            passed[self._background] = False
        if 0 <= top_k < np.count_nonzero(passed):
            for label, row in enumerate(passed):
                if np.count_nonzero(row) > top_k:
                    found = np.flatnonzero(row)
                    row[:] = False
                    row[found[ranked(scores[found, label], top_k)]] = True
        return np.divmod(np.flatnonzero(passed), max(len(scores), 1))

    def forward(self, call: Call) -> Tops:
        return call.hosted[0]


@register("DetectionOutput")
class DetectionOutput(_Detections):
    """SSD's boxes, from offsets (N, 4 * P), scores (N, P * classes) and P priors.

    Each class keeps its `top_k` best scores above `confidence_threshold`, and suppresses those
    that overlap. Of the survivors, an image keeps its `keep_top_k` best.

    RefineDet adds its first stage: scores (N, P * 2), of which the second must reach
    `objectness_score`, and offsets that move the priors. In SSD, a fourth bottom is the image.
    """

    bottom_count = (3, 5)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.detection_output_param
        self.read_settings(settings)
        is_image = len(shapes) == 4 and len(shapes[3]) == 4
        self.host_bottoms = tuple(range(3 if is_image else len(shapes)))
        if settings.visualize:
            log.warning("%s: `visualize` opens no window; draw with `recaffe detect`.", self.name)
        self._files = ResultFiles.open(settings, self.context.folder)
        self.has_side_effects = self._files is not None
        return ()

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        self._count_priors(shapes)
        return [((1, 1, 1, box_coding.DETECTION_WIDTH), "float32")]

    def _count_priors(self, shapes: Sequence[Shape]) -> int:
        count = box_coding.count_priors(shapes, self.definition.detection_output_param)
        for shape, width in zip(shapes[3 : len(self.host_bottoms)], (2, 4), strict=False):
            if shape[:1] != shapes[0][:1] or math.prod(shape[1:]) != count * width:
                raise ShapeError(
                    f"after {count} priors come RefineDet's scores (N, {2 * count}) and offsets "
                    f"(N, {4 * count}), not {shape}"
                )
        return count

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        settings = self.definition.detection_output_param
        count = self._count_priors([bottom.shape for bottom in bottoms])
        priors, variances = box_coding.split_priors(bottoms[2])
        classes, nms = settings.num_classes, settings.nms_param
        limit = settings.keep_top_k if settings.keep_top_k >= 0 else None
        images = []
        for image, (all_offsets, all_scores) in enumerate(zip(*bottoms[:2], strict=True)):
            all_scores = all_scores.reshape(count, classes)
            if len(bottoms) > 3:
                is_empty = bottoms[3][image].reshape(count, 2)[:, 1:] < settings.objectness_score
                all_scores = np.where(is_empty, np.arange(classes) == 0, all_scores)
            labels, rows = self.candidates(all_scores, nms.top_k if nms.HasField("top_k") else -1)
            places = rows if settings.share_location else rows * classes + labels
            offsets, scores = all_offsets.reshape(-1, 4).take(places, 0), all_scores[rows, labels]
            earlier = [bottom[image].reshape(-1, 4).take(rows, 0) for bottom in bottoms[4:]]
            boxes = priors.take(rows, 0)
            for stage in (*earlier, offsets):
                if not settings.variance_encoded_in_target:
                    stage *= variances.take(rows, 0)
                boxes = box_coding.decode(stage, boxes, settings.code_type)
            if settings.clip:
                boxes = boxes.clip(0, 1)
            groups = labels if len(labels) and labels[0] != labels[-1] else None
            kept = suppress(
                boxes, scores, nms.nms_threshold, groups=groups, limit=limit, eta=nms.eta
            )
            images.append(box_coding.detection_rows(image, labels[kept], scores[kept], boxes[kept]))
            if self._files:
                self._files.add(images[-1])
        return [box_coding.detection_blob(images)]


@register("FasterRcnnDetectionOutput")
class FasterRcnnDetectionOutput(_Detections):
    """One image's boxes, in the pixels that it had before it was scaled.

    The bottoms are offsets (R, 4 * classes), scores (R, classes), regions (R, 5), and the
    image's height, width and scale.
    """

    bottom_count = (4, 4)
    host_bottoms = (0, 1, 2, 3)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        self.read_settings(self.definition.faster_rcnn_detection_output_param)
        return ()

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        classes = self.definition.faster_rcnn_detection_output_param.num_classes
        sizes, count = [math.prod(shape) for shape in shapes], math.prod(shapes[0][:1])
        if sizes[:3] != [count * classes * 4, count * classes, count * 5] or sizes[3] < 3:
            raise ShapeError(
                f"num_classes {classes} needs bottoms (R, {4 * classes}), (R, {classes}), (R, 5) "
                f"and (1, 3), not {', '.join(map(str, shapes))}"
            )
        return [((1, 1, 1, box_coding.DETECTION_WIDTH), "float32")]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        self.expected_results([bottom.shape for bottom in bottoms])
        settings = self.definition.faster_rcnn_detection_output_param
        all_scores = bottoms[1].reshape(-1, settings.num_classes)
        height, width, scale = bottoms[3].flat[:3]
        labels, rows = self.candidates(all_scores)
        offsets = bottoms[0].reshape(-1, settings.num_classes, 4)[rows, labels]
        boxes = box_coding.decode(
            offsets, bottoms[2].reshape(-1, 5)[rows, 1:], box_coding.FASTER_RCNN
        )
        boxes = np.maximum(np.minimum(boxes, np.array([width, height] * 2) - 1), 0)
        scores = all_scores[rows, labels]
        kept = suppress(boxes, scores, settings.nms_param.nms_threshold, groups=labels)
        boxes = boxes[kept] / (scale if abs(scale) >= 1e-5 else 1)
        return [
            box_coding.detection_blob(
                [box_coding.detection_rows(0, labels[kept], scores[kept], boxes)]
            )
        ]
