"""OpenCV's wrappers that take a picture and give a class or boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.dnn.blobs import blobFromImage
from recaffe.dnn.net import Array, Net
from recaffe.dnn.readers import Region, readNet
from recaffe.dnn.suppression import NMSBoxes
from recaffe.errors import UsageError
from recaffe.formats.files import PathLike

Integers = NDArray[np.int32]
# The classes, scores and (left, top, width, height) of some boxes.
_Found = tuple[Integers, Array, Integers]


class Model:
    """A net, or the files that `readNet` takes, with the settings of `blobFromImage`."""

    def __init__(self, model: Net | PathLike, config: PathLike = "") -> None:
        self._net = model if isinstance(model, Net) else readNet(model, config)
        self.setInputParams()

    def setInputParams(
        self,
        scale: float = 1.0,
        size: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        self._scale, self._size, self._mean = scale, size, mean
        self._swap, self._crop = swapRB, crop

    def setInputSize(self, width: int | Sequence[int], height: int = 0) -> Model:
        self._size = width if isinstance(width, Sequence) else (width, height)
        return self

    def setInputScale(self, scale: float) -> Model:
        self._scale = scale
        return self

    def setInputMean(self, mean: ArrayLike) -> Model:
        self._mean = mean
        return self

    def setInputSwapRB(self, swapRB: bool) -> Model:
        self._swap = swapRB
        return self

    def setInputCrop(self, crop: bool) -> Model:
        self._crop = crop
        return self

    def setPreferableBackend(self, backendId: int) -> Model:
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> Model:
        self._net.setPreferableTarget(targetId)
        return self

    def predict(self, frame: NDArray[Any]) -> tuple[Array, ...]:
        """The net's outputs. Without a size, the frame gets the definition's."""
        net = self._net
        size = self._size if self._size is not None and any(self._size) else net.input_size
        net.setInput(blobFromImage(frame, self._scale, size, self._mean, self._swap, self._crop))
        return tuple(net.forward(net.getUnconnectedOutLayersNames()))


class ClassificationModel(Model):
    def classify(self, frame: NDArray[Any]) -> tuple[int, float]:
        scores, *others = self.predict(frame)
        if others:
            raise UsageError(f"a classifier has one output, not {1 + len(others)}")
        return int(scores.argmax()), float(scores.max())


class DetectionModel(Model):
    def __init__(self, model: Net | PathLike, config: PathLike = "") -> None:
        super().__init__(model, config)
        outputs = [self._net.getLayer(name) for name in self._net.getUnconnectedOutLayersNames()]
        kinds = sorted({layer.type for layer in outputs})
        if kinds not in (["Region"], ["DetectionOutput"]):
            raise UsageError(
                f"a DetectionModel ends in [yolo], [region] or DetectionOutput, not in {kinds}; "
                "recaffe.detection.Detector takes more"
            )
        self._is_yolo, self._across_classes = kinds == ["Region"], False
        for layer in outputs:
            if isinstance(layer.postprocess, Region):
                layer.postprocess.nms = 0

    def setNmsAcrossClasses(self, value: bool) -> DetectionModel:
        self._across_classes = value
        return self

    def detect(
        self, frame: NDArray[Any], confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> _Found | tuple[tuple[()], tuple[()], tuple[()]]:
        """Classes, scores, and boxes of (left, top, width, height) in the frame's pixels."""
        rows = np.concatenate([y.reshape(-1, y.shape[-1]) for y in self.predict(frame)])
        size = np.array(frame.shape[1::-1], np.int32)
        read = _from_regions if self._is_yolo else _from_detections
        labels, scores, boxes = read(rows, size, confThreshold)
        boxes[:, :2] = boxes[:, :2].clip(0, size - 1)
        boxes[:, 2:] = boxes[:, 2:].clip(1, size - boxes[:, :2])
        kept = list(range(len(labels)))
        if self._is_yolo and nmsThreshold:
            groups = np.zeros_like(labels) if self._across_classes else labels
            kept = []
            for group in np.unique(groups):
                own = np.flatnonzero(groups == group)
                best = NMSBoxes(boxes[own], scores[own], confThreshold, nmsThreshold)
                kept += [own[index] for index in best]
        return (labels[kept], scores[kept], boxes[kept]) if kept else ((), (), ())


def _from_regions(rows: Array, size: Integers, least: float) -> _Found:
    rows = rows[rows[:, 5:].max(1) >= np.float32(least)]
    boxes = (rows[:, :4] * np.tile(size, 2).astype(np.float32)).astype(np.int32)
    boxes[:, :2] -= boxes[:, 2:] // 2
    return rows[:, 5:].argmax(1).astype(np.int32), rows[:, 5:].max(1), boxes


def _from_detections(rows: Array, size: Integers, least: float) -> _Found:
    rows = rows[rows[:, 2] >= np.float32(least)]
    boxes = (rows[:, 3:] * np.tile(size, 2).astype(np.float32)).astype(np.int32)
    boxes[:, 2:] -= boxes[:, :2] - 1
    return rows[:, 1].astype(np.int32), rows[:, 2], boxes
