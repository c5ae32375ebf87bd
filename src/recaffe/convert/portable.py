"""Saying in BVLC Caffe's words what a definition says in a fork's."""

from __future__ import annotations

from google.protobuf import text_format

from recaffe.formats.caffe.extensions import HINTS
from recaffe.formats.caffe.prototxt import to_text
from recaffe.formats.caffe.schema import Message, bvlc
from recaffe.layers.forks.convolution import DepthwiseConvolution
from recaffe.net.wiring.wired_layer import WiredLayer

_BVLC_TYPES = frozenset(
    """AbsVal Accuracy ArgMax BatchNorm BatchReindex Bias BNLL Clip Concat ContrastiveLoss
    Convolution Crop Data Deconvolution Dropout DummyData Eltwise ELU Embed EuclideanLoss Exp Filter
    Flatten HDF5Data HDF5Output HingeLoss Im2col ImageData InfogainLoss InnerProduct Input Log LRN
    LSTM LSTMUnit MemoryData MultinomialLogisticLoss MVN Parameter Pooling Power PReLU Python
    Reduction ReLU Reshape RNN Scale Sigmoid SigmoidCrossEntropyLoss Silence Slice Softmax
    SoftmaxWithLoss Split SPP Swish TanH Threshold Tile WindowData""".split()  # noqa: SIM905
)


def make_portable(layer: Message, wired: WiredLayer) -> None:
    """Edits `layer`, a copy of the definition from which `wired` was built."""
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
        # Caffe 1.0 lacks the field, so it stays only where it matters.
        if pooling.round_mode == pooling.CEIL or all(stride == 1 for stride in _strides(pooling)):
            pooling.ClearField("round_mode")


def needs_a_fork(layer: Message) -> bool:
    try:
        text_format.Parse(to_text(layer), bvlc.LayerParameter())
    except text_format.ParseError:
        return True
    return layer.type not in _BVLC_TYPES


def _strides(pooling: Message) -> list[int]:
    return [*pooling.stride, pooling.stride_h or 1, pooling.stride_w or 1]


def _drop_hints(message: Message) -> None:
    # Even BVLC's own `engine: CUDNN` stops a build that lacks cuDNN.
    hints = ["engine", *HINTS.get(message.DESCRIPTOR.name, "").split()]
    for field, value in message.ListFields():
        if field.name in hints:
            message.ClearField(field.name)
        elif hasattr(value, "ListFields"):
            _drop_hints(value)
