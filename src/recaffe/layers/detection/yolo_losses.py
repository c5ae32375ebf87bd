"""The losses that train YOLO.

As in Darknet, each prediction gets a pull toward its target, and that is the gradient. The top is
only a measure of the pulls, for the log.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, HostLayer, Tops, Weight, register
from recaffe.layers.detection import yolo_labels
from recaffe.layers.detection.yolo_labels import CAFFE_YOLOV2, INTEL, MOBILENET_YOLO, Objects
from recaffe.layers.loss import total
from recaffe.vision.boxes import Floats, overlaps
from recaffe.vision.yolo_boxes import corners, sigmoid

# A prediction's channels are x, y, width, height, its belief in an object, and then the classes.
_BELIEF, _CLASSES = 4, 5
# caffe-yolov2 pulls every box gently toward its anchor, for this many images.
_EARLY_IMAGES, _EARLY_PULL = 12800, 0.01


def anchor_sides(settings: Message, count: int) -> Floats:
    sides = np.array(settings.biases, np.float32)
    if not count or len(sides) < 2 * count or not (sides > 0).all():
        raise DefinitionError(
            f"{count} anchors need {2 * count} biases above 0, a width and a height for each"
        )
    return sides[: len(sides) // 2 * 2].reshape(-1, 2)


def head_shape(shape: Shape, anchors: int, classes: int) -> Shape:
    """(N, anchors * (5 + classes), H, W), with those two as axes of their own."""
    if len(shape) != 4 or shape[1] != anchors * (_CLASSES + classes) or not classes:
        raise ShapeError(
            f"{anchors} anchors and {classes} classes need a bottom of (N, "
            f"{anchors * (_CLASSES + classes)}, H, W), not {shape}"
        )
    return shape[0], anchors, _CLASSES + classes, *shape[2:]


def predicted_boxes(values: Floats, anchors: Floats) -> Floats:
    """One image's (anchors, H, W, channels), with anchors in cells, to centres and sides."""
    grid = np.array(values.shape[2:0:-1], np.float32)
    cells = np.stack(np.meshgrid(*map(np.arange, grid)), -1)
    with np.errstate(over="ignore"):
        sides = np.exp(values[..., 2:4]) * anchors[:, None, None]
    return np.concatenate([(cells + sigmoid(values[..., :2])) / grid, sides / grid], axis=-1)


def _likeness(sides: Floats, others: Floats) -> Floats:
    """The overlap of a box with each of `others`, were they on one centre."""
    shared: Floats = np.minimum(sides, others).prod(-1)
    return np.asarray(shared / (sides.prod() + others.prod(-1) - shared))


class _Image(NamedTuple):
    """One image's arrays, each (anchors, H, W, ...)."""

    values: Floats
    boxes: Floats
    targets: Floats
    pulls: Floats

    def cell_of(self, box: Floats) -> tuple[int, int]:
        height, width = self.values.shape[1:3]
        return min(int(box[1] * height), height - 1), min(int(box[0] * width), width - 1)

    def aim(self, place: tuple[int, int, int], box: Floats, anchor: Floats, pull: float) -> None:
        scaled = box * (self.values.shape[2:0:-1] * 2)
        self.targets[place][:_BELIEF] = *(scaled[:2] - place[:0:-1]), *np.log(scaled[2:] / anchor)
        self.pulls[place][:_BELIEF] = pull


class _YoloLoss(HostLayer):
    """A loss for which the host chooses each prediction's target, and how hard it is pulled."""

    bottom_count = (2, 2)
    host_bottoms = (0, 1)
    loss_weight = 1.0
    differentiable_bottoms = 1
    settings: Message
    # Those of this head, in cells.
    anchors: Floats

    @abstractmethod
    def assign(self, image: _Image, objects: Objects) -> None:
        """Set the targets and pulls of an image's objects.

        They begin as targets of 0, with pulls of 1 on the beliefs that no object is near.
        """

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        shape = head_shape(shapes[0], self.settings.num, self.settings.num_class)
        yolo_labels.fork_of(shapes[1], shape[0])
        return [(shape, "float32")] * 2

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        (shape, _), _ = self.expected_results([bottom.shape for bottom in bottoms])
        arrays = bottoms[0].reshape(shape), np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        labels = yolo_labels.objects_by_image(bottoms[1], shape[0], self.settings.num_class)
        for index, objects in enumerate(labels):
            values, targets, pulls = (np.moveaxis(array[index], 1, -1) for array in arrays)
            boxes = predicted_boxes(values, self.anchors)
            best = overlaps(corners(boxes.reshape(-1, 4)), corners(objects.boxes)).max(1, initial=0)
            pulls[..., _BELIEF] = (best <= self.settings.thresh).reshape(boxes.shape[:3])
            self.assign(_Image(values, boxes, targets, pulls), objects)
        return arrays[1:]


def _pulled(x: Tensor, pulls: Tensor, measure: Tensor) -> Tensor:
    batch = max(x.shape[0], 1)
    return fn.with_gradient(measure, [x], lambda g: [pulls * (g / batch)])


