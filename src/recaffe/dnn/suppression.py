"""Non-maximum suppression, as OpenCV offers it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.dnn.constants import SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN, SOFT_NMSMETHOD_SOFTNMS_LINEAR
from recaffe.dnn.opencv import catchable
from recaffe.errors import UsageError
from recaffe.vision.boxes import Floats, Indices, overlaps, ranked, suppress

# OpenCV gives an empty tuple in place of an empty array.
Kept: TypeAlias = NDArray[np.int32] | tuple[()]


@catchable
def NMSBoxes(
    bboxes: ArrayLike,
    scores: ArrayLike,
    score_threshold: float,
    nms_threshold: float,
    eta: float = 1.0,
    top_k: int = 0,
) -> Kept:
    """The positions, best first, of the (left, top, width, height) boxes to keep, or `()`.

    With `top_k`, only that many of the best are considered.
    """
    boxes, values = _table(bboxes, scores, 4)
    order = _contenders(values, score_threshold, top_k)
    return _kept(order[suppress(_corners(boxes[order]), None, nms_threshold, eta=eta)])


@catchable
def NMSBoxesBatched(
    bboxes: ArrayLike,
    scores: ArrayLike,
    class_ids: ArrayLike,
    score_threshold: float,
    nms_threshold: float,
    eta: float = 1.0,
    top_k: int = 0,
) -> Kept:
    """As `NMSBoxes`, but only boxes of one class suppress each other."""
    (boxes, values), classes = _table(bboxes, scores, 4), np.ravel(class_ids)
    if len(classes) != len(values):
        raise UsageError(f"{len(values)} scores need as many class_ids, not {len(classes)}")
    # Each class gets a place of its own. `eta` then lowers one threshold for all, as in OpenCV.
    boxes[:, :2] += classes[:, None] * (2 * np.abs(boxes).sum(1).max(initial=0) + 1)
    return NMSBoxes(boxes, values, score_threshold, nms_threshold, eta, top_k)


@catchable
def NMSBoxesRotated(
    bboxes: Sequence[Any],
    scores: ArrayLike,
    score_threshold: float,
    nms_threshold: float,
    eta: float = 1.0,
    top_k: int = 0,
) -> Kept:
    """As `NMSBoxes`, for ((centre x, centre y), (width, height), degrees) or `cv2.RotatedRect`s."""
    triples = [(b.center, b.size, b.angle) if hasattr(b, "angle") else b for b in bboxes]
    boxes, values = _table([np.hstack(triple) for triple in triples], scores, 5)
    centres, turns = boxes[:, 0] + 1j * boxes[:, 1], np.exp(1j * np.radians(boxes[:, 4]))
    unturned = boxes[:, 2:3] * [-1, 1, 1, -1] + 1j * boxes[:, 3:4] * [-1, -1, 1, 1]
    polygons = (centres[:, None] + unturned / 2 * turns[:, None]).tolist()
    radii, kept = np.abs(unturned[:, 0]) / 2, np.empty(0, np.intp)
    for index in _contenders(values, score_threshold, top_k):
        near = kept[np.abs(centres[kept] - centres[index]) < radii[kept] + radii[index]]
        if all(_overlap(polygons[index], polygons[other]) <= nms_threshold for other in near):
            kept = np.append(kept, index)
            nms_threshold *= eta if eta < 1 and nms_threshold > 0.5 else 1
    return _kept(kept)


@catchable
def softNMSBoxes(
    bboxes: ArrayLike,
    scores: ArrayLike,
    score_threshold: float,
    nms_threshold: float,
    top_k: int = 0,
    sigma: float = 0.5,
    method: int = SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN,
) -> tuple[NDArray[np.float32] | tuple[()], Kept]:
    """The scores, lowered for each overlap with a better box, and positions of those to keep."""
    if method not in (SOFT_NMSMETHOD_SOFTNMS_LINEAR, SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN) or sigma <= 0:
        raise UsageError("method must be SOFTNMS_LINEAR or SOFTNMS_GAUSSIAN, and sigma above 0")
    boxes, values = _table(bboxes, scores, 4)
    boxes, waiting, kept = _corners(boxes), np.arange(len(values)), []
    for _ in range(top_k or len(values)):
        waiting = waiting[values[waiting] >= np.float32(score_threshold)]
        if not len(waiting):
            break
        kept.append(best := waiting[values[waiting].argmax()])
        waiting = waiting[waiting != best]
        shared = overlaps(boxes[best][None], boxes[waiting])[0].astype(np.float32)
        if method == SOFT_NMSMETHOD_SOFTNMS_LINEAR:
            values[waiting] *= np.where(shared > np.float32(nms_threshold), 1 - shared, 1)
        else:
            values[waiting] *= np.exp(-shared * shared / sigma)
    return (values[kept] if kept else ()), _kept(np.array(kept))


def _table(bboxes: ArrayLike, scores: ArrayLike, width: int) -> tuple[Floats, NDArray[np.float32]]:
    """Copies of the boxes and the scores, once their counts are known to agree."""
    boxes, values = np.array(bboxes, np.float64), np.array(scores, np.float32).ravel()
    if boxes.size != width * values.size:
        message = f"{values.size} scores need as many boxes of {width} numbers, not {boxes.shape}"
        raise UsageError(message)
    return boxes.reshape(-1, width), values


def _contenders(scores: NDArray[np.float32], threshold: float, top_k: int) -> Indices:
    passing = np.flatnonzero(scores > np.float32(threshold))
    return passing[ranked(scores[passing], top_k if top_k > 0 else None)]


def _corners(boxes: Floats) -> Floats:
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    # OpenCV counts two boxes without area as one and the same.
    corners[(boxes[:, 2:] == 0).any(1)] = (-2e9, -2e9, -1e9, -1e9)
    return corners


def _kept(positions: Indices) -> Kept:
    return positions.astype(np.int32) if len(positions) else ()


def _overlap(first: list[complex], second: list[complex]) -> float:
    """Intersection over union of two rectangles' corners. OpenCV gives 1 if one holds the other."""
    inside = first
    for start, end in _edges(second):
        heights = [_cross(end - start, point - start) for point in inside]
        clipped = []
        for (a, b), (above_a, above_b) in zip(_edges(inside), _edges(heights), strict=True):
            if above_a >= 0:
                clipped.append(a)
            if above_a * above_b < 0:
                clipped.append(a + (b - a) * above_a / (above_a - above_b))
        inside = clipped
    shared, *areas = (sum(_cross(a, b) for a, b in _edges(p)) / 2 for p in (inside, first, second))
    if shared <= 0:
        return 0
    return 1 if shared >= min(areas) * (1 - 1e-9) else shared / (sum(areas) - shared)


def _edges(corners: list[Any]) -> list[tuple[Any, Any]]:
    return list(itertools.pairwise([*corners, *corners[:1]]))


def _cross(a: complex, b: complex) -> float:
    return (a.conjugate() * b).imag
