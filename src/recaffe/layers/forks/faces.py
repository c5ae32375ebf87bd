"""The layers that train face recognition: centre loss, SphereFace's margin and AM-Softmax's."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Layer, Tops, Weight, canonical_axis, register
from recaffe.layers.inner_product import unit_rows
from recaffe.layers.labels import class_labels
from recaffe.layers.loss import Loss, total


def _row_for_each_class(settings: Message, filler: Message, shape: Shape) -> list[Weight]:
    if not settings.num_output:
        raise DefinitionError("num_output, the number of classes, must be 1 or more")
    features = math.prod(shape[canonical_axis(settings.axis, shape) :])
    return [Weight((settings.num_output, features), filler)]


def _features(call: Call) -> Tensor:
    """The first bottom as (N, K), for a weight of (classes, K)."""
    x, width = call.bottoms[0], call.weights[0].shape[1]
    if math.prod(x.shape[1:]) != width:
        raise ShapeError(f"the bottom {x.shape} needs {width} values a sample, as the weights have")
    return x.reshape((x.shape[0], width))


def _forwards_before(call: Call) -> Tensor:
    """How many forwards the layer has run. Snapshots keep it."""
    count = call.state("forwards", (1,))
    call.carry("forwards", count + 1)
    return count


@register("CenterLoss", replaceable=True)
class CenterLoss(Loss):
    """loss = sum((x - centres[label])^2) / 2N, with learned centres (num_output, K).

    A centre's diff is the sum of centre - x over its n samples, divided by n + 1, whatever the
    loss_weight.
    """

    fork_fields = ()

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.center_loss_param
        return _row_for_each_class(settings, settings.center_filler, shapes[0])

    def forward(self, call: Call) -> Tops:
        x, (centres,) = _features(call), call.weights
        batch = max(x.shape[0], 1)
        chosen = class_labels(call, 1, None, call.graph.full((x.shape[0], centres.shape[0]), 0))[0]
        gap = x - fn.gather(centres, {0: call.bottoms[1].reshape((x.shape[0], 1))})

        def rule(g: Tensor) -> list[Tensor]:
            members = chosen.transpose()
            return [gap * (g / batch), -(members @ gap) / (members.sum([1]) + 1)]

        return fn.with_gradient(total(gap * gap) / (2 * batch), [x, centres], rule)


@register("MarginInnerProduct", replaceable=True)
class MarginInnerProduct(Layer):
    """SphereFace's scores: x W' for rows of W of length 1, with the label's angle m times as wide.

    m is 1 to 4, by `type`. The plain score counts lambda times as much as the widened one, where
    lambda = max(base * (1 + gamma * iteration)^-power, lambda_min), which a second top gives.
    As in the fork, W gets InnerProduct's gradient, and that of the widened score is rescaled.
    """

    bottom_count = (2, 2)
    top_count = (1, 2)
    differentiable_bottoms = 1

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.margin_inner_product_param
        return _row_for_each_class(settings, settings.weight_filler, shapes[0])

    def forward(self, call: Call) -> Tops:
        settings, x = self.definition.margin_inner_product_param, _features(call)
        iteration = _forwards_before(call) + (settings.iteration + 1)
        falling = (iteration * settings.gamma + 1) ** -float(settings.power) * settings.base
        blend = fn.stop_gradient(fn.maximum(falling, settings.lambda_min))
        rows = unit_rows(call, self.context.training, 1e-30)
        scores = x @ rows.transpose()
        chosen = class_labels(call, 1, None, scores).chosen
        if settings.type != settings.SINGLE:
            scores = _widened(x, rows, scores, chosen, settings.type + 1, 1 / (blend + 1))
        return [scores, blend][: len(self.definition.top)]


def _widened(
    x: Tensor, rows: Tensor, scores: Tensor, chosen: Tensor, m: int, share: Tensor
) -> Tensor:
    length = fn.sqrt(fn.maximum((x * x).sum([1]), 1e-30))
    cosine = fn.where(chosen, scores, 0).sum([1]) / length
    value, slope = _falling_cosine(cosine, m)
    result = fn.where(chosen, scores + (length * value - scores) * share, scores)

    def rule(g: Tensor) -> list[Tensor]:
        along_x = (value - cosine * slope) / length
        own = fn.where(chosen, g, 0).sum([1]) * share
        rescaled = own / fn.sqrt(slope * slope + along_x * along_x)
        through_rows = fn.where(chosen, g - own + rescaled * slope, g)
        return [through_rows @ rows + x * (rescaled * along_x), g.transpose() @ x]

    return fn.with_gradient(result, [x, rows], rule)


def _falling_cosine(cosine: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """cos(m * angle), continued so that it falls all the way to pi, and its slope in the cosine."""
    # Chebyshev's polynomials of the first and second kind.
    values, slopes = [cosine**0, cosine], [cosine**0, cosine * 2]
    for series in (values, slopes):
        while len(series) <= m:
            series.append(cosine * 2 * series[-1] - series[-2])
    first, *others = (cosine < math.cos(k * math.pi / m) for k in range(1, m))
    turns = sum(others, first)
    sign = 1 - (turns - fn.floor(turns / 2) * 2) * 2
    return sign * values[m] - turns * 2, sign * slopes[m - 1] * m


@register("LabelSpecificAdd", replaceable=True)
class LabelSpecificAdd(Layer):
    """AM-Softmax's margin: in training, the label's score gains `bias` if it is above -bias.

    With `bias_base`, the bias is bias_base + (1 + bias_gamma * iteration)^bias_power - 1, kept
    from `bias_min` to `bias_max`. A second top gives it.
    """

    bottom_count = (2, 2)
    top_count = (1, 2)
    differentiable_bottoms = 1

    def forward(self, call: Call) -> Tops:
        settings, x = self.definition.label_specific_add_param, call.bottoms[0]
        # The fork reads transform_test only in training, where it has no effect.
        bias = call.graph.full((1,), settings.bias if self.context.training else 0)
        if self.context.training:
            if settings.HasField("bias_base"):
                iteration = _forwards_before(call) + settings.iteration
                bias = (iteration * settings.bias_gamma + 1) ** float(settings.bias_power)
                bias = fn.maximum(bias + (settings.bias_base - 1), settings.bias_min)
                bias = fn.stop_gradient(fn.minimum(bias, settings.bias_max))
            scores = x.reshape((math.prod(x.shape[:1]), math.prod(x.shape[1:])))
            gains = class_labels(call, 1, None, scores).chosen * (scores > -bias)
            x = (scores + gains * bias).reshape(x.shape)
        return [x, bias][: len(self.definition.top)]
