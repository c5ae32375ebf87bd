"""What clCaffe and Intel Caffe write into a layer's settings: the layers after it, and int8."""

from __future__ import annotations

import numpy as np

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.tensor import Operand, Tensor, elementwise
from recaffe.layers.base import Weight
from recaffe.layers.neuron import leaky_relu

_FUSING = "fuse_type eltwise_param relu_param prelu_param fusion_type relu negative_slope"
CONVOLUTION_FIELDS = ("quantization_param", *(f"convolution_param.{f}" for f in _FUSING.split()))


class Epilogue:
    """After a convolution: the sum with a second bottom, then ReLU or PReLU."""

    def __init__(self, settings: Message) -> None:
        steps = settings.FuseType.Name(settings.fuse_type).split("_")
        if "POOLING" in steps:
            raise DefinitionError(
                "fuse_type: FUSED_CONV_MAX_POOLING_RELU names no window and is not supported; use "
                "FUSED_CONV_RELU and a Pooling layer"
            )
        eltwise = settings.eltwise_param
        if eltwise.coeff or eltwise.operation != eltwise.SUM:
            raise DefinitionError("a fused eltwise_param must be a SUM without coeff")
        self.adds: bool = "ELTWISE" in steps or settings.fusion_type == settings.SUM_FUSION
        self._prelu = settings.prelu_param if "PRELU" in steps else None
        self._slope = settings.negative_slope if settings.relu else None
        if "RELU" in steps:
            self._slope = settings.relu_param.negative_slope

    def weights(self, channels: int) -> list[Weight]:
        if self._prelu is None:
            return []
        filler = self._prelu.filler if self._prelu.HasField("filler") else 0.25
        return [Weight(() if self._prelu.channel_shared else (channels,), filler)]

    def __call__(self, y: Tensor, axis: int, addend: Tensor, slopes: Tensor) -> Tensor:
        """Apply it to `y`, given the layer's last bottom and last weight, which it may not need."""
        if self.adds:
            if addend.shape != y.shape:
                raise ShapeError(f"cannot add the second bottom {addend.shape} to {y.shape}")
            y = y + addend
        if self._prelu is not None:
            return fn.where(y > 0, y, y * slopes.reshape(slopes.shape + (1,) * (y.ndim - axis - 1)))
        return y if self._slope is None else leaky_relu(y, self._slope)


def quantized(x: Tensor, definition: Message, role: str, output_axis: int = 0) -> Tensor:
    """The float32 values that 8-bit integers stand for, as `quantization_param` scales them.

    `role` is "layer_in", "params" or "layer_out". Gradients pass as if nothing were rounded.
    """
    settings = definition.quantization_param
    bits, field = getattr(settings, f"bw_{role}"), f"scale_{role.removeprefix('layer_')}"
    if bits == 32:
        return x
    scales = list(getattr(settings, field)) or [2.0**n for n in getattr(settings, f"fl_{role}")]
    counts = {1, x.shape[output_axis] if role == "params" else 1}
    # Intel's calibration gives 0 to an output whose weights are all but zero.
    if bits != 8 or len(scales) not in counts or min(scales) < 0 or not max(scales):
        raise DefinitionError(
            f"quantization_param needs bw_{role} of 8 or 32, and for 8 one positive {field} "
            "(scale_params may have one for each output)"
        )
    scale: Operand = scales[0]
    if len(scales) > 1:
        scale = x.graph.constant(np.reshape(scales, (-1,) + (1,) * (x.ndim - output_axis - 1)))
    # An output is unsigned only if a ReLU follows, so the next layer's input saturates it.
    low, high = {"layer_in": (0, 255), "params": (-128, 127), "layer_out": (-128, 255)}[role]
    if role == "layer_in" and settings.is_negative_input:
        low, high = -128, 127
    if role == "layer_in" and settings.force_u8_input:
        x = x / scale  # The data layer has already scaled it.
    levels = fn.minimum(fn.maximum(elementwise("round", x * scale), low), high)
    divisor = fn.where(scale, scale, 1) if isinstance(scale, Tensor) else scale
    return fn.with_gradient(levels / divisor, [x], lambda g: [g])
