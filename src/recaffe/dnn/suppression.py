"""Non-maximum suppression, as OpenCV offers it."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.errors import UsageError
from recaffe.vision.boxes import ranked, suppress


def NMSBoxes(
    bboxes: ArrayLike,
    scores: ArrayLike,
    score_threshold: float,
    nms_threshold: float,
    eta: float = 1.0,
    top_k: int = 0,
) -> NDArray[np.int32] | tuple[()]:
    """The positions, best first, of the (left, top, width, height) boxes to keep, or `()`.

    With `top_k`, only that many of the best are considered.
    """
    boxes, values = np.array(bboxes, np.float64), np.asarray(scores, np.float32).ravel()
    if boxes.size != 4 * values.size:
        raise UsageError(f"{values.size} scores need as many boxes of 4 numbers, not {boxes.shape}")
    boxes = boxes.reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    passing = np.flatnonzero(values > np.float32(score_threshold))
    order = passing[ranked(values[passing], top_k if top_k > 0 else None)]
    # OpenCV counts two boxes without area as one and the same.
    boxes[(boxes[:, 2:] == boxes[:, :2]).any(1)] = (-2e9, -2e9, -1e9, -1e9)
    kept = order[suppress(boxes[order], None, nms_threshold, eta=eta)]
    return kept.astype(np.int32) if len(kept) else ()
