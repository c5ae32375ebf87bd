"""Reading text without knowing where each character is: connectionist temporal classification."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DataError, DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, HostLayer, Layer, Tops, register

log = logging.getLogger(__name__)

Doubles = NDArray[np.float64]


@register("CtcLoss", replaceable=True)
class CtcLoss(HostLayer):
    """loss = -sum(log(P(labels))) / N, over every way to spell the labels in T steps.

    The bottoms are scores (T, N, alphabet_size) and labels (N, L), filled up with `blank_label`.
    As in the fork, the gradient is that of the sum, not of the mean. The host aligns the labels
    in float64. Labels that T steps cannot spell count for nothing, with a warning.
    """

    bottom_count = (2, 2)
    host_bottoms = (0, 1)
    loss_weight = 1.0
    differentiable_bottoms = 1
    _has_warned = False

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        settings, (scores, labels) = self.definition.ctc_loss_param, shapes
        if not 0 <= settings.blank_label < settings.alphabet_size or not settings.time_step:
            raise DefinitionError("give time_step, and an alphabet_size above blank_label")
        wanted = (settings.time_step, *labels[:1], settings.alphabet_size)
        if scores[:3] != wanted or math.prod(scores[3:]) != 1:
            raise ShapeError(
                f"for labels {labels}, the scores must be (time_step, N, alphabet_size) = {wanted},"
                f" not {scores}"
            )
        return [(wanted, "float32"), ((), "float32")]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        (shape, _), _ = self.expected_results([bottom.shape for bottom in bottoms])
        labels = bottoms[1].reshape(shape[1], math.prod(bottoms[1].shape[1:]))
        if len(strays := labels[~((labels >= 0) & (labels < shape[2]))]):
            raise DataError(
                f"label {strays[0]:g} is outside the valid range 0 to {shape[2] - 1}; fill short "
                "labels up with blank_label"
            )
        scores = bottoms[0].reshape(shape).astype(np.float64)
        with np.errstate(all="ignore"):
            scores -= scores.max(2, keepdims=True)
            scores -= np.log(np.exp(scores).sum(2, keepdims=True))
            blank = self.definition.ctc_loss_param.blank_label
            shares, likelihoods = _align(scores, labels.astype(np.intp), blank)
        impossible = np.isneginf(likelihoods)
        shares[:, impossible], likelihoods[impossible] = 0, 0
        if impossible.any() and not self._has_warned:
            self._has_warned = True
            log.warning("%s: skipping labels too long for %d steps to spell.", self.name, shape[0])
        return [shares.astype(np.float32), np.array(-likelihoods.sum() / max(shape[1], 1), "f4")]

    def forward(self, call: Call) -> Tops:
        shares, loss = call.hosted
        scores = call.bottoms[0].reshape(shares.shape)

        def rule(g: Tensor) -> list[Tensor]:
            return [(fn.softmax(scores, 2) * shares.sum([2]) - shares) * g]

        return fn.with_gradient(loss, [scores], rule)


def _align(scores: Doubles, labels: NDArray[np.intp], blank: int) -> tuple[Doubles, Doubles]:
    """From log-probabilities (T, N, C): how likely each step is to be each class, given the labels.

    Also the labels' own log-probabilities (N).
    """
    samples = np.arange(len(labels))[:, None]
    # The states are the labels, with a blank before, between and after them.
    states = np.full((len(labels), 2 * labels.shape[1] + 1), blank)
    states[:, 1::2] = labels[samples, np.argsort(labels == blank, axis=1, kind="stable")]
    last, places = 2 * (labels != blank).sum(1, keepdims=True), np.arange(states.shape[1])
    emitted = np.where(places <= last, scores[:, samples, states], -np.inf)

    reaching = _arrivals(emitted, states, places <= 1)
    flipped = _arrivals(emitted[::-1, :, ::-1], states[:, ::-1], (places >= last - 1)[:, ::-1])
    through = reaching + emitted + flipped[::-1, :, ::-1]
    likelihoods = np.logaddexp.reduce(through[0], axis=1)
    shares = np.zeros_like(scores)
    for place, occupied in enumerate(np.exp(through - likelihoods[:, None]).transpose(2, 0, 1)):
        shares[:, samples[:, 0], states[:, place]] += occupied
    return shares, likelihoods


def _arrivals(emitted: Doubles, states: NDArray[np.intp], starts: NDArray[np.bool_]) -> Doubles:
    """The log-probability of coming to each state at each step, before it emits."""
    arrivals = np.empty_like(emitted)
    arrivals[0] = np.where(starts, 0, -np.inf)
    # A blank may be left out only between two different labels.
    skips = np.where(states[:, 2:] != states[:, :-2], 0, -np.inf)
    for step in range(1, len(emitted)):
        now = arrivals[step]
        now[...] = before = arrivals[step - 1] + emitted[step - 1]
        np.logaddexp(now[:, 1:], before[:, :-1], out=now[:, 1:])
        np.logaddexp(now[:, 2:], before[:, :-2] + skips, out=now[:, 2:])
    return arrivals


@register("LabelsequenceAccuracy", replaceable=True)
class LabelsequenceAccuracy(Layer):
    """The share of labels (N, L) that scores (N, T, classes) spell exactly.

    Each step reads as its best class. Repeats are then merged, and `blank_label` is dropped.
    """

    bottom_count = (2, 2)
    differentiable_bottoms = 0

    def forward(self, call: Call) -> Tops:
        blank = self.definition.labelsequence_accuracy_param.blank_label
        scores, labels = call.bottoms
        if scores.ndim != 3 or labels.shape[:1] != scores.shape[:1]:
            raise ShapeError(
                f"the bottoms must be scores (N, T, classes) and labels (N, L), not {scores.shape} "
                f"and {labels.shape}; put a Permute before it"
            )
        count, steps, _ = scores.shape
        firsts = fn.where(scores >= scores.max([2]), -fn.positions(scores, 2), -math.inf).max([2])
        read = -firsts.reshape((count, steps))
        before = fn.concatenate([call.graph.full((count, 1), blank), read], 1).slice(1, 0, steps)
        labels = fn.truncate(labels.reshape((count, math.prod(labels.shape[1:]))))
        width = max(steps, labels.shape[1])
        spelt = _packed(read, fn.not_equal(read, blank) * fn.not_equal(read, before), width)
        wrong = fn.not_equal(spelt, _packed(labels, fn.not_equal(labels, blank), width)).max([1])
        return (1 - wrong).mean().reshape(())


def _packed(values: Tensor, kept: Tensor, width: int) -> Tensor:
    """The `kept` values of each row, plus 1, at its start: (N, width), filled up with 0."""
    count, length = values.shape
    earlier = values.graph.constant(np.tri(length, k=-1))
    places = (kept.reshape((count, 1, length)) * earlier).sum([2])
    lands = fn.equal(places, values.graph.constant(np.arange(width)))
    return (lands * ((values + 1) * kept).reshape(places.shape)).sum([1]).reshape((count, width))
