"""Three trained detectors, run by recaffe and by the script that an OpenCV user would write."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from recaffe.detection import Detector

CONFIDENCE, NMS = 0.3, 0.45
PHOTOGRAPH = "dog-qiuqiu+MobileNet-Yolo/data/dog.jpg"
Array = NDArray[Any]


@dataclass(frozen=True)
class Model:
    name: str
    stem: str
    suffixes: tuple[str, str]
    size: tuple[int, int]
    mean: tuple[float, ...]
    scale: float
    rgb: bool
    # The sides of the square priors, on maps of stride 8, 16, 32 and 64.
    priors: tuple[tuple[int, ...], ...] = ()
    image: str = "BVLC+caffe/examples/images/fish-bike.jpg"

    def files(self, corpus: Path) -> tuple[Path, ...]:
        return tuple(corpus / (self.stem + suffix) for suffix in self.suffixes)


RFB = Model(
    "RFB-320",
    "Linzaer+Ultra-Light-Fast-Generic-Face-Detector-1MB/caffe/model/RFB-320/RFB-320",
    (".prototxt", ".caffemodel"),
    (320, 240),
    (127, 127, 127),
    1 / 128,
    rgb=True,
    priors=((10, 16, 24), (32, 48), (64, 96), (128, 192, 256)),
)
YUFACE = Model(
    "yufacedetectnet",
    "ShiqiYu+libfacedetection/models/caffe/yufacedetectnet-open-v1",
    (".prototxt", ".caffemodel"),
    (320, 240),
    (104, 117, 123),
    1,
    rgb=False,
)
NANO = Model(
    "Nano YOLOv3",
    "dog-qiuqiu+MobileNet-Yolo/darknet2caffe/MobileNetV2-YOLOv3-Nano-voc",
    (".cfg", ".weights"),
    (320, 320),
    (0, 0, 0),
    1 / 255,
    rgb=True,
    image=PHOTOGRAPH,
)
MODELS = {model.name: model for model in (RFB, YUFACE, NANO)}


def detector(model: Model, corpus: Path, confidence: float = CONFIDENCE) -> Detector:
    from recaffe.detection import Detector

    return Detector(
        *model.files(corpus),
        confidence=confidence,
        mean=model.mean,
        scale=model.scale,
        rgb=model.rgb,
        anchors=sum(model.priors, ()) or None,
    )


def opencv_boxes(
    model: Model, corpus: Path, confidence: float = CONFIDENCE, dnn: Any = None
) -> Callable[[Array], Array]:
    """From an image to rows of (left, top, right, bottom, score), by `dnn` or else OpenCV's."""
    if dnn is None:
        from cv2 import dnn
    net = dnn.readNet(*map(str, model.files(corpus)))
    names = sorted(net.getUnconnectedOutLayersNames())
    priors = _priors(model)

    def survivors(centres: Array, sides: Array, scores: Array, labels: Any) -> Array:
        starts = centres - sides / 2
        # Moved apart, the classes cannot suppress each other.
        apart = np.hstack([starts + 10 * labels, sides])
        kept = np.array(dnn.NMSBoxes(apart, scores, confidence, NMS), int)
        return np.column_stack([starts, starts + sides, scores])[kept]

    def find(image: Array) -> Array:
        net.setInput(dnn.blobFromImage(image, model.scale, model.size, model.mean, model.rgb))
        outputs = net.forward(names)
        if model.priors:
            passing = outputs[1][0, :, 1] > confidence
            offsets, near = outputs[0][0, passing], priors[passing]
            centres = near[:, :2] + 0.1 * offsets[:, :2] * near[:, 2:]
            sides = near[:, 2:] * np.exp(0.2 * offsets[:, 2:])
            rows = survivors(centres, sides, outputs[1][0, passing, 1], 0)
        elif names == ["detection_out"]:
            rows = outputs[0][0, 0]
            rows = rows[rows[:, 2] > confidence][:, [3, 4, 5, 6, 2]]
        else:
            cells = np.concatenate([rows[rows[:, 4] > confidence] for rows in outputs])
            owners, labels = np.nonzero(cells[:, 5:] > confidence)
            boxes, scores = cells[owners, :4], cells[owners, 5 + labels]
            rows = survivors(boxes[:, :2], boxes[:, 2:], scores, labels[:, None])
        rows[:, :4] = rows[:, :4].clip(0, 1) * (image.shape[1::-1] * 2)
        return rows

    return find


def _priors(model: Model) -> Array:
    width, height = model.size
    rows = [
        ((x + 0.5) * stride / width, (y + 0.5) * stride / height, side / width, side / height)
        for stride, sides in zip((8, 16, 32, 64), model.priors, strict=False)
        for y, x in np.ndindex(-(-height // stride), -(-width // stride))
        for side in sides
    ]
    return np.clip(rows, 0, 1).astype(np.float32)
