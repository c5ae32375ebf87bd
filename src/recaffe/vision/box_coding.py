"""Boxes as offsets from prior boxes, and SSD's blobs of priors, labels and detections."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.graph.ops import Shape
from recaffe.vision.boxes import INCLUSIVE, Floats

# The columns of a label: image, class, instance, box, difficult.
LABEL_WIDTH, LABEL_BOX = 8, slice(3, 7)
# The columns of a detection: image, class, score, box.
DETECTION_WIDTH, DETECTION_BOX = 7, slice(3, 7)

CENTER_SIZE: int = pb.PriorBoxParameter.CENTER_SIZE
# As CENTER_SIZE, for priors in pixels that include their last row and column.
FASTER_RCNN: int = pb.PriorBoxParameter.CENTER_SIZE_FASTER_RCNN


def decode(offsets: Floats, priors: Floats, code_type: int) -> Floats:
    """Boxes (K, 4) from offsets that have been multiplied by any variances."""
    if code_type == pb.PriorBoxParameter.CORNER:
        return priors + offsets
    corners, sizes = _corners_and_sizes(priors, code_type)
    if code_type == pb.PriorBoxParameter.CORNER_SIZE:
        return priors + offsets * np.tile(sizes, 2)
    with np.errstate(all="ignore"):
        centres = corners + (offsets[:, :2] + 0.5) * sizes
        halves = np.exp(offsets[:, 2:]) * sizes * 0.5
        return np.concatenate([centres - halves, centres + halves], 1)


def encode(boxes: Floats, priors: Floats, code_type: int) -> Floats:
    """The inverse of `decode`."""
    if code_type == pb.PriorBoxParameter.CORNER:
        return boxes - priors
    corners, sizes = _corners_and_sizes(priors, code_type)
    with np.errstate(all="ignore"):
        if code_type == pb.PriorBoxParameter.CORNER_SIZE:
            return (boxes - priors) / np.tile(sizes, 2)
        shifts = ((boxes[:, :2] + boxes[:, 2:]) / 2 - corners) / sizes - 0.5
        return np.concatenate([shifts, np.log((boxes[:, 2:] - boxes[:, :2]) / sizes)], 1)


def _corners_and_sizes(priors: Floats, code_type: int) -> tuple[Floats, Floats]:
    if code_type == FASTER_RCNN:
        priors = priors + INCLUSIVE
    return priors[:, :2], priors[:, 2:] - priors[:, :2]


def split_priors(blob: Floats) -> tuple[Floats, Floats]:
    """PriorBox's top as boxes and their variances, each (P, 4)."""
    boxes, variances = blob[0].reshape(2, -1, 4)
    return boxes, variances


def count_priors(shapes: Sequence[Shape], settings: Message) -> int:
    """Check that the first bottoms are offsets, scores and priors that belong together."""
    offsets, scores, priors = shapes[:3]
    classes = settings.num_classes
    if not classes:
        raise DefinitionError("num_classes is missing; count the background as one")
    if len(priors) < 3 or not priors[0] or priors[1] != 2 or math.prod(priors[2:]) % 4:
        raise ShapeError(
            f"the third bottom must be priors (1, 2, 4 * count), not {priors}; join the PriorBox "
            "tops on axis 2"
        )
    count = math.prod(priors[2:]) // 4
    if not offsets or offsets[:1] != scores[:1]:
        raise ShapeError(f"the offsets {offsets} and scores {scores} need the same batch size")
    boxes = count * (1 if settings.share_location else classes)
    if math.prod(offsets[1:]) != 4 * boxes:
        raise ShapeError(
            f"{count} priors need {4 * boxes} offsets an image, but the first bottom is {offsets}; "
            "each location layer's num_output must be 4 times its priors a cell"
        )
    if math.prod(scores[1:]) != count * classes:
        raise ShapeError(
            f"{count} priors and num_classes {classes} need {count * classes} scores an image, but "
            f"the second bottom is {scores}; each confidence layer's num_output must be "
            "num_classes times its priors a cell"
        )
    return count


def check_rows(shape: Shape, width: int, what: str) -> None:
    if shape[-1:] != (width,):
        raise ShapeError(f"{what} must be (1, 1, count, {width}), not {shape}")


def detection_blob(images: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
    """Each image's rows, joined. With none at all, an image has its number and six times -1."""
    rows = np.concatenate([np.empty((0, DETECTION_WIDTH), np.float32), *images])
    if not len(rows):
        rows = np.full((len(images), DETECTION_WIDTH), -1, np.float32)
        rows[:, 0] = np.arange(len(images))
    return rows[None, None]


def detection_rows(
    image: int, labels: NDArray[Any], scores: Floats, boxes: Floats
) -> NDArray[np.float32]:
    """One image's rows of a detection blob: class by class, and otherwise in the given order."""
    rows = np.empty((len(labels), DETECTION_WIDTH), np.float32)
    rows[:, 0], rows[:, 1], rows[:, 2], rows[:, DETECTION_BOX] = image, labels, scores, boxes
    return rows[np.argsort(labels, kind="stable")]
