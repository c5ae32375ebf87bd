"""The YOLO forks' activation and output layers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.formats.darknet.yolo_head import YoloHead
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import MANY, Call, HostLayer, Tops, Weight, register
from recaffe.layers.neuron import Neuron
from recaffe.vision.boxes import Floats, suppress
from recaffe.vision.yolo_boxes import Candidates, candidates, corners, joined

_CLCAFFE_FIELDS = ("visualize", "visualize_threshold", "save_file", "ssd_format")


@register("Mish")
class Mish(Neuron):
    """y = x * tanh(log(1 + exp(x)))."""

    def activate(self, x: Tensor) -> Tensor:
        # The same with one exponential. Above 20 the factor is 1 to the last bit.
        power = fn.exp(fn.minimum(x, 20))
        odds = power * (power + 2)
        factor = odds / (odds + 2)
        slope = factor + x * (1 - factor * factor) * (power / (power + 1))
        return fn.with_gradient(x * factor, [x], lambda g: [g * slope])


def _anchors(settings: Message, numbers: Sequence[int]) -> tuple[tuple[float, float], ...]:
    sides = settings.biases
    if not numbers or not settings.num_classes:
        raise DefinitionError("num_box and num_classes must be 1 or more")
    if len(sides) < 2 * max(numbers) + 2:
        raise DefinitionError(
            f"anchor {max(numbers)} needs {2 * max(numbers) + 2} biases, a width and a height for "
            f"each, but there are {len(sides)}"
        )
    return tuple((sides[2 * number], sides[2 * number + 1]) for number in numbers)


def _just_below(threshold: float) -> float:
    """Turns the forks' `>=` into `>`."""
    return float(np.nextafter(np.float32(threshold), np.float32(-1)))


class _YoloOutput(HostLayer):
    """Heads to (1, 1, detections, 7). Boxes of all classes suppress each other."""

    bottom_count = (1, MANY)
    differentiable_bottoms = 0
    settings: Message
    heads: list[YoloHead]
    # Whether rows are SSD's, or else (image, class from 0, score, centre x, y, width, height).
    gives_corners = True
    # Whether no detections are written as a row of -1 for each image.
    marks_nothing = True

    @abstractmethod
    def select(self, values: Floats, index: int) -> Candidates:
        """The candidates in one image's (height, width, channels) of bottom `index`."""

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        return [((1, 1, 1, 7), "float32")]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        self.check_shapes([bottom.shape for bottom in bottoms])
        images, tables = len(bottoms[0]), [np.empty((0, 7))]
        for image in range(images):
            boxes, scores, labels = joined(
                [self.select(x[image].transpose(1, 2, 0), i) for i, x in enumerate(bottoms)]
            )
            sides = corners(boxes)
            kept = suppress(sides, scores, _just_below(self.settings.nms_threshold))
            if self.gives_corners:
                boxes, labels = sides, labels + 1
            columns = np.full(len(kept), image), labels[kept], scores[kept], boxes[kept]
            tables.append(np.column_stack(columns))
        rows = np.concatenate(tables, dtype=np.float32)
        if self.marks_nothing and not len(rows):
            rows = np.full((images, 7), -1, np.float32)
            rows[:, 0] = np.arange(images)
        return [rows[None, None]]

    def forward(self, call: Call) -> Tops:
        self.check_shapes([call.bottoms[index].shape for index in self.host_bottoms])
        return call.hosted[0]

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        for shape, head in zip(shapes, self.heads, strict=True):
            if len(shape) != 4 or shape[0] != shapes[0][0]:
                raise ShapeError(
                    f"the bottoms must be (batch, channels, height, width) of one batch: {shapes}"
                )
            if shape[1] != head.channels:
                raise ShapeError(f"{head.mismatch(shape[1])}. Check num_classes and num_box")


@register("YoloDetectionOutput")
class YoloDetectionOutput(_YoloOutput):
    """YOLOv2's heads to rows of (image, class + 1, score, left, top, right, bottom).

    That is MobileNet-YOLO's form. clCaffe's is known by a second bottom that is the image, or by
    one of its own settings. Without `ssd_format`, its rows are (image, class, score, centre x,
    centre y, width, height). The grid's size is the bottom's, whatever `side` says.
    """

    bottom_count = (1, 2)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        self.settings = settings = self.definition.yolo_detection_output_param
        if settings.coords != 4:
            raise DefinitionError(f"coords must be 4, not {settings.coords}")
        anchors = _anchors(settings, range(settings.num_box))
        head = YoloHead(anchors, settings.num_classes, in_cells=True, softmax=True)
        sees_image = len(shapes) == 2 and shapes[1][1:2] in ((1,), (3,), (4,))
        self.host_bottoms = range(len(shapes) - sees_image)
        self.heads = [head] * len(self.host_bottoms)
        if sees_image or any(map(settings.HasField, _CLCAFFE_FIELDS)):
            self.gives_corners, self.marks_nothing = settings.ssd_format, False
        return ()

    def select(self, values: Floats, index: int) -> Candidates:
        threshold = _just_below(self.settings.confidence_threshold)
        return candidates(values, self.heads[index], (), threshold, best_class_only=True)


@register("Yolov3DetectionOutput")
class Yolov3DetectionOutput(_YoloOutput):
    """YOLOv3's heads to rows of (image, class + 1, score, left, top, right, bottom).

    `mask` lists each bottom's anchors in turn, and `anchors_scale` its stride. With
    `gaussian_box`, each coordinate is followed by an uncertainty, which lowers the score.
    """

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        self.settings = settings = self.definition.yolov3_detection_output_param
        count, each = len(shapes), settings.num_box
        if settings.mask_group_num != count:
            raise DefinitionError(
                f"mask_group_num is {settings.mask_group_num}, but there are {count} bottom(s)"
            )
        if len(settings.anchors_scale) < count or 0 in settings.anchors_scale:
            raise DefinitionError(f"give an anchors_scale above 0 for each of {count} bottom(s)")
        group = len(settings.mask) // count
        if group < each:
            raise DefinitionError(
                f"{count} bottom(s) with num_box {each} need {count * each} mask entries, not "
                f"{len(settings.mask)}"
            )
        masks = [settings.mask[index * group :][:each] for index in range(count)]
        self.heads = [
            YoloHead(_anchors(settings, mask), settings.num_classes, gaussian=settings.gaussian_box)
            for mask in masks
        ]
        self.host_bottoms = range(count)
        return ()

    def select(self, values: Floats, index: int) -> Candidates:
        head, stride = self.heads[index], self.settings.anchors_scale[index]
        height, width, _ = values.shape
        size = height * stride, width * stride
        return candidates(values, head, size, self.settings.confidence_threshold)
