"""A trained SSD or YOLO model, from pictures to boxes."""

from __future__ import annotations

import logging
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.backends.base import Options
from recaffe.detection.frames import Footage, Frame, open_footage, read_ahead
from recaffe.detection.names import class_names
from recaffe.detection.pixels import Placement, place, resample
from recaffe.detection.readouts import Readout, YoloHeads, caffe_readout
from recaffe.detection.results import Detections, check_fractions
from recaffe.errors import UsageError
from recaffe.formats.darknet import read_darknet
from recaffe.formats.files import PathLike
from recaffe.formats.images import Pixels, read_image
from recaffe.formats.models import is_darknet
from recaffe.formats.prototxt import read_net
from recaffe.formats.schema import Message, pb
from recaffe.net.net import Net

logger = logging.getLogger(__name__)

_SSD_MEAN = 104.0, 117.0, 123.0
_LUMINANCE = np.array([[0.114], [0.587], [0.299]], np.float32)
# Darknet fills a letterbox's bars with mid grey.
_BAR = 127.5
_OUTPUT_SETTINGS = (
    "detection_output_param",
    "yolo_detection_output_param",
    "yolov3_detection_output_param",
)


class _Prepared(NamedTuple):
    data: NDArray[np.float32]
    placement: Placement
    image_size: tuple[int, ...]


