"""Convolution and pooling under other names: the two depthwise layers, and C3D's."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape, Window
from recaffe.layers.base import Call, Layer, Tops, Weight, canonical_axis, register
from recaffe.layers.convolution import Convolution, Deconvolution, Windowed
from recaffe.layers.pooling import average_pool


@register("DepthwiseConvolution", "ConvolutionDepthwise")
class DepthwiseConvolution(Convolution):
    """Convolution whose `group` and `num_output` default to the bottom's channels."""

    def read_settings(self, shape: Shape) -> Message:
        settings = copy.deepcopy(self.definition.convolution_param)
        channels = shape[canonical_axis(settings.axis, shape)]
        settings.num_output = settings.num_output or channels
        # ConvolutionDepthwise's fork never reads `group`.
        if not settings.HasField("group") or self.definition.type == "ConvolutionDepthwise":
            settings.group = channels
        return settings


def _clip_window(settings: Message, shape: Shape, temporal_pad: int = 0) -> Window:
    if len(shape) != 5:
        raise ShapeError(f"the bottom must be clips (N, C, length, H, W), not {shape}")
    kernel = (settings.kernel_depth, settings.kernel_size, settings.kernel_size)
    stride = (settings.temporal_stride, settings.stride, settings.stride)
    if 0 in kernel + stride:
        raise DefinitionError("kernel_size, kernel_depth and the strides must be 1 or more")
    return Window(kernel, stride, (temporal_pad, settings.pad, settings.pad), (1, 1, 1))


class _OverClips(Windowed):
    """C3D's layer over clips, by `convolution3d_param`. Its bias is (1, 1, 1, 1, num_output)."""

    def read_settings(self, shape: Shape) -> Message:
        given = self.definition.convolution3d_param
        if given.group != 1:
            raise DefinitionError("C3D has no grouped convolution; use Convolution, or drop group")
        window = _clip_window(given, shape, given.temporal_pad)
        return pb.ConvolutionParameter(
            num_output=given.num_output,
            bias_term=given.bias_term,
            kernel_size=window.kernel,
            stride=window.stride,
            pad=window.pad,
            weight_filler=given.weight_filler,
            bias_filler=given.bias_filler,
        )

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        weights, *bias = super().setup(shapes)
        return [weights, *(b._replace(shape=(1, 1, 1, 1, *b.shape)) for b in bias)]


@register("Convolution3D")
class Convolution3D(_OverClips, Convolution):
    fork_fields = ()


@register("Deconvolution3D")
class Deconvolution3D(_OverClips, Deconvolution):
    pass


@register("Pooling3D")
class Pooling3D(Layer):
    """MAX or AVE pooling of clips. Unlike Pooling, it keeps a last window that starts in `pad`."""

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.pooling3d_param, call.bottoms
        window = _clip_window(settings, x.shape)
        if settings.pool == settings.STOCHASTIC or (settings.pad and settings.pool != settings.AVE):
            raise DefinitionError("C3D pools by MAX without pad, or by AVE; use Pooling for more")
        size = tuple(
            1 - (kernel - n - 2 * pad) // stride
            for n, kernel, stride, pad, _ in zip(x.shape[2:], *window, strict=True)
        )
        if min(size + x.shape[2:]) < 1:
            raise ShapeError(f"kernel {window.kernel} does not fit the bottom {x.shape}")
        if settings.pool == settings.AVE:
            return average_pool(x, window, size)
        return fn.max_pool(x, window, size)[0]
