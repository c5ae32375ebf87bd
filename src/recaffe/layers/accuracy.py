"""Classification accuracy."""

from __future__ import annotations

from recaffe.errors import DefinitionError
from recaffe.graph import functions as fn
from recaffe.layers.base import Call, Layer, Tops, canonical_axis, register
from recaffe.layers.labels import class_labels


@register("Accuracy")
class Accuracy(Layer):
    """The share of labels among the `top_k` highest scores. Ties and NaN count against a label.

    A second top gives that share for each class.
    """

    bottom_count = (2, 2)
    top_count = (1, 2)
    differentiable_bottoms = 0

    def forward(self, call: Call) -> Tops:
        settings, scores = self.definition.accuracy_param, call.bottoms[0]
        axis = canonical_axis(settings.axis, scores.shape)
        classes = scores.shape[axis]
        if not 1 <= settings.top_k <= classes:
            raise DefinitionError(
                f"top_k must be from 1 to {classes}, the number of classes, not {settings.top_k}"
            )
        chosen, counted = class_labels(call, axis, settings)
        own = fn.where(chosen, scores, 0).sum([axis])
        beaten = (scores < own).sum([axis])
        right = (beaten >= classes - settings.top_k) * fn.equal(own, own) * counted

        others = [other for other in range(scores.ndim) if other != axis]
        overall = right.sum() / fn.maximum(counted.sum(), 1)
        by_class = (right * chosen).sum(others) / fn.maximum((counted * chosen).sum(others), 1)
        return [overall.reshape(()), by_class.reshape((classes,))][: len(self.definition.top)]
