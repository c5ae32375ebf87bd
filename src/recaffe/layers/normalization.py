"""Layers that normalise their bottom by its own statistics."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.ops import Shape, Window
from recaffe.graph.scalar import COPY
from recaffe.graph.tensor import Tensor, replaced
from recaffe.layers.base import Call, Layer, Tops, Weight, register
from recaffe.layers.kernel_geometry import per_axis, trimmed
from recaffe.layers.pooling import pooled_size

_FORK_SETTINGS = "scale_bias scale_filler bias_filler filler relu fused_relu stats_batch_size"
# Up to this many channels, LRN adds each in turn, in one pass.
_LONGEST_PLAIN_SUM = 9


def standardize(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / sqrt(variance + eps) over `axes`, with that mean and biased variance."""
    return _normalize(x, axes, lambda variance: (variance + eps) ** -0.5)


def _normalize(
    x: Tensor, axes: Sequence[int], scale_for: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    share = math.prod(shape) / max(x.size, 1)
    # Both sums take one pass, and their difference cancels unless they are measured from near the
    # mean. That of an eighth of the values is always within three deviations of it.
    origin = sample = x.slice(0, 0, -(-x.shape[0] // 8)) if 0 in axes else x
    if sample.shape != shape:
        adding = ops.Reduce("sum", sample.shape, COPY, is_origin=True)
        origin = x.graph.apply(adding, [sample], shape) * (math.prod(shape) / max(sample.size, 1))
    distance = x - origin
    total, squares = distance.sum(axes), (distance * distance).sum(axes)
    offset = total * share
    mean, variance = origin + offset, fn.relu(squares * share - offset * offset)
    scale = scale_for(variance)
    y = (x - mean) * scale

    def rule(g: Tensor) -> list[Tensor]:
        return [(g - g.sum(axes) * share - y * ((g * y).sum(axes) * share)) * scale]

    return fn.with_gradient(y, [x], rule), mean, variance


@register("BatchNorm")
class BatchNorm(Layer):
    """y = (x - mean) / sqrt(variance + eps) for each channel, with no affine part.

    The weights are decaying sums of the means, of the unbiased variances, and of 1. With
    `use_global_stats`, the default outside training, the first two over the third are used.

    NVCaffe's has five weights: moving averages of the mean and variance, 1, a scale and a bias.
    With Intel's `stats_batch_size`, each group of that many samples counts as a batch.
    """

    fork_fields = tuple(f"batch_norm_param.{name}" for name in _FORK_SETTINGS.split())

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings, self.channels = self.definition.batch_norm_param, (*shapes[0], 1, 1)[1]
        weights = [Weight((size,), learned=False) for size in (self.channels, self.channels, 1)]
        if settings.HasField("filler"):
            # Reading has moved Intel Caffe's to the Scale layer, if one follows.
            fillers = settings.filler, settings.bias_filler
            if [(f.type, f.value) for f in fillers] != [("constant", 1), ("constant", 0)]:
                raise DefinitionError("filler and bias_filler need a Scale layer right after it")
        elif settings.scale_bias or any(map(settings.HasField, ("scale_filler", "bias_filler"))):
            for spec in self.definition.param[:3]:
                spec.lr_mult = 0
            scale = settings.scale_filler if settings.HasField("scale_filler") else 1.0
            weights[2] = Weight((1,), 1.0, learned=False)
            weights += [
                Weight((self.channels,), filler) for filler in (scale, settings.bias_filler)
            ]
        return weights

    def forward(self, call: Call) -> Tops:
        settings, y = self.definition.batch_norm_param, self._standardized(call)
        if len(call.weights) == 5:
            scale, bias = (w.reshape(w.shape + (1,) * (y.ndim - 2)) for w in call.weights[3:])
            y = y * scale + bias
        return fn.relu(y) if settings.relu or settings.fused_relu else y

    def _standardized(self, call: Call) -> Tensor:
        settings, (x,) = self.definition.batch_norm_param, call.bottoms
        if (*x.shape, 1, 1)[1] != self.channels:
            raise ShapeError(
                f"the bottom is {x.shape}, but was set up with {self.channels} channels"
            )
        means, variances, count = map(fn.stop_gradient, call.weights[:3])
        stored, averaged = not self.context.training, len(call.weights) == 5
        eps: float = max(settings.eps, 1e-5) if averaged else settings.eps
        if settings.HasField("use_global_stats") and not averaged:
            stored = settings.use_global_stats
        if stored:
            shape = (self.channels,) + (1,) * (x.ndim - 2)
            factor = 1 if averaged else fn.where(fn.equal(count, 0), 0, 1 / count)
            scale = (variances * factor + eps) ** -0.5
            return (x - (means * factor).reshape(shape)) * scale.reshape(shape)

        if not averaged and 0 < settings.stats_batch_size != x.shape[0]:
            return self._in_groups(call, settings.stats_batch_size)
        axes = [axis for axis in range(x.ndim) if axis != 1]
        y, mean, variance = standardize(x, axes, eps)
        samples, decay = x.size // max(self.channels, 1), settings.moving_average_fraction
        if averaged:
            kept = (variances.max() > 0) * decay  # The first batch has no past to average with.
            for index, (old, new) in enumerate([(means, mean), (variances, variance + eps)]):
                call.update_weight(index, old * kept + new.reshape(old.shape) * (1 - kept))
            return y
        unbias = samples / (samples - 1) if samples > 1 else 1
        call.update_weight(0, means * decay + mean.reshape(means.shape))
        call.update_weight(1, variances * decay + variance.reshape(means.shape) * unbias)
        call.update_weight(2, count * decay + 1)
        return y

    def _in_groups(self, call: Call, size: int) -> Tensor:
        settings, (x,) = self.definition.batch_norm_param, call.bottoms
        groups, left_over = divmod(x.shape[0], size)
        if left_over:
            raise ShapeError(f"stats_batch_size {size} must divide the batch of {x.shape[0]}")
        grouped = x.reshape((groups, size, self.channels, math.prod(x.shape[2:])))
        y, mean, variance = standardize(grouped, [1, 3], settings.eps)
        samples, decay = size * grouped.shape[3], settings.moving_average_fraction
        # What is left of each group's statistics, once the later groups have been added.
        kept = decay ** (groups - 1 - fn.positions(mean, 0))
        for index, new in enumerate([mean, variance * (samples / max(samples - 1, 1)), kept**0]):
            old = fn.stop_gradient(call.weights[index])
            call.update_weight(
                index, old * decay**groups + (new * kept).sum([0]).reshape(old.shape)
            )
        return y.reshape(x.shape)


@register("MVN")
class MVN(Layer):
    """y = (x - mean) / (deviation + eps), over each channel of a sample or `across_channels`.

    Without `normalize_variance`, y = x - mean. The top has at least four axes.
    """

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.mvn_param, call.bottoms
        x = x.reshape(x.shape + (1,) * (4 - x.ndim))
        first = 1 if settings.across_channels else 2
        axes, eps = range(first, x.ndim), float(settings.eps)
        if settings.normalize_variance:
            return _normalize(x, axes, lambda variance: 1 / (fn.sqrt(variance) + eps))[0]
        return x - x.sum(axes) / max(math.prod(x.shape[first:]), 1)


def _running_sums(x: Tensor, size: int) -> Tensor:
    """The sum of every `size` adjacent channels, by doubling. A running total would cancel."""

    def joined(first: Tensor, second: Tensor, distance: int) -> Tensor:
        count = second.shape[1] - distance
        return first.slice(1, 0, count) + second.slice(1, distance, distance + count)

    sums, length = x, 1
    for digit in f"{size:b}"[1:]:
        sums, length = joined(sums, sums, length), 2 * length
        if digit == "1":
            sums, length = joined(sums, x, length), length + 1
    return sums


@register("LRN")
class LRN(Layer):
    """y = x * (k + alpha * mean(x^2))^-beta, over local_size channels or a square within one.

    Within a channel, k is taken as 1. clCaffe's FUSED_POOL_MAX pools the result.
    """

    fork_fields = ("lrn_param.fuse_type", "lrn_param.pooling_param")

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.lrn_param
        if settings.local_size % 2 == 0:
            raise DefinitionError(f"local_size must be odd, not {settings.local_size}")
        self._across = settings.norm_region == settings.ACROSS_CHANNELS
        return ()

    def _local_sum(self, x: Tensor, of_squares: bool = False) -> Tensor:
        size, rank = self.definition.lrn_param.local_size, x.ndim - 2
        if of_squares and (size > _LONGEST_PLAIN_SUM or not self._across):
            return self._local_sum(x * x)
        if not self._across:
            window = Window((size,) * rank, (1,) * rank, (size // 2,) * rank, (1,) * rank)
            return fn.sum_pool(x, trimmed(window, x.shape[2:], x.shape[2:]), x.shape[2:])
        channels = x.shape[1]
        size = min(size, 2 * max(channels, 1) - 1)
        # More zeros than the window needs, so that devices can store whole aligned vectors.
        margin = math.ceil(size // 2 / 8) * 8
        start = replaced((0,) * x.ndim, 1, margin)
        padded = fn.pad(x, start, replaced(x.shape, 1, channels + 2 * margin))
        shifts = range(margin - size // 2, margin + size // 2 + 1)
        if size > _LONGEST_PLAIN_SUM:
            return _running_sums(padded, size).slice(1, shifts[0], shifts[0] + channels)
        terms = [padded.slice(1, shift, shift + channels) for shift in shifts]
        # Squaring each again costs less than storing the squares.
        first, *others = [term * term for term in terms] if of_squares else terms
        return sum(others, first)

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.lrn_param, call.bottoms
        if x.ndim < 3:
            raise ShapeError(
                f"the bottom {x.shape} needs spatial axes after its batch and channels"
            )
        alpha: float = settings.alpha / settings.local_size ** (1 if self._across else x.ndim - 2)
        base: Tensor = self._local_sum(x, of_squares=True) * alpha + (
            settings.k if self._across else 1
        )

        def factor() -> Tensor:
            if settings.beta != 0.75:
                return base ** -float(settings.beta)
            root = base**-0.5
            return root * fn.sqrt(root)

        def rule(g: Tensor) -> list[Tensor]:
            spread = self._local_sum(g * y / base)
            return [g * factor() - x * spread * (2 * alpha * settings.beta)]

        y = x * factor()
        top = fn.with_gradient(y, [x], rule)
        if settings.fuse_type == settings.UNFUSED:
            return top
        pooling, rank = settings.pooling_param, x.ndim - 2
        if pooling.pool != pooling.MAX or any(per_axis(pooling, "pad", rank, 0)):
            raise DefinitionError("a fused pooling_param must be MAX, without pad")
        kernel = per_axis(pooling, "kernel_size", rank, None)
        window = Window(kernel, per_axis(pooling, "stride", rank, 1), (0,) * rank, (1,) * rank)
        return fn.max_pool(top, window, pooled_size(x.shape[2:], window))[0]
