"""DeepLab's measure of a segmentation."""

from __future__ import annotations

import math

from recaffe.errors import ShapeError
from recaffe.graph import functions as fn
from recaffe.layers.base import Call, Layer, Tops, register


@register("SegAccuracy", replaceable=True)
class SegAccuracy(Layer):
    """(1, 1, 1, 3): the share of pixels that are right, the mean recall and the mean overlap.

    A class with no pixels has no recall, and an overlap of 1 unless some are taken for it. The
    counts are the batch's, or with `reset: false` those of all forwards so far.
    """

    bottom_count = (2, 2)
    differentiable_bottoms = 0

    def forward(self, call: Call) -> Tops:
        settings, (scores, given) = self.definition.seg_accuracy_param, call.bottoms
        if scores.ndim < 2 or given.size * scores.shape[1] != scores.size:
            raise ShapeError(f"scores {scores.shape} need a label a pixel, not {given.shape}")
        count, classes = scores.shape[:2]
        scores = scores.reshape((count, classes, math.prod(scores.shape[2:])))
        labels = fn.truncate(given.reshape((count, 1, scores.shape[2])))
        counted = call.graph.full(labels.shape, 1)
        for ignored in settings.ignore_label:
            counted = counted * fn.not_equal(labels, ignored)
        call.require(
            fn.where(counted, (labels >= 0) * (labels < classes), 1),
            labels,
            lambda label: f"label {label:g} is not from 0 to {classes - 1}, nor an ignore_label",
        )
        numbers = fn.positions(scores, 1)
        best = fn.where(scores >= scores.max([1]), numbers, 0).max([1])
        actual, taken = (fn.equal(numbers, choice) * counted for choice in (labels, best))
        tally = fn.concatenate([x.sum([0, 2]) for x in (actual * taken, actual, taken)], 0)
        if not settings.reset:
            tally = tally + call.state("tally", tally.shape)
            call.carry("tally", tally)

        right, actual, taken = (tally.slice(0, row, row + 1) for row in range(3))
        union = actual + taken - right
        measures = [
            right.sum() / fn.maximum(actual.sum(), 1),
            (right / fn.maximum(actual, 1)).sum() / fn.maximum((actual > 0).sum(), 1),
            fn.where(union > 0, right / union, 1).mean(),
        ]
        return fn.concatenate(measures, 2).reshape((1, 1, 1, 3))
