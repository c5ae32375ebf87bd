"""Softmax, alone and with its loss."""

from __future__ import annotations

import math

import numpy as np

from recaffe.graph import functions as fn
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Layer, Tops, canonical_axis, register
from recaffe.layers.labels import class_labels, loss_divisor

# Caffe floors the probability at FLT_MIN.
_LARGEST_TERM = -math.log(np.finfo(np.float32).tiny)


@register("Softmax")
class Softmax(Layer):
    """y = exp(x) / sum(exp(x)) along `axis`."""

    def forward(self, call: Call) -> Tops:
        (x,) = call.bottoms
        return fn.softmax(x, canonical_axis(self.definition.softmax_param.axis, x.shape))


@register("SoftmaxWithLoss")
class SoftmaxWithLoss(Layer):
    """loss = -sum(log(softmax(scores)[label])) / divisor. A second top gives the softmax."""

    bottom_count = (2, 2)
    top_count = (1, 2)
    loss_weight = 1.0
    differentiable_bottoms = 1

    def forward(self, call: Call) -> Tops:
        settings, scores = self.definition.loss_param, call.bottoms[0]
        axis = canonical_axis(self.definition.softmax_param.axis, scores.shape)
        chosen, counted = class_labels(call, axis, settings)
        divisor = loss_divisor(settings, settings.VALID, counted, math.prod(scores.shape[:axis]))

        shifted = scores - scores.max([axis])
        powers = fn.exp(shifted)
        total = powers.sum([axis])
        probabilities = powers / total
        terms = fn.minimum(fn.log(total) - fn.where(chosen, shifted, 0).sum([axis]), _LARGEST_TERM)
        loss = fn.where(counted, terms, 0).sum().reshape(()) / divisor

        def rule(g: Tensor) -> list[Tensor]:
            return [fn.where(counted, (probabilities - chosen) * (g / divisor), 0)]

        tops = [fn.with_gradient(loss, [scores], rule), fn.stop_gradient(probabilities)]
        return tops[: max(len(self.definition.top), 1)]
