"""Saying in BVLC Caffe's words what a definition says in a fork's."""

from __future__ import annotations

import numpy as np
from google.protobuf import text_format

from recaffe.formats.caffe.extensions import HINTS, unsupported_fields
from recaffe.formats.caffe.prototxt import to_text
from recaffe.formats.caffe.schema import Message, bvlc, pb
from recaffe.formats.draft.windows import window_settings
from recaffe.graph.ops import Shape, Window
from recaffe.layers.base import Context
from recaffe.layers.forks.convolution import DepthwiseConvolution
from recaffe.layers.pooling import Pooling
from recaffe.net.wiring.wired_layer import WiredLayer

_BVLC_TYPES = frozenset(
    """AbsVal Accuracy ArgMax BatchNorm BatchReindex Bias BNLL Clip Concat ContrastiveLoss
    Convolution Crop Data Deconvolution Dropout DummyData Eltwise ELU Embed EuclideanLoss Exp Filter
    Flatten HDF5Data HDF5Output HingeLoss Im2col ImageData InfogainLoss InnerProduct Input Log LRN
    LSTM LSTMUnit MemoryData MultinomialLogisticLoss MVN Parameter Pooling Power PReLU Python
    Reduction ReLU Reshape RNN Scale Sigmoid SigmoidCrossEntropyLoss Silence Slice Softmax
    SoftmaxWithLoss Split SPP Swish TanH Threshold Tile WindowData""".split()  # noqa: SIM905
)


# Caffe 1.0 lacks these two of them.
MASTER_TYPES = ("Clip", "Swish")
_SIDES = [f"{field}_{side}" for field in ("kernel", "stride", "pad") for side in "hw"]


def make_portable(layer: Message, wired: WiredLayer) -> None:
    """Respell a layer's settings as BVLC's, where they have such a form.

    It edits `layer`, a copy of the definition from which `wired` was built.
    """
    _drop_hints(layer)
    if isinstance(wired.layer, DepthwiseConvolution):
        layer.type = "Convolution"
        layer.convolution_param.num_output = wired.layer.outputs
        layer.convolution_param.group = wired.layer.groups
    if layer.HasField("pooling_param"):
        pooling = layer.pooling_param
        if pooling.HasField("ceil_mode"):
            pooling.round_mode = pooling.CEIL if pooling.ceil_mode else pooling.FLOOR
            pooling.ClearField("ceil_mode")
        if any(len(sizes) > 1 for sizes in (pooling.kernel_size, pooling.stride, pooling.pad)):
            # BVLC's takes one of each, or a height and a width.
            settings = window_settings(pooling_window(layer, wired.bottoms[0].shape))
            for field in ("kernel_size", "stride", "pad", *_SIDES):
                pooling.ClearField(field)
            pooling.MergeFrom(pb.PoolingParameter(**({} if pooling.global_pooling else settings)))
        # Caffe 1.0 lacks the field, so it stays only where it matters.
        if pooling.round_mode == pooling.CEIL or all(stride == 1 for stride in _strides(pooling)):
            pooling.ClearField("round_mode")


def needs_a_fork(layer: Message) -> bool:
    try:
        text_format.Parse(to_text(layer), bvlc.LayerParameter())
    except text_format.ParseError:
        return True
    return layer.type not in _BVLC_TYPES


def fork_fields(layer: Message) -> list[str]:
    """The settings that keep a layer of one of BVLC's types from being BVLC's."""
    return unsupported_fields(layer) if layer.type in _BVLC_TYPES else []


def pooling_window(layer: Message, shape: Shape) -> Window:
    return Pooling(layer, Context(False, np.random.SeedSequence(0))).window(shape)


def _strides(pooling: Message) -> list[int]:
    return [*pooling.stride, *pooling.stride_3d, pooling.stride_h or 1, pooling.stride_w or 1]


def _drop_hints(message: Message) -> None:
    # Even BVLC's own `engine: CUDNN` stops a build that lacks cuDNN.
    hints = ["engine", *HINTS.get(message.DESCRIPTOR.name, "").split()]
    for field, value in message.ListFields():
        if field.name in hints:
            message.ClearField(field.name)
        elif hasattr(value, "ListFields"):
            _drop_hints(value)
