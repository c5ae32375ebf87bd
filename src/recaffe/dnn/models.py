"""OpenCV's wrappers that take a picture and give a class, boxes, points or a mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.dnn.blobs import Image2BlobParams, blobFromImageWithParams, scalar
from recaffe.dnn.constants import DNN_PMODE_CROP_CENTER, DNN_PMODE_NULL
from recaffe.dnn.net import Net
from recaffe.dnn.opencv import catchable_methods, native
from recaffe.dnn.readers import readNet
from recaffe.dnn.suppression import NMSBoxes
from recaffe.dnn.weights import Array
from recaffe.errors import UsageError
from recaffe.formats.files import PathLike

Integers = NDArray[np.int32]
# The classes, scores and (left, top, width, height) of some boxes.
_Found = tuple[Integers, Array, Integers]
# What OpenCV tells a Faster R-CNN that the picture was enlarged by.
_IM_INFO_SCALE = 1.6
# Setters give back the model, so that calls can be chained.
AnyModel = TypeVar("AnyModel", bound="Model")


@catchable_methods
class Model:
    """A net, or the files that `readNet` takes, with the settings of `blobFromImage`.

    For a net of OpenCV's own, the result is OpenCV's class of the same name.
    """

    _net: Net

    def __new__(cls, model: Any = "", config: Any = "", *args: Any, **kwargs: Any) -> Any:
        if not cls.__module__.startswith(f"{__package__}."):
            # A script's own subclass has other arguments.
            return super().__new__(cls)
        net = _net_of(model, config, *args, **kwargs)
        if not isinstance(net, Net):
            return getattr(native(), cls.__name__)(net)
        made = super().__new__(cls)
        made._net = net
        return made

    def __init__(
        self, model: Net | PathLike = "", config: PathLike = "", *, network: Net | None = None
    ) -> None:
        if not hasattr(self, "_net"):
            self._net = _net_of(model, config, network=network)
        self._outputs = self._net.getUnconnectedOutLayersNames()
        self._params = Image2BlobParams(size=self._net.input_size or None)

    def setInputParams(
        self,
        scale: float = 1.0,
        size: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        """Set how frames are prepared. Without a size, the frame gets the definition's."""
        self.setInputScale(scale).setInputSize((0, 0) if size is None else size)
        self.setInputMean(0 if mean is None else mean).setInputSwapRB(swapRB).setInputCrop(crop)

    def setInputSize(
        self: AnyModel,
        width: int | Sequence[int] = 0,
        height: int = 0,
        *,
        size: Sequence[int] | None = None,
    ) -> AnyModel:
        given = (
            np.ravel([width, height] if np.ndim(width) == 0 else width) if size is None else size
        )
        self._params.size = tuple(given) if any(given) else self._net.input_size
        return self

    def setInputScale(self: AnyModel, scale: ArrayLike) -> AnyModel:
        """Set the factor for pixels: one number, or one for each channel."""
        first, *others = scales = scalar(scale)
        self._params.scalefactor = scales if any(others) else (first,) * 4
        return self

    def setInputMean(self: AnyModel, mean: ArrayLike) -> AnyModel:
        self._params.mean = scalar(mean)
        return self

    def setInputSwapRB(self: AnyModel, swapRB: bool) -> AnyModel:
        self._params.swapRB = swapRB
        return self

    def setInputCrop(self: AnyModel, crop: bool) -> AnyModel:
        self._params.paddingmode = DNN_PMODE_CROP_CENTER if crop else DNN_PMODE_NULL
        return self

    def setOutputNames(self: AnyModel, outNames: Sequence[str]) -> AnyModel:
        self._outputs = tuple(outNames)
        return self

    def setPreferableBackend(self: AnyModel, backendId: int) -> AnyModel:
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self: AnyModel, targetId: int) -> AnyModel:
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self: AnyModel, useWinograd: bool) -> AnyModel:
        self._net.enableWinograd(useWinograd)
        return self

    def predict(self, frame: NDArray[Any], outs: Any = None) -> tuple[Array, ...]:
        """The net's outputs."""
        if not any(self._params.size):
            raise UsageError("the definition gives its input no size; call setInputSize")
        self._net.setInput(blobFromImageWithParams(frame, self._params))
        if self._takes_image_info():
            self._net.setInput([[*self._params.size[::-1], _IM_INFO_SCALE]], "im_info")
        return tuple(self._net.forward(self._outputs))

    def _takes_image_info(self) -> bool:
        return self._net.getLayer(0).outputNameToIndex("im_info") != -1

    def _only_output(self, frame: NDArray[Any]) -> Array:
        output, *others = self.predict(frame)
        if others:
            kind, count = type(self).__name__, 1 + len(others)
            raise UsageError(f"a {kind} has one output, not {count}; choose it with setOutputNames")
        return output


