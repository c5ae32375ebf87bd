"""The sections of Darknet that no layers of Caffe's add up to."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape, Window
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import MANY, Call, Layer, Tops, Weight, register
from recaffe.layers.kernel_geometry import patches, per_axis


def _check_images(shapes: Sequence[Shape]) -> None:
    if any(len(shape) != 4 or 0 in shape[1:] or shape[0] != shapes[0][0] for shape in shapes):
        raise ShapeError(f"it needs (N, C, H, W) of one N, not {' and '.join(map(str, shapes))}")


@register("DarknetShortcut")
class DarknetShortcut(Layer):
    """The first bottom, with the others added wherever they reach: Darknet's [shortcut].

    A map k times as large gives every k-th place, and one k times as small adds to every k-th.
    `eltwise_param` may have a `coeff` for each bottom, which applies only where they meet.
    """

    bottom_count = (2, MANY)

    def forward(self, call: Call) -> Tops:
        _check_images([x.shape for x in call.bottoms])
        (y, *sources), given = call.bottoms, self.definition.eltwise_param.coeff
        if len(given) not in (0, len(call.bottoms)):
            raise DefinitionError(f"give one coeff for each of the {len(call.bottoms)} bottoms")
        own, *factors = given or [1] * len(call.bottoms)
        for source, factor in zip(sources, factors, strict=True):
            if own != 1:
                is_met = _fitted(call.graph.full(source.shape, 1), y.shape)
                y, own = fn.where(is_met, y * own, y), 1
            y = y + _fitted(source * factor, y.shape)
        return y


def _fitted(x: Tensor, shape: Shape) -> Tensor:
    ratios = {(n // m, m // n) for n, m in zip(x.shape[2:], shape[2:], strict=True)}
    if len(ratios) > 1:
        raise ShapeError(f"{x.shape} and {shape} need one ratio of their heights and widths")
    step, spacing = (max(ratio, 1) for ratio in ratios.pop())
    n, c, h, w = map(min, x.shape, shape)
    blocks = x.box((0,) * 4, (n, c, h * step, w * step)).reshape((n, c, h, step, w, step))
    corners = blocks.box((0,) * 6, (n, c, h, 1, w, 1))
    spaced = fn.pad(corners, (0,) * 6, (n, c, h, spacing, w, spacing))
    return fn.pad(spaced.reshape((n, c, h * spacing, w * spacing)), (0,) * 4, shape)


@register("DarknetLocal")
class DarknetLocal(Layer):
    """A convolution with other filters at each place of the top: Darknet's [local].

    It reads `num_output`, `kernel_size`, `stride`, `pad` and the fillers of `convolution_param`.
    The weights are (height, width, num_output, C, *kernel), the biases (num_output, height, width).
    """

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        _check_images(shapes)
        settings, self._sample = self.definition.convolution_param, shapes[0][1:]
        if not settings.num_output or settings.group != 1 or settings.dilation:
            raise DefinitionError("it needs a num_output, and takes no group or dilation")
        defaults = {"kernel_size": None, "stride": 1, "pad": 0}
        kernel, stride, pad = (per_axis(settings, key, 2, value) for key, value in defaults.items())
        self._window = Window(kernel, stride, pad, (1, 1))
        axes = zip(self._sample[1:], kernel, stride, pad, strict=True)
        self._size = tuple((n + 2 * p - k) // s + 1 for n, k, s, p in axes)
        if min(self._size) < 1:
            raise ShapeError(f"kernel {kernel} with pad {pad} does not fit the bottom {shapes[0]}")
        filters = (*self._size, settings.num_output, self._sample[0], *kernel)
        biases = Weight((settings.num_output, *self._size), settings.bias_filler)
        return [Weight(filters, settings.weight_filler), *[biases] * settings.bias_term]

    def forward(self, call: Call) -> Tops:
        (x,), (filters, *biases) = call.bottoms, call.weights
        if x.shape[1:] != self._sample:
            raise ShapeError(f"the bottom is {x.shape}, but the weights are for {self._sample}")
        batch, outputs, inputs = x.shape[0], filters.shape[2], math.prod(filters.shape[3:])
        places = math.prod(self._size)
        seen = patches(x, self._window, self._size).reshape((batch, inputs, places))
        rows = seen.permute((0, 2, 1)).reshape((batch, places, 1, inputs))
        y = (rows * filters.reshape((places, outputs, inputs))).sum([3])
        y = y.reshape((batch, *self._size, outputs)).permute((0, 3, 1, 2))
        return sum(biases, y)
