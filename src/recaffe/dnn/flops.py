"""A layer's operations, as OpenCV counts them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.dnn.layer import Layer
from recaffe.graph.ops import Shape
from recaffe.layers.kernel_geometry import per_axis

# For each value of the bottoms.
_EACH_VALUE = {
    **dict.fromkeys(["AbsVal", "ChannelsPReLU", "Log", "PReLU", "ReLU", "TanH"], 1),
    **dict.fromkeys(["Clip", "ELU", "ReLU6", "Scale"], 2),
    **dict.fromkeys(["BatchNorm", "Exp", "Mish", "Sigmoid", "Swish"], 3),
    **dict.fromkeys(["SoftMax", "Softmax"], 4),
    "BNLL": 5,
    "Reorg": 21,
    "Region": 60,
}


def count_flops(layer: Layer, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
    """Layers that only move values, and those that OpenCV does not have, count for nothing."""
    kind, settings, read = layer.type, layer.definition, sum(map(math.prod, bottoms))
    if kind in _EACH_VALUE or not bottoms:
        return _EACH_VALUE.get(kind, 0) * read
    x, written = bottoms[0], math.prod(tops[0])
    if kind in ("Convolution", "Deconvolution"):
        taps = math.prod(per_axis(settings.convolution_param, "kernel_size", len(x) - 2, 1))
        if kind == "Convolution":
            # It counts every input channel, whatever the groups.
            return written * (2 * taps * x[1] + 1)
        return 2 * x[1] * taps * read
    if kind == "InnerProduct":
        return 3 * read * int(settings.inner_product_param.num_output)
    if kind == "Pooling":
        pooling = settings.pooling_param
        taps = (
            1
            if pooling.global_pooling
            else math.prod(per_axis(pooling, "kernel_size", len(x) - 2, 1))
        )
        return written * (taps + int(pooling.pool != pooling.MAX))
    if kind == "Eltwise":
        return len(bottoms) * math.prod(x)
    if kind == "Power":
        return read * (2 if settings.power_param.power == 1 else 10)
    if kind == "MVN":
        return 6 * read + 3 * math.prod(x[: 2 if settings.mvn_param.normalize_variance else 1])
    if kind == "PriorBox":
        each_cell = tops[0][2] // math.prod(x[2:])
        return each_cell * sum(math.prod(shape[2:]) for shape in bottoms)
    if kind == "LRN":
        size: int = settings.lrn_param.local_size
        if settings.lrn_param.norm_region == settings.lrn_param.WITHIN_CHANNEL:
            return read * (2 * size * size + 2)
        channels, reach = x[1], size // 2
        sliding = 2 * channels - size if reach < channels else 0
        return math.prod(x[2:]) * (x[0] * (2 * min(reach, channels) + 4 * channels) + sliding)
    return 0
