"""What the layers that compare scores with class labels share."""

from __future__ import annotations

import math
from typing import NamedTuple

from recaffe.errors import ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.tensor import Operand, Tensor, replaced
from recaffe.layers.base import Call


class Labels(NamedTuple):
    # Shaped like the scores: 1 at each label's class.
    chosen: Tensor
    # With size 1 on the class axis: 0 where the label is ignored.
    counted: Tensor


def counted_labels(labels: Tensor, settings: Message | None) -> Tensor:
    """0 where a label is the `ignore_label` of `settings`, and 1 elsewhere."""
    if settings is not None and settings.HasField("ignore_label"):
        return fn.not_equal(fn.truncate(labels), settings.ignore_label)
    return labels.graph.full(labels.shape, 1)


def class_labels(
    call: Call, axis: int, settings: Message | None, scores: Tensor | None = None
) -> Labels:
    """Read the second bottom as labels for `scores`, which are by default the first."""
    scores, given = call.bottoms[0] if scores is None else scores, call.bottoms[1]
    shape, classes = replaced(scores.shape, axis, 1), scores.shape[axis]
    if given.size != math.prod(shape):
        raise ShapeError(
            f"scores {scores.shape} with classes on axis {axis} need {math.prod(shape)} labels, "
            f"but the labels are {given.shape}; give one class number a prediction, not one-hot"
        )
    given = given.reshape(shape)
    labels, counted = fn.truncate(given), counted_labels(given, settings)
    advice = "" if settings is None else ", or set ignore_label"
    call.require(
        fn.where(counted, (labels >= 0) * (labels < classes), 1),
        given,
        lambda label: (
            f"label {label:g} is outside the valid range 0 to {classes - 1}; number the classes "
            f"from 0, or raise num_output{advice}"
        ),
    )
    return Labels(fn.equal(fn.positions(scores, axis), labels), counted)


def normalization_mode(settings: Message, default: int) -> int:
    if settings.HasField("normalization"):
        return int(settings.normalization)
    if settings.HasField("normalize"):
        return int(settings.VALID if settings.normalize else settings.BATCH_SIZE)
    return default


def loss_divisor(settings: Message, default: int, counted: Tensor, batch: int) -> Operand:
    """What a LossParameter divides the summed loss by."""
    mode = normalization_mode(settings, default)
    if mode == settings.PRE_FIXED:
        return max(float(settings.pre_fixed_normalizer), 1)
    if mode == settings.VALID and settings.HasField("ignore_label"):
        return fn.maximum(counted.sum().reshape(()), 1)
    return max({settings.BATCH_SIZE: batch, settings.NONE: 1}.get(mode, counted.size), 1)
