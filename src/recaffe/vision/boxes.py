"""Box overlap and non-maximum suppression, on the host.

A box is (left, top, right, bottom). Where the right and bottom pixels belong to the box, as in
Faster R-CNN, add `INCLUSIVE` first.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]

INCLUSIVE = np.array([0, 0, 1, 1], np.float32)
# Candidates settled at once: enough to hide NumPy's cost a call, few enough to stay in cache.
_BLOCK = 128


def areas(boxes: Floats) -> Floats:
    result: Floats = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    return result


def intersections(first: Floats, second: Floats) -> Floats:
    """(A, 4) and (B, 4) to the (A, B) areas that they share."""
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None]
    sides: Floats = np.minimum(a[2:], b[2:])
    sides -= np.maximum(a[:2], b[:2])
    np.maximum(sides, 0, out=sides)
    shared: Floats = sides[0] * sides[1]
    return shared


def overlaps(first: Floats, second: Floats) -> Floats:
    """(A, 4) and (B, 4) to (A, B) intersections over unions. An empty box overlaps nothing."""
    with np.errstate(all="ignore"):
        shared = intersections(first, second)
        union = areas(first)[:, None] + areas(second)
        union -= shared
        # fmax turns the NaN of 0 / 0, and of boxes that are not finite, into 0.
        return np.fmax(np.divide(shared, union, out=shared), 0, out=shared)


def ranked(scores: NDArray[Any], count: int | None = None) -> Indices:
    """The positions of the `count` highest scores, best first. Of equal ones, the earlier wins."""
    if count is None or not 0 < 4 * count < len(scores):
        return np.argsort(-scores, kind="stable")[:count]
    costs = -scores
    contenders = np.flatnonzero(~(costs > np.partition(costs, count - 1)[count - 1]))
    return contenders[np.argsort(costs[contenders], kind="stable")[:count]]


def suppress(
    boxes: Floats,
    scores: NDArray[Any] | None,
    threshold: float,
    *,
    groups: NDArray[Any] | None = None,
    limit: int | None = None,
    eta: float = 1,
) -> Indices:
    """The positions, best first, of boxes that overlap no better survivor by over `threshold`.

    Without `scores`, the boxes are already best first. Only boxes with equal `groups`, such as
    classes, compete. The search stops at `limit` survivors. With `eta`, each survivor multiplies
    its group's threshold by it for as long as that is above 0.5.
    """
    order = np.arange(len(boxes)) if scores is None else ranked(scores)
    limit = len(order) if limit is None else limit
    if eta < 1 and threshold > 0.5:
        labels = np.zeros(len(order)) if groups is None else groups[order]
        return order[_adaptive_survivors(boxes[order], labels, threshold, eta, limit)]
    if groups is not None and min(limit, len(order)) > 4 * _BLOCK:
        # With no early end in sight, comparing across groups would be most of the work.
        members = [np.flatnonzero(groups[order] == group) for group in np.unique(groups)]
        ranks = [own[suppress(boxes[order[own]], None, threshold, limit=limit)] for own in members]
        return order[np.sort(np.concatenate(ranks))[:limit]]

    def clashes(first: Indices, second: Indices) -> NDArray[np.bool_]:
        close = overlaps(boxes[first], boxes[second]) > threshold
        if groups is not None:
            close &= groups[first][:, None] == groups[second]
        return close

    kept = order[:0]
    for start in range(0, len(order), _BLOCK):
        if len(kept) >= limit:
            break
        block = order[start : start + _BLOCK]
        if len(kept):
            block = block[~clashes(kept, block).any(0)]
        if len(block) > 1:
            block = block[_survivors(clashes(block, block))]
        kept = np.concatenate([kept, block])
    return kept[:limit]


def _survivors(clashes: NDArray[np.bool_]) -> list[int]:
    """The greedy choice, with sets of boxes as the bits of integers."""
    rows = np.packbits(clashes, axis=1, bitorder="little")
    packed, width = rows.tobytes(), rows.shape[1]
    kept, waiting = [], (1 << len(clashes)) - 1
    while waiting:
        lowest = waiting & -waiting
        best = lowest.bit_length() - 1
        kept.append(best)
        waiting &= ~(int.from_bytes(packed[best * width : (best + 1) * width], "little") | lowest)
    return kept


def _adaptive_survivors(
    boxes: Floats, groups: NDArray[Any], threshold: float, eta: float, limit: int
) -> list[int]:
    kept: list[int] = []
    worst = np.zeros(len(boxes), boxes.dtype)
    thresholds = np.full(len(boxes), threshold, np.float32)
    waiting = np.ones(len(boxes), bool)
    while len(kept) < limit and waiting.any():
        best = int(waiting.argmax())
        kept.append(best)
        rivals = groups == groups[best]
        np.maximum(worst, overlaps(boxes[best : best + 1], boxes)[0], out=worst, where=rivals)
        if thresholds[best] > 0.5:
            thresholds[rivals] *= np.float32(eta)
        waiting &= worst <= thresholds
        waiting[best] = False
    return kept