class Detector:
    """`model` and `weights` are a prototxt and a caffemodel, or a .cfg and a .weights file.

    The net sees (pixel - mean) * scale, with `mean` in its own order of channels, which is red
    first if `rgb`. By default, YOLO gets red first over 255, and SSD blue first less its usual
    mean. `size` is the input's (height, width). `anchors` are for Caffe models that end without
    an output layer. `nms` is by default the output layer's, or else 0.45.
    """

    def __init__(
        self,
        model: PathLike,
        weights: PathLike,
        *,
        names: PathLike | Sequence[str] | None = None,
        confidence: float = 0.3,
        nms: float | None = None,
        mean: float | Sequence[float] | None = None,
        scale: float | None = None,
        rgb: bool | None = None,
        size: Sequence[int] | None = None,
        letterbox: bool | None = None,
        anchors: ArrayLike | None = None,
        device: str | None = None,
        precision: str = Options.precision,
    ) -> None:
        self._confidence, self._nms = confidence, 0.45 if nms is None else nms
        check_fractions(confidence=confidence, nms=self._nms)
        options = Options(precision)
        settings: dict[str, Any] = {"device": device, "options": options, "onlookers": False}
        self._readout: Readout
        if is_darknet(model):
            darknet = read_darknet(model)
            if not darknet.outputs:
                raise UsageError(f"{model} is not a detector: it has no [yolo] or [region]")
            if anchors is not None:
                raise UsageError(f"{model} has its own anchors; give none")
            _set_input(darknet.definition, size, model)
            self._net = Net(darknet.definition, pb.TEST, origin=model, **settings)
            heads = {output.blob: output.head for output in darknet.outputs}
            self._readout = YoloHeads(self._net, heads, channels_last=True)
            letterbox = darknet.letterbox if letterbox is None else letterbox
        else:
            definition = read_net(model)
            _set_input(definition, size, model)
            _set_thresholds(definition, confidence, nms)
            self._net = Net(definition, pb.TEST, origin=model, **settings)
            self._readout = caffe_readout(self._net, anchors)
        self._net.load_weights(weights)
        readout, self._letterbox = self._readout, bool(letterbox)
        self._input = self._net.blobs[self._net.inputs[0]]
        # The name of each label; empty if none were given.
        self.names: dict[int, str] = {}
        if names is not None:
            self.names = class_names(names, readout.classes, readout.first_label)

        channels = self._input.shape[1]
        usual_mean = 0 if readout.is_yolo else _SSD_MEAN[:channels]
        self._mean = np.ravel(usual_mean if mean is None else mean).astype(float).tolist()
        if len(self._mean) not in (1, channels):
            raise UsageError(f"mean needs one value, or one for each of {channels} channels")
        self._mean *= channels // len(self._mean)
        self._scale = (1 / 255 if readout.is_yolo else 1) if scale is None else scale
        self._rgb = readout.is_yolo if rgb is None else rgb
        if mean is None and scale is None and not is_darknet(model):
            logger.warning(
                "%s does not say how its images were prepared. Assuming %s, a mean of %s and a "
                "scale of %g; if little is found, give those of its training.",
                *(model, "RGB" if self._rgb else "BGR", self._mean, self._scale),
            )

    def __call__(self, image: PathLike | Pixels) -> Detections:
        """The objects in a file, or in a uint8 array of (height, width, 3), blue first, or grey."""
        if isinstance(image, str | os.PathLike):
            image = read_image(image).transpose(1, 2, 0)
        return self._detect(self._prepare(image))

    def stream(self, source: PathLike | Footage) -> Generator[tuple[Frame, Detections], None, None]:
        """Each picture of an image, a folder or a video. The next are decoded meanwhile.

        One that cannot be read has an `error`, no image and no detections.
        """
        frames = (source if isinstance(source, Footage) else open_footage(source)).frames

        def prepare_all() -> Iterator[tuple[Frame, _Prepared | None]]:
            for frame in frames:
                yield frame, None if frame.image is None else self._prepare(frame.image)

        with closing(frames), closing(read_ahead(prepare_all())) as ready:
            for frame, prepared in ready:
                yield frame, _nothing() if prepared is None else self._detect(prepared)

    def _prepare(self, image: NDArray[Any]) -> _Prepared:
        is_picture = image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3, 4))
        if image.dtype != np.uint8 or not is_picture or not image.size:
            raise UsageError(
                f"an image is uint8 of (height, width, 3), not {image.dtype} of {image.shape}"
            )
        image = np.atleast_3d(image)[..., :3]
        image = np.broadcast_to(image, (*image.shape[:2], 3))
        data = np.empty(self._input.shape, np.float32)
        if data.shape[1] == 1:
            image = np.rint(image @ _LUMINANCE).astype(np.uint8)
        top, left, height, width = where = place(image.shape[:2], data.shape[2:], self._letterbox)
        if self._letterbox:
            data[0] = (_BAR - np.reshape(self._mean, (-1, 1, 1))) * self._scale
        shown = data[0, :, top : top + height, left : left + width]
        resample(image[..., ::-1] if self._rgb else image, shown, self._mean, [self._scale] * 3)
        return _Prepared(data, where, image.shape[:2])

    def _detect(self, prepared: _Prepared) -> Detections:
        data, (top, left, height, width), (rows, columns) = prepared
        self._input.data_cell.send(data)
        self._net.forward()
        self._net.raise_faults()
        boxes, scores, labels = self._readout.read(self._confidence, self._nms)
        points = boxes.reshape(-1, 2, 2) * data.shape[:1:-1] - (left, top)
        points = np.clip(points * (columns / width, rows / height), 0, (columns, rows))
        sound = ~np.isnan(points).any((1, 2))
        pixels = points[sound].reshape(-1, 4).astype(np.float32)
        return Detections(pixels, scores[sound].astype(np.float32), labels[sound].astype(np.int32))


def _nothing() -> Detections:
    return Detections(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32))


def _set_input(definition: Message, size: Sequence[int] | None, origin: PathLike) -> None:
    inputs = [layer for layer in definition.layer if layer.type == "Input"]
    shapes = [shape.dim for layer in inputs for shape in layer.input_param.shape]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][1] not in (1, 3):
        raise UsageError(
            f"{origin}: a detector has one input, of (batch, 3 or 1, height, width), but this has "
            f"{[tuple(shape) for shape in shapes] or 'none'}. Is it the deploy file of SSD or YOLO?"
        )
    if size is not None and (len(size) != 2 or min(size) < 1):
        raise UsageError(f"size must be a height and a width, not {size}")
    shapes[0][:] = [1, shapes[0][1], *(shapes[0][2:] if size is None else size)]


def _set_thresholds(definition: Message, confidence: float, nms: float | None) -> None:
    """What scores too low to be reported cannot suppress what is, so the layer need not keep it."""
    for layer in definition.layer:
        for name in filter(layer.HasField, _OUTPUT_SETTINGS):
            settings = getattr(layer, name)
            settings.confidence_threshold = confidence
            if nms is not None:
                getattr(settings, "nms_param", settings).nms_threshold = nms
