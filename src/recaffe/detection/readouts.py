"""The ways in which a net's outputs hold boxes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from recaffe.detection.yolo import share_anchors
from recaffe.errors import ShapeError, UsageError
from recaffe.formats.darknet.reader import DarknetFile
from recaffe.formats.darknet.yolo_head import YoloHead
from recaffe.formats.model_file import ModelFile
from recaffe.layers.detection.yolo import YoloDetectionOutput, Yolov3DetectionOutput
from recaffe.net.net import Net
from recaffe.net.wiring.wired_layer import WiredLayer
from recaffe.vision import box_coding
from recaffe.vision.boxes import Floats, Indices, ranked, suppress
from recaffe.vision.yolo_boxes import candidates, corners, joined

# What SSD divides the offsets of a centre, and of a side, by in training.
_VARIANCES = np.array([0.1, 0.1, 0.2, 0.2], np.float32)


class Found(NamedTuple):
    """A readout's boxes, best first: (left, top, right, bottom), as fractions of the input."""

    boxes: Floats
    scores: Floats
    labels: Indices


class Readout(Protocol):
    """Makes boxes of the values of some `blobs`."""

    blobs: list[str]
    is_yolo: bool
    # How many classes there are, and the label of the first. SSD's 0 is the background.
    classes: int
    first_label: int

    def read(self, values: Mapping[str, Floats], confidence: float, nms: float) -> Found: ...


def _survivors(boxes: Floats, scores: Floats, labels: Indices, nms: float) -> Found:
    kept = suppress(boxes, scores, nms, groups=labels)
    return Found(boxes[kept], scores[kept], labels[kept])


class OutputLayer:
    """Rows of (image, label, score, box), which the net has already thinned out."""

    def __init__(self, wired: WiredLayer) -> None:
        self.blobs, layer = [wired.tops[0].name], wired.layer
        self.is_yolo, self._gives_corners = False, True
        if isinstance(layer, YoloDetectionOutput | Yolov3DetectionOutput):
            self.is_yolo, self._gives_corners = True, layer.gives_corners
            self.classes, self.first_label = layer.settings.num_classes, int(layer.gives_corners)
        else:
            settings = layer.definition.detection_output_param
            self.first_label = int(settings.background_label_id == 0)
            self.classes = settings.num_classes - self.first_label

    def read(self, values: Mapping[str, Floats], confidence: float, nms: float) -> Found:
        rows = values[self.blobs[0]].reshape(-1, 7)
        rows = rows[rows[:, 2] > confidence]
        rows = rows[ranked(rows[:, 2])]
        boxes = rows[:, 3:] if self._gives_corners else corners(rows[:, 3:])
        return Found(boxes, rows[:, 2], rows[:, 1].astype(np.intp))


class YoloHeads:
    """Reads boxes from undecoded YOLO heads, given by the names of their blobs."""

    is_yolo, first_label = True, 0

    def __init__(self, net: Net, heads: dict[str, YoloHead], channels_last: bool) -> None:
        self.blobs, self._heads = list(heads), heads
        self._size = net.blobs[net.inputs[0]].shape[2:]
        self._order = (0, 1, 2) if channels_last else (1, 2, 0)
        self.classes = max(head.classes for head in heads.values())

    @classmethod
    def of_outputs(cls, net: Net, anchors: ArrayLike) -> YoloHeads:
        shapes = [net.blobs[name].shape for name in net.outputs]
        shares, heads = share_anchors(anchors, [shape[2:] for shape in shapes]), {}
        for name, shape, own in zip(net.outputs, shapes, shares, strict=True):
            values, rest = divmod(shape[1], len(own))
            if rest or values < 6:
                raise ShapeError(
                    f"{net.origin}: the {shape[1]} channels of {name!r} are not 5 values and some "
                    f"classes for each of {len(own)} anchors; check the anchors"
                )
            heads[name] = YoloHead(own, values - 5)
        return cls(net, heads, channels_last=False)

    def read(self, values: Mapping[str, Floats], confidence: float, nms: float) -> Found:
        parts = [
            candidates(values[name][0].transpose(self._order), head, self._size, confidence)
            for name, head in self._heads.items()
        ]
        centred, scores, labels = joined(parts)
        return _survivors(corners(centred), scores, labels, nms)


class YoloBoxes:
    """Heads that the net decodes itself, to a box's centre and size in pixels, and then scores.

    YOLOv5's are (1, boxes, 5 + classes), where the first score multiplies the others. YOLOv8's
    are (1, 4 + classes, boxes).
    """

    is_yolo, first_label = True, 0

    def __init__(self, net: Net, name: str) -> None:
        self.blobs, (_, rows, columns), self._origin = [name], net.blobs[name].shape, net.origin
        self._is_v5 = rows > columns
        self.classes = min(rows, columns) - 4 - self._is_v5
        self._size = np.tile(np.array(net.blobs[net.inputs[0]].shape[:1:-1], np.float32), 2)

    def read(self, values: Mapping[str, Floats], confidence: float, nms: float) -> Found:
        (table,) = values[self.blobs[0]]
        rows = table if self._is_v5 else table.T
        scores = rows[:, 5:] * rows[:, 4:5] if self._is_v5 else rows[:, 4:]
        owners, labels = np.nonzero(scores > confidence)
        if (scores[owners, labels] > 1).any():
            raise UsageError(f"{self._origin} is not a detector: its scores exceed 1")
        boxes = corners(rows[owners, :4] / self._size)
        return _survivors(boxes, scores[owners, labels], labels, nms)


