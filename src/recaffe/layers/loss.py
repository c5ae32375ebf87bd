"""Losses other than those that begin with a softmax. N is the size of the first axis."""

from __future__ import annotations

import math
from typing import ClassVar

from recaffe.errors import ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.tensor import Operand, Tensor
from recaffe.layers.base import Call, Layer, Tops, register
from recaffe.layers.labels import class_labels, counted_labels, loss_divisor
from recaffe.layers.neuron import softplus

# Caffe takes no logarithm of a smaller probability.
LEAST_PROBABILITY = 1e-20


class Loss(Layer):
    """Predictions and labels to a scalar."""

    bottom_count = (2, 2)
    loss_weight = 1.0
    differentiable_bottoms = 1
    fork_fields: ClassVar[tuple[str, ...]] = (
        "loss_param.normalization: PRE_FIXED",
        "loss_param.pre_fixed_normalizer",
    )


def total(terms: Tensor) -> Tensor:
    return terms.sum().reshape(())


def _batch_size(x: Tensor) -> int:
    """N, as a divisor: an empty batch has a loss of 0."""
    return max(math.prod(x.shape[:1]), 1)


def _by_row(x: Tensor) -> Tensor:
    return x.reshape((math.prod(x.shape[:1]), math.prod(x.shape[1:])))


def _paired(call: Call) -> tuple[Tensor, Tensor]:
    """The first two bottoms, in the shape of the first."""
    first, second = call.bottoms[:2]
    if first.size != second.size or math.prod(first.shape[:1]) != math.prod(second.shape[:1]):
        raise ShapeError(
            f"the bottoms {first.shape} and {second.shape} need the same batch size and equally "
            "many values a sample"
        )
    return first, second.reshape(first.shape)


@register("EuclideanLoss")
class EuclideanLoss(Loss):
    """loss = sum((a - b)^2) / 2N."""

    differentiable_bottoms = 2

    def forward(self, call: Call) -> Tops:
        a, b = _paired(call)
        gap, batch = a - b, _batch_size(a)
        loss = total(gap * gap) / (2 * batch)
        return fn.with_gradient(loss, [gap], lambda g: [gap * (g / batch)])


@register("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLoss(Loss):
    """loss = -sum(t * log(p) + (1 - t) * log(1 - p)) / divisor, where p = sigmoid(x).

    The divisor is N unless `loss_param` chooses another. HED's and RCF's weigh the ones and the
    zeros of a sample each by the share of the other, and skip other targets.
    """

    fork_fields = (*Loss.fork_fields, "dialect: HED", "dialect: RCF")

    def _balance(self, targets: Tensor) -> Operand:
        definition, within = self.definition, range(1, targets.ndim)
        if definition.dialect == definition.USUAL:
            return 1
        ones, zeros = fn.equal(targets, 1), fn.equal(targets, 0)
        edges, others = ones.sum(within), zeros.sum(within)
        stress = 1.1 if definition.dialect == definition.RCF else 1
        return (ones * others + zeros * edges * stress) / fn.maximum(edges + others, 1)

    def forward(self, call: Call) -> Tops:
        settings, (x, targets) = self.definition.loss_param, _paired(call)
        counted = counted_labels(targets, settings)
        divisor = loss_divisor(settings, settings.BATCH_SIZE, counted, _batch_size(x))
        balance = self._balance(targets)
        # Written so that a confident, right answer cancels nothing.
        terms = (x * ((x >= 0) - targets) + softplus(-abs(x))) * balance

        def rule(g: Tensor) -> list[Tensor]:
            return [fn.where(counted, (fn.sigmoid(x) - targets) * balance * (g / divisor), 0)]

        return fn.with_gradient(total(fn.where(counted, terms, 0)) / divisor, [x], rule)


@register("HingeLoss")
class HingeLoss(Loss):
    """loss = sum(max(0, 1 - s * x)^p) / N, where s is 1 at the label and -1 elsewhere.

    p is 1 for `norm: L1` and 2 for `L2`.
    """

    def forward(self, call: Call) -> Tops:
        settings, scores = self.definition.hinge_loss_param, _by_row(call.bottoms[0])
        chosen = class_labels(call, 1, None, scores).chosen
        margins = fn.relu(1 + fn.where(chosen, -scores, scores))
        return total(margins ** (2 if settings.norm == settings.L2 else 1)) / _batch_size(scores)


@register("MultinomialLogisticLoss")
class MultinomialLogisticLoss(Loss):
    """loss = -sum(log(p[label])) / N, for probabilities p, taken as at least 1e-20."""

    def forward(self, call: Call) -> Tops:
        p = _by_row(call.bottoms[0])
        counted, batch = class_labels(call, 1, None, p).counted, _batch_size(p)
        picked = fn.gather(p, {1: call.bottoms[1].reshape(counted.shape)})
        own = fn.maximum(picked, LEAST_PROBABILITY)
        return fn.with_gradient(total(fn.log(own)) / -batch, [picked], lambda g: [g / -batch / own])


@register("ContrastiveLoss")
class ContrastiveLoss(Loss):
    """loss = sum(d^2 if similar, else max(margin - d, 0)^2) / 2N, where d is the length of a - b.

    The bottoms are a, b and similar (N). `legacy_version` takes max(margin - d^2, 0) instead.
    """

    bottom_count = (3, 3)
    differentiable_bottoms = 2

    def forward(self, call: Call) -> Tops:
        settings, (a, b) = self.definition.contrastive_loss_param, _paired(call)
        gap, labels, batch = _by_row(a - b), call.bottoms[2], _batch_size(a)
        if labels.size != gap.shape[0]:
            raise ShapeError(
                f"the pairs {a.shape} need one label each, but the labels are {labels.shape}"
            )
        similar = fn.truncate(labels.reshape((labels.size, 1)))
        squared = (gap * gap).sum([1])
        if settings.legacy_version:
            penalty = fn.relu(settings.margin - squared)
            push = penalty > 0
        else:
            distance = fn.sqrt(squared)
            shortfall = fn.relu(settings.margin - distance)
            # The constant is Caffe's, and keeps the gradient of an equal pair finite.
            penalty, push = shortfall * shortfall, shortfall / (distance + 1e-4)

        def rule(g: Tensor) -> list[Tensor]:
            return [gap * (fn.where(similar, 1, -push) * (g / batch))]

        loss = total(fn.where(similar, squared, penalty)) / (2 * batch)
        return fn.with_gradient(loss, [gap], rule)
