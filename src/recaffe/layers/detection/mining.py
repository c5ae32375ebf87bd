"""R-FCN's online hard example mining: a loss for each region, and the choice of the hardest."""

from __future__ import annotations

import math

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.layers.base import Call, Layer, Tops, register
from recaffe.layers.detection.losses import one_shape, smooth_l1
from recaffe.layers.labels import loss_divisor
from recaffe.layers.loss import Loss, total
from recaffe.layers.softmax import SoftmaxWithLoss


@register("SoftmaxWithLossOHEM", replaceable=True)
class SoftmaxWithLossOHEM(SoftmaxWithLoss):
    """SoftmaxWithLoss, with a third top: each prediction's own loss, in the labels' shape."""

    top_count = (1, 3)
    fork_fields = Loss.fork_fields


@register("SmoothL1LossOHEM", replaceable=True)
class SmoothL1LossOHEM(Loss):
    """loss = sum(smooth_l1(weights * (a - b))) / divisor. A second top sums only the channels.

    The divisor is N * H * W unless `loss_param` chooses another. As in the fork, the gradient is
    not multiplied by the weights, which are an optional bottom of 0 and 1.
    """

    bottom_count = (2, 3)
    top_count = (1, 2)
    differentiable_bottoms = 2

    def forward(self, call: Call) -> Tops:
        settings, (a, b, *weights) = self.definition.loss_param, one_shape(call.bottoms)
        gap = a - b
        if weights:
            gap = fn.with_gradient(gap * weights[0], [gap], lambda g: [g])
        terms = smooth_l1(gap.reshape(a.shape + (1,) * (4 - a.ndim))).sum([1])
        everywhere = call.graph.full(terms.shape, 1)
        loss = total(terms) / loss_divisor(settings, settings.VALID, everywhere, terms.shape[0])
        return [loss, fn.stop_gradient(terms)][: max(len(self.definition.top), 1)]


@register("BoxAnnotatorOHEM", replaceable=True)
class BoxAnnotatorOHEM(Layer):
    """The labels and box weights of each image's `roi_per_img` regions of highest loss.

    The bottoms are regions (R, 5), their losses, their labels and their weights (R, C). The other
    regions get `ignore_label`, and weights of 0. Of equal losses, the earlier wins.
    """

    bottom_count = (4, 4)
    top_count = (2, 2)
    differentiable_bottoms = 0

    def forward(self, call: Call) -> Tops:
        settings = self.definition.box_annotator_ohem_param
        if not settings.roi_per_img:
            raise DefinitionError("roi_per_img must be 1 or more")
        regions, losses, labels, weights = (
            x.reshape(x.shape + (1,) * (4 - x.ndim)) for x in call.bottoms
        )
        shape = (regions.shape[0], 1, *regions.shape[2:])
        others = {losses.shape, labels.shape, (weights.shape[0], 1, *weights.shape[2:])}
        if regions.shape[1] != 5 or others != {shape}:
            raise ShapeError(
                "it takes regions (R, 5), losses (R), labels (R) and weights (R, C), not "
                + ", ".join(str(x.shape) for x in call.bottoms)
            )
        column = (math.prod(shape), 1)
        image, loss = regions.slice(1, 0, 1).reshape(column), losses.reshape(column)
        place = fn.positions(loss, 0)
        is_harder = fn.where(
            fn.equal(loss.transpose(), loss), place.transpose() < place, loss.transpose() > loss
        )
        rank = (is_harder * fn.equal(image.transpose(), image)).sum([1])
        kept = (rank < settings.roi_per_img).reshape(shape)
        return [fn.where(kept, labels, settings.ignore_label), fn.where(kept, weights, 0)]
