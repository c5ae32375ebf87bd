"""Marking detections right or wrong, and the average precision that follows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DataError, DefinitionError
from recaffe.formats.datasets.annotations import read_name_sizes
from recaffe.formats.files import locate
from recaffe.graph.ops import Shape
from recaffe.layers.base import Call, HostLayer, Tops, Weight, register
from recaffe.layers.detection.frames import check_resize, to_pixels
from recaffe.vision import box_coding
from recaffe.vision.boxes import INCLUSIVE, Floats, overlaps, ranked

AP_VERSIONS = ("11point", "MaxIntegral", "Integral")
# The columns of a verdict: image, class, score, true positive, false positive.
VERDICT_WIDTH = 5


class Judge(HostLayer):
    """Marks detections right or wrong. A test gives its top's mean average precision."""

    bottom_count = (2, 2)
    host_bottoms = (0, 1)
    differentiable_bottoms = 0

    def verdicts(self, top: Floats) -> Floats:
        """The top, as the rows that `average_precisions` takes."""
        return top.reshape(-1, VERDICT_WIDTH)


@register("DetectionEvaluate")
class DetectionEvaluate(Judge):
    """Detections and AnnotatedData's labels to (1, 1, rows, 5).

    First comes a row (-1, class, objects, -1, -1) for each class, and then a row (image, class,
    score, true, false) for each detection. One that finds an ignored, difficult object is neither.
    """

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.detection_evaluate_param
        if not settings.num_classes or not settings.overlap_threshold > 0:
            raise DefinitionError("num_classes and overlap_threshold must be above 0")
        self._classes = np.setdiff1d(range(settings.num_classes), settings.background_label_id)
        if settings.HasField("resize_param"):
            check_resize(settings.resize_param)
        self._sizes, self._seen = [], 0
        if settings.name_size_file:
            path = locate(settings.name_size_file, self.context.folder, "name_size_file")
            self._sizes = [size for _, size in read_name_sizes(path)]
        return ()

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        box_coding.check_rows(
            shapes[0], box_coding.DETECTION_WIDTH, "the first bottom, the detections,"
        )
        box_coding.check_rows(shapes[1], box_coding.LABEL_WIDTH, "the second bottom, the labels,")
        return [((1, 1, len(self._classes) + 1, VERDICT_WIDTH), "float32")]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        self.expected_results([bottom.shape for bottom in bottoms])
        settings = self.definition.detection_evaluate_param
        found, truths = (bottom.reshape(-1, bottom.shape[-1]) for bottom in bottoms)
        images = int(max(found[:, 0].max(initial=0), truths[:, 0].max(initial=0))) + 1
        found, truths = found[(found[:, :2] != -1).all(1)], truths[truths[:, 0] != -1]
        for what, rows in (("a label", truths), ("a detection", found)):
            if len(strays := np.setdiff1d(rows[:, 1], self._classes)):
                raise DataError(
                    f"{what} has class {strays[0]:g}, which is the background or is not below "
                    f"num_classes {settings.num_classes}"
                )

        counted = truths if settings.evaluate_difficult_gt else truths[truths[:, 7] == 0]
        totals = np.full((len(self._classes), VERDICT_WIDTH), -1, np.float32)
        totals[:, 1] = self._classes
        totals[:, 2] = (counted[:, 1] == self._classes[:, None]).sum(1)
        found = found[np.lexsort((-found[:, 2], found[:, 1], found[:, 0]))]
        verdicts = [
            self._judge(found[found[:, 0] == image], truths[truths[:, 0] == image], int(image))
            for image in np.unique(found[:, 0])
        ]
        if self._sizes:
            self._seen = (self._seen + images) % len(self._sizes)
        return [np.concatenate([totals, *verdicts])[None, None]]

    def _judge(self, found: Floats, truths: Floats, image: int) -> NDArray[np.float32]:
        settings = self.definition.detection_evaluate_param
        verdicts = np.zeros((len(found), VERDICT_WIDTH), np.float32)
        verdicts[:, :3], verdicts[:, 4] = found[:, :3], 1
        if not len(truths):
            return verdicts
        boxes = [found[:, box_coding.DETECTION_BOX], truths[:, box_coding.LABEL_BOX]]
        if self._sizes:
            size = self._sizes[(self._seen + image) % len(self._sizes)]
            boxes = [to_pixels(part, size, settings.resize_param) + INCLUSIVE for part in boxes]
        table = overlaps(*boxes) * (found[:, 1, None] == truths[:, 1])
        nearest, hits = table.argmax(1), table.max(1) >= settings.overlap_threshold
        if not settings.evaluate_difficult_gt:
            ignored = hits & (truths[nearest, 7] != 0)
            verdicts[ignored, 4], hits = 0, hits & ~ignored
        _, firsts = np.unique(nearest[hits], return_index=True)
        verdicts[np.flatnonzero(hits)[firsts], 3:] = 1, 0
        return verdicts

    def forward(self, call: Call) -> Tops:
        return call.hosted[0]

    def position(self) -> Any:
        return self._seen if self._sizes else None

    def seek(self, position: Any) -> None:
        self._seen = int(position)


def average_precisions(verdicts: Floats, version: str) -> dict[int, float]:
    """Each class's, from all the rows that DetectionEvaluate gave during a test."""
    is_total = verdicts[:, 0] == -1
    totals, judged = verdicts[is_total], verdicts[~is_total & verdicts[:, 3:].any(1)]
    precisions = {}
    for label in np.unique(totals[:, 1]):
        own = judged[judged[:, 1] == label]
        objects = int(totals[totals[:, 1] == label, 2].sum())
        precisions[int(label)] = _average_precision(own[ranked(own[:, 2]), 3] > 0, objects, version)
    return precisions


def _average_precision(correct: NDArray[np.bool_], objects: int, version: str) -> float:
    if not objects:
        return 0.0
    hits = correct.cumsum()
    precision = hits / np.arange(1, len(hits) + 1)
    if version != "Integral":
        precision = np.maximum.accumulate(precision[::-1])[::-1]
    if version != "11point":
        return float(precision[correct].sum() / objects)
    reached = np.searchsorted(10 * hits, np.arange(11) * objects)
    return float(np.append(precision, 0)[reached].mean())
