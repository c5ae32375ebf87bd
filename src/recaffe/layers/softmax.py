"""Softmax, alone and with its losses."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.blobs import read_blob
from recaffe.formats.files import locate
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Operand, Tensor
from recaffe.layers.base import Call, Layer, Tops, Weight, canonical_axis, register
from recaffe.layers.labels import class_labels, loss_divisor
from recaffe.layers.loss import LEAST_PROBABILITY, Loss, total

# Caffe floors the probability at FLT_MIN.
LARGEST_TERM = -math.log(np.finfo(np.float32).tiny)


@register("Softmax")
class Softmax(Layer):
    """y = exp(x) / sum(exp(x)) along `axis`."""

    def forward(self, call: Call) -> Tops:
        (x,) = call.bottoms
        return fn.softmax(x, canonical_axis(self.definition.softmax_param.axis, x.shape))


@register("SoftmaxWithLoss")
class SoftmaxWithLoss(Loss):
    """loss = -sum(log(softmax(scores)[label])) / divisor. A second top gives the softmax.

    With SegNet's `weight_by_label_freqs`, each term is multiplied by its `class_weighting`.
    """

    top_count = (1, 2)
    fork_fields = (
        *Loss.fork_fields,
        "loss_param.weight_by_label_freqs",
        "loss_param.class_weighting",
    )

    def _importance(self, chosen: Tensor, axis: int) -> Operand:
        settings, classes = self.definition.loss_param, chosen.shape[axis]
        if not settings.weight_by_label_freqs:
            return 1
        if len(settings.class_weighting) != classes:
            raise DefinitionError(f"give one class_weighting for each of the {classes} classes")
        table = np.reshape(settings.class_weighting, (classes,) + (1,) * (chosen.ndim - axis - 1))
        return (chosen * chosen.graph.constant(table)).sum([axis])

    def forward(self, call: Call) -> Tops:
        settings, scores = self.definition.loss_param, call.bottoms[0]
        axis = canonical_axis(self.definition.softmax_param.axis, scores.shape)
        chosen, counted = class_labels(call, axis, settings)
        divisor = loss_divisor(settings, settings.VALID, counted, math.prod(scores.shape[:axis]))

        shifted = scores - scores.max([axis])
        powers = fn.exp(shifted)
        norm = powers.sum([axis])
        probabilities = powers / norm
        terms = fn.minimum(fn.log(norm) - fn.where(chosen, shifted, 0).sum([axis]), LARGEST_TERM)
        importance = self._importance(chosen, axis)
        loss = total(fn.where(counted, terms * importance, 0)) / divisor

        def rule(g: Tensor) -> list[Tensor]:
            return [fn.where(counted, (probabilities - chosen) * (g / divisor * importance), 0)]

        tops = [fn.with_gradient(loss, [scores], rule), fn.stop_gradient(probabilities)]
        if len(self.definition.top) > 2:
            tops.append(
                fn.stop_gradient(fn.where(counted, terms, 0).reshape(call.bottoms[1].shape))
            )
        return tops[: max(len(self.definition.top), 1)]


@register("InfogainLoss")
class InfogainLoss(Loss):
    """loss = -sum(H[label, k] * log(softmax(scores)[k])) / divisor, over all classes k.

    H is a third bottom, or else the binaryproto `source`. A second top gives the softmax.
    """

    bottom_count = (2, 3)
    top_count = (1, 2)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        if len(shapes) == 2:
            source = self.definition.infogain_loss_param.source
            if not source:
                raise DefinitionError("give the matrix as a third bottom, or in a source file")
            self._matrix = read_blob(locate(source, self.context.folder, "infogain matrix"))
        return ()

    def forward(self, call: Call) -> Tops:
        settings, (scores, labels, *given) = self.definition.loss_param, call.bottoms
        axis = canonical_axis(self.definition.infogain_loss_param.axis, scores.shape)
        counted = class_labels(call, axis, settings).counted
        outer, classes = math.prod(scores.shape[:axis]), scores.shape[axis]
        divisor = loss_divisor(settings, settings.VALID, counted, outer)
        matrix = given[0] if given else call.graph.constant(self._matrix)
        if matrix.size != classes**2:
            raise ShapeError(
                f"{classes} classes need a matrix of {classes} by {classes}, not {matrix.shape}"
            )
        columns = matrix.reshape((1, classes, classes)).permute((0, 2, 1))
        labels = labels.reshape((outer, 1, math.prod(scores.shape[axis + 1 :])))
        gains = fn.gather(columns, {2: labels}).reshape(scores.shape)

        probabilities = fn.stop_gradient(fn.softmax(scores, axis))
        terms = -gains * fn.log(fn.maximum(probabilities, LEAST_PROBABILITY))
        loss = total(fn.where(counted, terms, 0)) / divisor

        def rule(g: Tensor) -> list[Tensor]:
            slopes = probabilities * gains.sum([axis]) - gains
            return [fn.where(counted, slopes * (g / divisor), 0)]

        tops = [fn.with_gradient(loss, [scores], rule), probabilities]
        return tops[: max(len(self.definition.top), 1)]
