"""SSD's normalisation of lengths, and the two batch normalisations that are both called BN."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Layer, Tops, Weight, register
from recaffe.layers.normalization import standardize

_SEGNET_FIELDS = {"bn_mode", "scale_filler", "shift_filler"}
_SEGNET_EPS = 1e-9
_PLAIN_EPS = 1e-6


def _channels(shape: Shape) -> int:
    if len(shape) < 2:
        raise ShapeError(f"the bottom {shape} needs a batch axis and a channel axis")
    return shape[1]


def _by_channel(weight: Tensor, x: Tensor) -> Tensor:
    if weight.shape and weight.size != _channels(x.shape):
        raise ShapeError(f"the bottom is {x.shape}, but the weights are for {weight.size} channels")
    return weight.reshape((weight.size,) + (1,) * (x.ndim - 2))


@register("Normalize")
class Normalize(Layer):
    """y = scale * x / sqrt(sum(x^2) + eps), over a whole sample or over each place's channels.

    AM-Softmax's, with `normalize_param`, has no scale. It divides each place's channels by their
    L2 or L1 norm, which a second top gives. Its tops have four axes.
    """

    top_count = (1, 2)
    fork_fields = ("dialect: AM_SOFTMAX",)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        definition, channels = self.definition, _channels(shapes[0])
        self._is_plain = definition.dialect == definition.AM_SOFTMAX or len(definition.top) > 1
        self._is_plain |= definition.HasField("normalize_param")
        if not self._is_plain:
            settings = definition.norm_param
            filler = settings.scale_filler if settings.HasField("scale_filler") else 1.0
            return [Weight(() if settings.channel_shared else (channels,), filler)]
        if definition.HasField("norm_param"):
            raise DefinitionError("SSD's norm_param goes with one top, and no normalize_param")
        if definition.normalize_param.normalize_type not in ("L1", "L2"):
            raise DefinitionError('normalize_type must be "L1" or "L2"')
        return ()

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.norm_param, call.bottoms
        if self._is_plain:
            return self._plain(x.reshape(x.shape + (1,) * (4 - x.ndim)))
        squares = (x * x).sum(range(1, x.ndim) if settings.across_spatial else [1])
        return x * (squares + float(settings.eps)) ** -0.5 * _by_channel(call.weights[0], x)

    def _plain(self, x: Tensor) -> Tops:
        settings = self.definition.normalize_param
        if settings.normalize_type == "L2":
            norm = fn.sqrt((x * x).sum([1]) + _PLAIN_EPS)
        else:
            norm = abs(x).sum([1]) + _PLAIN_EPS
        tops = [x / norm, norm if settings.bp_norm else fn.stop_gradient(norm)]
        return tops[: len(self.definition.top)]


@register("BN")
class BN(Layer):
    """y = scale * (x - mean) / sqrt(variance + eps) + shift, with weights of (1, C, 1, 1).

    SegNet's has two weights. It uses the batch's statistics, which further tops give, or with
    `bn_mode: INFERENCE` none. PSPNet's has four: the last two are moving averages of the mean and
    variance, used when testing or `frozen`. Their settings tell the two apart.
    """

    top_count = (1, 3)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings, shape = self.definition.bn_param, (1, _channels(shapes[0]), 1, 1)
        given = {field.name for field, _ in settings.ListFields()}
        if given & _SEGNET_FIELDS and given - _SEGNET_FIELDS:
            raise DefinitionError(
                f"bn_param mixes SegNet's {', '.join(sorted(given & _SEGNET_FIELDS))} with "
                f"PSPNet's {', '.join(sorted(given - _SEGNET_FIELDS))}; keep one fork's"
            )
        self._is_segnet = given <= _SEGNET_FIELDS and len(self.definition.param) <= 2
        learns = self._is_segnet and settings.bn_mode == settings.LEARN
        if len(self.definition.top) > 1 and not learns:
            raise DefinitionError("only SegNet's bn_mode: LEARN has more than one top")
        if self._is_segnet:
            return [Weight(shape, settings.scale_filler), Weight(shape, settings.shift_filler)]
        # The fork overrules lr_mult too, and its files count on that.
        for spec in self.definition.param[0 if settings.frozen else 2 :]:
            spec.lr_mult = spec.decay_mult = 0
        return [
            Weight(shape, settings.slope_filler, learned=not settings.frozen),
            Weight(shape, settings.bias_filler, learned=not settings.frozen),
            Weight(shape, learned=False),
            Weight(shape, float(settings.frozen), learned=False),
        ]

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.bn_param, call.bottoms
        scale, shift, *stored = (_by_channel(weight, x) for weight in call.weights)
        axes = [axis for axis in range(x.ndim) if axis != 1]
        statistics: list[Tensor] = []
        if self._is_segnet:
            if settings.bn_mode == settings.LEARN:
                x, *statistics = standardize(x, axes, _SEGNET_EPS)
        elif settings.frozen or not self.context.training:
            mean, variance = map(fn.stop_gradient, stored)
            x = (x - mean) * (variance + float(settings.eps)) ** -0.5
        else:
            x, *batch = standardize(x, axes, settings.eps)
            for index, (old, new) in enumerate(zip(stored, batch, strict=True), 2):
                call.update_weight(index, old * settings.momentum + new * (1 - settings.momentum))
        extra = [fn.stop_gradient(value).reshape(call.weights[0].shape) for value in statistics]
        return [x * scale + shift, *extra][: len(self.definition.top)]