@register("RegionLoss", replaceable=True)
class RegionLoss(_YoloLoss):
    """YOLOv2's loss: squared errors of boxes and beliefs, and the classes' cross-entropy.

    The labels' shape tells which fork's it is: (N, 1, rows, 5) for MobileNet-YOLO, (N, 5 * rows)
    for caffe-yolov2, or AnnotatedData's for Intel Caffe. The top is the sum of the squared pulls,
    which MobileNet-YOLO divides by N. The gradient is the pulls over N.
    """

    has_side_effects = True

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        self.settings = settings = self.definition.region_loss_param
        if settings.coords != 4:
            raise DefinitionError(f"coords must be 4, not {settings.coords}")
        self.anchors = anchor_sides(settings, settings.num)[: settings.num]
        self._fork = yolo_labels.fork_of(shapes[1], (*shapes[0], 1)[0])
        self._images_seen = 0
        return ()

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        self._images_seen += math.prod(bottoms[0].shape[:1])
        return super().call_host(bottoms)

    def assign(self, image: _Image, objects: Objects) -> None:
        settings, (_, boxes, targets, pulls) = self.settings, image
        grid = np.array(boxes.shape[2:0:-1])
        pulls *= settings.noobject_scale
        if self._fork == CAFFE_YOLOV2 and self._images_seen <= _EARLY_IMAGES:
            targets[..., :2], pulls[..., :_BELIEF] = 0.5, _EARLY_PULL
        for label, box in zip(*objects, strict=True):
            row, column = image.cell_of(box)
            sides = self.anchors / grid if settings.bias_match else boxes[:, row, column, 2:]
            place = int(_likeness(box[2:], sides).argmax()), row, column
            pull, belief = settings.coord_scale, 1.0
            if self._fork == MOBILENET_YOLO and settings.rescore:
                belief = overlaps(corners(boxes[place][None]), corners(box[None])).item()
            elif self._fork == MOBILENET_YOLO:
                pull *= 2 - box[2] * box[3]
            image.aim(place, box, self.anchors[place[0]], pull)
            targets[place][_BELIEF:] = belief, *(np.arange(settings.num_class) == label)
            pulls[place][_BELIEF:] = settings.class_scale
            pulls[place][_BELIEF] = settings.object_scale

    def forward(self, call: Call) -> Tops:
        targets, strengths = call.hosted
        x = call.bottoms[0].reshape(targets.shape)
        channel = fn.positions(x, 2)
        is_squashed = (channel < 2) + fn.equal(channel, _BELIEF)
        shares = fn.softmax(fn.where(channel >= _CLASSES, x, -np.inf), 2)
        y = fn.where(is_squashed, fn.sigmoid(x), fn.where(channel >= _CLASSES, shares, x))
        errors = y - targets
        if self._fork == INTEL:
            # It bounds the boxes' errors, and eases off on the objects that it believes in.
            bounded = fn.minimum(fn.maximum(errors, -1), 1)
            is_object = fn.equal(channel, _BELIEF) * targets
            errors = fn.where(is_object, errors * errors * errors * 2, bounded)
        pulls = fn.where(strengths, errors * strengths * fn.where(is_squashed, y * (1 - y), 1), 0)
        divisor = max(x.shape[0], 1) if self._fork == MOBILENET_YOLO else 1
        return _pulled(x, pulls, total(pulls * pulls) / divisor)

    def position(self) -> Any:
        return self._images_seen

    def seek(self, position: Any) -> None:
        self._images_seen = int(position)


@register("Yolov3", replaceable=True)
class Yolov3(_YoloLoss):
    """YOLOv3's loss for one head: squared errors of the sides, and cross-entropies of the rest.

    The labels are as RegionLoss's. An object goes to its likeliest anchor of all, and to those
    that overlap it by over `iou_thresh`, if they are in `mask`. The top is the sum of the squared
    pulls over N, and the gradient is the pulls over N.
    """

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        self.settings = settings = self.definition.yolov3_param
        self._mask = list(settings.mask)[: settings.num]
        if not 0 < settings.num == len(self._mask) or not settings.anchors_scale:
            raise DefinitionError(
                f"give anchors_scale, and a mask for each of {settings.num} anchors"
            )
        self._all_anchors = anchor_sides(settings, max(self._mask) + 1) / settings.anchors_scale
        self.anchors = self._all_anchors[self._mask]
        return ()

    def assign(self, image: _Image, objects: Objects) -> None:
        settings, (_, boxes, targets, pulls) = self.settings, image
        doubt = settings.label_smooth_eps / 2
        for label, box in zip(*objects, strict=True):
            likeness = _likeness(box[2:] * boxes.shape[2:0:-1], self._all_anchors)
            for slot, anchor in enumerate(self._mask):
                if anchor != likeness.argmax() and likeness[anchor] <= settings.iou_thresh:
                    continue
                place = slot, *image.cell_of(box)
                pull = settings.coord_scale * (2 - box[2] * box[3])
                image.aim(place, box, self.anchors[slot], pull)
                # Objects that share a prediction keep all their classes.
                classes = targets[place][_CLASSES:]
                classes[classes == 0], classes[label] = doubt, 1 - doubt
                targets[place][_BELIEF], pulls[place][_CLASSES:] = 1, settings.class_scale
                pulls[place][_BELIEF] = settings.object_scale if settings.use_logic_gradient else 1

    def forward(self, call: Call) -> Tops:
        targets, strengths = call.hosted
        x = call.bottoms[0].reshape(targets.shape)
        channel = fn.positions(x, 2)
        is_squashed = (channel < 2) + (channel >= _BELIEF)
        y = fn.where(is_squashed, fn.sigmoid(x), x)
        pulls = fn.where(strengths, (y - targets) * strengths, 0)
        measure = total(pulls * pulls) / max(x.shape[0], 1)
        if self.settings.use_logic_gradient:
            pulls = pulls * fn.where(is_squashed, y * (1 - y), 1)
        return _pulled(x, pulls, measure)
