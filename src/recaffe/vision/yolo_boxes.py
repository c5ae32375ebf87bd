"""From a YOLO head's numbers to boxes and scores, on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import ShapeError
from recaffe.formats.darknet.yolo_head import YoloHead
from recaffe.vision.boxes import Floats, Indices


class Candidates(NamedTuple):
    """Detections before suppression. Boxes are centres and sides, in fractions of the input."""

    boxes: Floats
    scores: Floats
    labels: Indices


def sigmoid(x: Floats) -> Floats:
    with np.errstate(over="ignore"):
        chances: Floats = 1 / (1 + np.exp(-x))
    return chances


def corners(boxes: Floats) -> Floats:
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    return np.concatenate([centres - halves, centres + halves], axis=1)


def by_anchor(values: Floats, head: YoloHead) -> Floats:
    """(..., height, width, channels) as (..., height, width, anchors, an anchor's values)."""
    if values.shape[-1] != head.channels:
        raise ShapeError(head.mismatch(values.shape[-1]))
    return values.reshape((*values.shape[:-1], len(head.anchors), head.first_class + head.classes))


def probabilities(values: Floats, head: YoloHead) -> Floats:
    return values if head.activated else sigmoid(values)


def objectness_of(cells: Floats, head: YoloHead) -> Floats:
    """From `by_anchor` values, what each anchor's class probabilities are multiplied by."""
    chances = probabilities(cells[..., head.first_class - 1], head)
    return chances * (1 - sigmoid(cells[..., 1:8:2]).mean(-1)) if head.gaussian else chances


def class_probabilities(values: Floats, head: YoloHead) -> Floats:
    if not head.softmax:
        return probabilities(values, head)
    powers = np.exp(values - values.max(-1, keepdims=True))
    shares: Floats = powers / powers.sum(-1, keepdims=True)
    return shares


def decode(
    cells: Floats, places: Sequence[NDArray[Any]], head: YoloHead, input_size: Sequence[int]
) -> Floats:
    """The boxes at the (rows, columns, anchors) `places` of one image's `by_anchor` values."""
    row, column, anchor = places
    values = cells[row, column, anchor, : head.first_class - 1 : 1 + head.gaussian]
    grid = np.array(cells.shape[1::-1], np.float32)
    unit = grid if head.in_cells else np.array(input_size[::-1], np.float32)
    offsets = (probabilities(values[:, :2], head) - 0.5) * head.scale_xy + 0.5
    centres = (np.stack([column, row], axis=1, dtype=np.float32) + offsets) / grid
    with np.errstate(over="ignore"):
        growth = (2 * values[:, 2:]) ** 2 if head.activated else np.exp(values[:, 2:])
        sides = growth * (np.array(head.anchors, np.float32) / unit)[anchor]
    return np.concatenate([centres, sides], axis=1)


def candidates(
    values: Floats,
    head: YoloHead,
    input_size: Sequence[int],
    threshold: float,
    *,
    best_class_only: bool = False,
) -> Candidates:
    """What scores above `threshold` in one image's (height, width, channels) head."""
    cells = by_anchor(values, head)
    objectness = objectness_of(cells, head)
    # No score exceeds its objectness, so the other cells are never decoded.
    places = np.nonzero(objectness > threshold)
    classes = cells[places][:, head.first_class :]
    scores = class_probabilities(classes, head) * objectness[places][:, None]
    passing = scores > threshold
    if best_class_only:
        passing &= np.arange(head.classes) == scores.argmax(1)[:, None]
    owners, labels = np.nonzero(passing)
    boxes = decode(cells, [axis[owners] for axis in places], head, input_size)
    return Candidates(boxes, scores[passing], labels)


def joined(parts: Sequence[Candidates]) -> Candidates:
    return Candidates(*map(np.concatenate, zip(*parts, strict=True)))
