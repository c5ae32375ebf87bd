"""Convolution, its transpose and its patches, over any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape, Window
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import MANY, Call, Layer, Tops, Weight, canonical_axis, register
from recaffe.layers.fused import CONVOLUTION_FIELDS, Epilogue, quantized
from recaffe.layers.kernel_geometry import patches, per_axis


class Windowed(Layer):
    """A layer that slides the window of `convolution_param` over the axes after `axis`."""

    def read_settings(self, shape: Shape) -> Message:
        return self.definition.convolution_param

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        self.settings = settings = self.read_settings(shapes[0])
        self.axis = canonical_axis(settings.axis, shapes[0])
        rank = len(shapes[0]) - self.axis - 1
        self.window = Window(
            per_axis(settings, "kernel_size", rank, None),
            per_axis(settings, "stride", rank, 1),
            per_axis(settings, "pad", rank, 0),
            per_axis(settings, "dilation", rank, 1),
        )
        return ()

    def output_size(self, size: int, extent: int, stride: int, pad: int) -> int:
        slack = size + 2 * pad - extent
        return (slack // stride if slack >= 0 else -(-slack // stride)) + 1

    def output_sizes(self, shape: Shape) -> Shape:
        window, spatial = self.window, shape[self.axis + 1 :]
        if len(shape) != self.axis + 1 + len(window.kernel):
            raise ShapeError(
                f"the bottom is {shape}, but was set up with {len(window.kernel)} spatial axes "
                f"after axis {self.axis}"
            )
        sizes = tuple(
            self.output_size(n, dilation * (kernel - 1) + 1, stride, pad)
            for n, kernel, stride, pad, dilation in zip(spatial, *window, strict=True)
        )
        if min(sizes + spatial, default=1) < 1:
            raise ShapeError(
                f"kernel {window.kernel} with pad {window.pad} leaves nothing of the bottom "
                f"{shape}; use a larger input, or change the kernel or pad"
            )
        return sizes


@register("Convolution")
class Convolution(Windowed):
    """(..., C, *in) to (..., num_output, *out), with weights (num_output, C / group, *kernel).

    out = (in + 2 * pad - extent) / stride + 1, dividing toward zero, where
    extent = dilation * (kernel - 1) + 1. Several bottoms share the weights, one top each.
    """

    bottom_count = top_count = (1, MANY)
    fork_fields = CONVOLUTION_FIELDS

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        super().setup(shapes)
        settings, tops = self.settings, len(self.definition.top)
        self._epilogue = Epilogue(settings)
        if self._epilogue.adds and (len(shapes), tops) != (2, 1):
            raise DefinitionError("a fused sum takes a second bottom to add, and has one top")
        if not self._epilogue.adds and tops != len(shapes):
            raise DefinitionError("there must be one top for each bottom")
        self.channels, self.outputs = shapes[0][self.axis], settings.num_output
        self.groups = settings.group
        if not self.outputs or not self.channels:
            raise DefinitionError("num_output and the bottom's channels must be 1 or more")
        if not self.groups or self.channels % self.groups or self.outputs % self.groups:
            raise DefinitionError(
                f"group {self.groups} must divide both the bottom's {self.channels} channels "
                f"and num_output {self.outputs}"
            )
        weights = [Weight((*self.weight_channels(), *self.window.kernel), settings.weight_filler)]
        if settings.bias_term:
            weights.append(Weight((self.outputs,), settings.bias_filler))
        return weights + self._epilogue.weights(self.outputs)

    def weight_channels(self) -> Shape:
        return self.outputs, self.channels // self.groups

    def convolve(self, x: Tensor, weights: Tensor, window: Window, size: Shape) -> Tensor:
        return fn.convolution(x, weights, window, self.groups, size)

    def forward(self, call: Call) -> Tops:
        definition, tops = self.definition, []
        kernels = quantized(call.weights[0], definition, "params")
        for x in call.bottoms[: len(definition.top)]:
            y = self._top(quantized(x, definition, "layer_in"), [kernels, *call.weights[1:]])
            y = self._epilogue(y, self.axis, call.bottoms[-1], call.weights[-1])
            tops.append(quantized(y, definition, "layer_out"))
        return tops

    def _top(self, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        axis, window, size = self.axis, self.window, self.output_sizes(x.shape)
        if x.shape[axis] != self.channels:
            raise ShapeError(
                f"the bottom is {x.shape}, but the weights are for {self.channels} channels on "
                f"axis {axis}"
            )
        batch, spatial = x.shape[:axis], x.shape[axis + 1 :]
        x = x.reshape((math.prod(batch), self.channels, *(spatial or (1,))))
        if spatial:
            y = self.convolve(x, weights[0], window, size)
        else:
            point = Window((1,), (1,), (0,), (1,))
            y = self.convolve(x, weights[0].reshape((*weights[0].shape, 1)), point, (1,))
        if self.settings.bias_term:
            y = y + weights[1].reshape((self.outputs,) + (1,) * (y.ndim - 2))
        return y.reshape((*batch, self.outputs, *size))


@register("Deconvolution")
class Deconvolution(Convolution):
    """The transpose of Convolution, plus bias, with weights (C, num_output / group, *kernel).

    out = stride * (in - 1) + extent - 2 * pad.
    """

    fork_fields = ()

    def weight_channels(self) -> Shape:
        return self.channels, self.outputs // self.groups

    def output_size(self, size: int, extent: int, stride: int, pad: int) -> int:
        return stride * (size - 1) + extent - 2 * pad

    def convolve(self, x: Tensor, weights: Tensor, window: Window, size: Shape) -> Tensor:
        return fn.deconvolution(x, weights, window, self.groups, size)


@register("Im2col")
class Im2col(Windowed):
    """What each of a convolution's windows sees: (..., C, *in) to (..., C * taps, *out)."""

    def forward(self, call: Call) -> Tops:
        (x,) = call.bottoms
        batch, size = x.shape[: self.axis], self.output_sizes(x.shape)
        if not size:
            return x
        seen = patches(x.reshape((math.prod(batch), *x.shape[self.axis :])), self.window, size)
        return seen.reshape((*batch, seen.shape[1] * seen.shape[2], *size))