def _net_of(model: Any = "", config: PathLike = "", *, network: Any = None) -> Any:
    return network or (model if hasattr(model, "forward") else readNet(model, config))


@catchable_methods
class ClassificationModel(Model):
    _applies_softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> ClassificationModel:
        self._applies_softmax = enable
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._applies_softmax

    def classify(self, frame: NDArray[Any]) -> tuple[int, float]:
        """The best class and its score."""
        scores = self._only_output(frame)
        best = 1 / np.exp(scores - scores.max()).sum() if self._applies_softmax else scores.max()
        return int(scores.argmax()), float(best)


@catchable_methods
class KeypointsModel(Model):
    def estimate(self, frame: NDArray[Any], thresh: float = 0.5) -> Array | tuple[()]:
        """The (x, y) of each heat map's peak but the last's, or (-1, -1) where it is too low.

        A net that gives (1, points, 2) has its points returned as they are.
        """
        output = self._only_output(frame)
        if output.ndim != 4:
            return output[0, :, :2].copy()
        _, count, height, width = output.shape
        maps = output[0, :-1].reshape(count - 1, height * width)
        points = np.stack(np.divmod(maps.argmax(1), width)[::-1], 1).astype(np.float32)
        points *= np.divide(frame.shape[1::-1], (width, height), dtype=np.float32)
        points[maps.max(1) <= np.float32(thresh)] = -1
        return points if len(points) else ()


@catchable_methods
class SegmentationModel(Model):
    def segment(self, frame: NDArray[Any], mask: Any = None) -> NDArray[np.uint8]:
        """The best class at each place of the first output."""
        scores = self.predict(frame)[0]
        if scores.ndim != 4 or scores.shape[1] > 256:
            raise UsageError(f"a mask needs (1, up to 256 classes, H, W), not {scores.shape}")
        return np.asarray(scores[0].argmax(0), np.uint8)


@catchable_methods
class DetectionModel(Model):
    def __init__(
        self, model: Net | PathLike = "", config: PathLike = "", *, network: Net | None = None
    ) -> None:
        super().__init__(model, config, network=network)
        outputs = [self._net.getLayer(name) for name in self._outputs]
        kind = outputs[-1].type if outputs else "nothing"
        if kind not in ("Region", "DetectionOutput"):
            raise UsageError(
                f"a DetectionModel ends in [yolo], [region] or DetectionOutput, not in {kind}; "
                "recaffe.detection.Detector takes more"
            )
        self._outputs = tuple(layer.name for layer in outputs if layer.type == kind)
        self._is_yolo, self._across_classes = kind == "Region", False
        for layer in outputs:
            if layer.region:
                layer.region.nms = 0

    def setNmsAcrossClasses(self, value: bool) -> DetectionModel:
        self._across_classes = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    def detect(
        self, frame: NDArray[Any], confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> _Found | tuple[tuple[()], tuple[()], tuple[()]]:
        """Classes, scores, and boxes of (left, top, width, height) in the frame's pixels.

        As in OpenCV, a Faster R-CNN's boxes are in the pixels of its input.
        """
        rows = np.concatenate([y.reshape(-1, y.shape[-1]) for y in self.predict(frame)])
        sides = self._params.size if self._takes_image_info() else frame.shape[1::-1]
        size = np.array(sides, np.int32)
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
    """Classes, scores and boxes in pixels, from DetectionOutput's rows.

    OpenCV takes a box for fractions of the picture unless it is over two pixels each way.
    """
    rows = rows[rows[:, 2] >= np.float32(least)]
    boxes = rows[:, 3:].astype(np.int32)
    is_fraction = (boxes[:, 2:] - boxes[:, :2] < 2).any(1)
    boxes[is_fraction] = rows[is_fraction, 3:] * np.tile(size, 2).astype(np.float32)
    boxes[:, 2:] -= boxes[:, :2] - 1
    return rows[:, 1].astype(np.int32), rows[:, 2], boxes
