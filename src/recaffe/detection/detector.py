"""A trained SSD or YOLO model, from pictures to boxes."""

from __future__ import annotations

import logging
from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import ArrayLike

from recaffe.backends.base import Options
from recaffe.detection.footage import open_footage, read_ahead
from recaffe.detection.frames import Footage, Frame
from recaffe.detection.names import class_names
from recaffe.detection.readouts import readout_of
from recaffe.detection.results import Detections, check_fractions
from recaffe.errors import UsageError
from recaffe.formats.caffe.schema import Message
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ImageSettings
from recaffe.runtime.deploy import deployed
from recaffe.runtime.loaded import LoadedModel
from recaffe.runtime.nets import open_model, open_net
from recaffe.runtime.preparation import preparation_of, says_how_to_prepare
from recaffe.vision.decode import ImageLike

logger = logging.getLogger(__name__)

_SSD_MEAN = 104.0, 117.0, 123.0
_OUTPUT_SETTINGS = (
    "detection_output_param",
    "yolo_detection_output_param",
    "yolov3_detection_output_param",
)


class Detector:
    """Finds objects with a model of any readable format. Threads may share one.

    The net sees (pixel - mean) * scale, with `mean` in its own order of channels, which is red
    first if `rgb`. By default, YOLO gets red first over 255, and SSD blue first less its usual
    mean. `size` is the input's (height, width). `anchors` are for Caffe models that end without
    an output layer. `nms` is by default the output layer's, or else 0.45.
    """

    def __init__(
        self,
        model: PathLike,
        weights: PathLike | None = None,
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
        calibration: PathLike | None = None,
        threads: int | None = None,
    ) -> None:
        self._confidence, self._nms = confidence, 0.45 if nms is None else nms
        check_fractions(confidence=confidence, nms=self._nms)
        file = open_model(model)
        predicting = deployed(file)
        predicting = predicting.for_shapes({"": _set_input(predicting.definition, size, model)})
        _set_thresholds(predicting.definition, confidence, nms)
        options = Options(precision, threads=threads)
        net = open_net(predicting, device=device, options=options, calibration=calibration)
        self._readout = readout = readout_of(file, net, anchors)
        if weights is not None:
            net.load_weights(weights)
        elif file.own_weights is None:
            raise UsageError(f"{model} holds no weights; give their file too")
        self._loaded = LoadedModel(net, readout.blobs)
        # The name of each label; empty if none were given.
        self.names: dict[int, str] = {}
        if names is not None:
            self.names = class_names(names, readout.classes, readout.first_label)

        (shape,) = self._loaded.inputs.values()
        settings = ImageSettings(size, letterbox=letterbox, rgb=rgb, mean=mean, scale=scale)
        if not says_how_to_prepare(file):
            yolo = ImageSettings(rgb=True, mean=[0.0] * shape[1], scale=1 / 255)
            ssd = ImageSettings(rgb=False, mean=[*_SSD_MEAN[: shape[1]]], scale=1)
            settings = settings.over(yolo if readout.is_yolo else ssd)
            if mean is None and scale is None:
                logger.warning(
                    "%s does not say how its images were prepared. Assuming %s, a mean of %s and "
                    "a scale of %g; if little is found, give those of its training.",
                    *(model, "RGB" if settings.rgb else "BGR", settings.mean, settings.scale),
                )
        self._preparation = preparation_of(file, settings, shape)

    def __call__(self, image: ImageLike) -> Detections:
        """The objects in a picture. An array is uint8 of (height, width, 3), blue first."""
        preparation, readout = self._preparation, self._readout
        _, (top, left, height, width), (rows, columns) = prepared = preparation(image)
        batch = preparation.batch([prepared])
        blobs = self._loaded.with_context(
            lambda context: context.run_images(preparation, batch, readout.blobs)
        )
        boxes, scores, labels = readout.read(blobs, self._confidence, self._nms)
        points = boxes.reshape(-1, 2, 2) * preparation.shape[:0:-1] - (left, top)
        points = np.clip(points * (columns / width, rows / height), 0, (columns, rows))
        sound = ~np.isnan(points).any((1, 2))
        pixels = points[sound].reshape(-1, 4).astype(np.float32)
        return Detections(pixels, scores[sound].astype(np.float32), labels[sound].astype(np.int32))

    def stream(self, source: PathLike | Footage) -> Generator[tuple[Frame, Detections], None, None]:
        """Each picture of an image, a folder or a video, in order. Several are worked on at once.

        One that cannot be read has an `error`, no image and no detections.
        """
        frames = (source if isinstance(source, Footage) else open_footage(source)).frames

        def detect(frame: Frame) -> tuple[Frame, Detections]:
            return frame, _nothing() if frame.image is None else self(frame.image)

        with closing(frames), closing(read_ahead(frames)) as decoded:
            yield from self._loaded.map(detect, decoded)


def _nothing() -> Detections:
    return Detections(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32))


def _set_input(definition: Message, size: Sequence[int] | None, origin: PathLike) -> list[int]:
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
    return list(shapes[0])


def _set_thresholds(definition: Message, confidence: float, nms: float | None) -> None:
    """Put the caller's thresholds into the net's output layers.

    What scores too low to be reported cannot suppress what is, so the layer need not keep it.
    """
    for layer in definition.layer:
        for name in filter(layer.HasField, _OUTPUT_SETTINGS):
            settings = getattr(layer, name)
            settings.confidence_threshold = confidence
            if nms is not None:
                getattr(settings, "nms_param", settings).nms_threshold = nms