class SsdOffsets:
    """Offsets (1, priors, 4) and probabilities (1, priors, classes), with square priors."""

    is_yolo, first_label = False, 1

    def __init__(self, net: Net, offsets: str, probabilities: str, sides: ArrayLike) -> None:
        self.blobs = [offsets, probabilities]
        self.classes = net.blobs[probabilities].shape[2] - 1
        self._priors = _square_priors(net, offsets, np.ravel(np.asarray(sides, float)))

    def read(self, values: Mapping[str, Floats], confidence: float, nms: float) -> Found:
        offsets, probabilities = (values[name][0] for name in self.blobs)
        owners, classes = np.nonzero(probabilities[:, 1:] > confidence)
        scaled = offsets[owners] * _VARIANCES
        boxes = box_coding.decode(scaled, self._priors[owners], box_coding.CENTER_SIZE)
        return _survivors(boxes, probabilities[owners, classes + 1], classes + 1, nms)


def _maps_behind(net: Net, name: str) -> list[Sequence[int]]:
    """The shapes of the convolutions' tops that a blob rearranges, in order."""
    wired = next(s for s in reversed(net.layers) if net.blobs[name] in s.tops)
    if wired.definition.type in ("Concat", "Flatten", "Permute", "Reshape", "Split"):
        bottoms = [blob.name for blob in wired.bottoms if blob.name != name]
        return [shape for bottom in bottoms for shape in _maps_behind(net, bottom)]
    return [net.blobs[name].shape]


def _square_priors(net: Net, offsets: str, sides: Floats) -> Floats:
    maps, size = _maps_behind(net, offsets), np.array(net.blobs[net.inputs[0]].shape[:1:-1])
    if not maps or any(len(shape) != 4 or shape[1] % 4 for shape in maps):
        raise ShapeError(f"{net.origin}: {offsets!r} is not made of maps of four values a prior")
    counts = [shape[1] // 4 for shape in maps]
    if len(sides) != sum(counts) or not (sides > 0).all():
        raise UsageError(
            f"{net.origin}: its maps have {counts} priors a cell, so anchors must be "
            f"{sum(counts)} sides in pixels, not {len(sides)}"
        )
    priors = []
    for (_, _, rows, columns), own in zip(maps, np.split(sides, np.cumsum(counts)), strict=False):
        stride = 2 ** round(math.log2(size[0] / columns))
        y, x, side = np.meshgrid(np.arange(rows), np.arange(columns), own, indexing="ij")
        pixels = np.stack([(x + 0.5) * stride, (y + 0.5) * stride, side, side], axis=-1)
        priors.append(pixels.reshape(-1, 4) / np.tile(size, 2))
    return corners(np.concatenate(priors, dtype=np.float32).clip(0, 1))


def readout_of(file: ModelFile, net: Net, anchors: ArrayLike | None) -> Readout:
    if isinstance(file, DarknetFile):
        if not file.darknet.outputs:
            raise UsageError(f"{net.origin} is not a detector: it has no [yolo] or [region]")
        if anchors is not None:
            raise UsageError(f"{net.origin} has its own anchors; give none")
        heads = {output.blob: output.head for output in file.darknet.outputs}
        return YoloHeads(net, heads, channels_last=True)
    kinds = ("DetectionOutput", "YoloDetectionOutput", "Yolov3DetectionOutput")
    if layers := [wired for wired in net.layers if wired.definition.type in kinds]:
        if anchors is not None:
            raise UsageError(f"{net.origin}: {layers[-1].name!r} has its own anchors; give none")
        return OutputLayer(layers[-1])
    shapes = {name: net.blobs[name].shape for name in net.outputs}
    name, shape = next(iter(shapes.items()), ("", ()))
    joins = [w.tops[0].name for w in net.layers if w.definition.type == "Concat"]
    is_decoded = len(shapes) == 1 and len(shape) == 3 and min(shape[1:]) > 4 + (shape[1] > shape[2])
    if is_decoded and name in joins and anchors is None:
        return YoloBoxes(net, name)
    outputs = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    # Probabilities may have four classes too, but only they come from a Softmax.
    scored = [s.tops[0].name for s in net.layers if s.layer.definition.type == "Softmax"]
    offsets = [name for name, shape in shapes.items() if shape[2:] == (4,) and name not in scored]
    probabilities = [name for name, shape in shapes.items() if len(shape) == 3 and name in scored]
    is_ssd = len(offsets) == len(probabilities) == 1
    is_yolo = not scored and all(len(shape) == 4 and shape[1] > 5 for shape in shapes.values())
    if not (is_ssd or is_yolo):
        raise UsageError(f"{net.origin} is not an SSD or YOLO detector: it gives {outputs}")
    if anchors is None:
        needed = "the sides of its priors" if is_ssd else "those of the .cfg that it came from"
        raise UsageError(
            f"{net.origin} has no layer that makes boxes of {outputs}. Give anchors: {needed}"
        )
    if is_ssd:
        return SsdOffsets(net, offsets[0], probabilities[0], anchors)
    return YoloHeads.of_outputs(net, anchors)
