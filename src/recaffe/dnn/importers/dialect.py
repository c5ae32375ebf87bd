"""Where OpenCV understands a Caffe layer in its own way."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from recaffe.dnn.layers.arithmetic import (
    MVN,
    BroadcastingEltwise,
    BroadcastingScale,
    NormalizeBBox,
)
from recaffe.dnn.layers.base import OpenCvLayer, Params
from recaffe.dnn.layers.detection import PaddedDetectionOutput, PriorBox, Proposal
from recaffe.dnn.layers.resizing import MaxUnpool, Resample, Resize
from recaffe.dnn.weights import Array
from recaffe.formats.caffe.schema import Message

# Its other names for Caffe's layers.
ENGINE_TYPES = {"SoftMax": "Softmax", "ChannelsPReLU": "PReLU", "Identity": "Split"}

_CLASSES: dict[str, type[OpenCvLayer]] = {
    "DetectionOutput": PaddedDetectionOutput,
    "Eltwise": BroadcastingEltwise,
    "MaxUnpool": MaxUnpool,
    "MVN": MVN,
    "Normalize": NormalizeBBox,
    "NormalizeBBox": NormalizeBBox,
    "PriorBox": PriorBox,
    "PriorBoxClustered": PriorBox,
    "Proposal": Proposal,
    "Resample": Resample,
    "Resize": Resize,
    "Scale": BroadcastingScale,
}
# Settings that it does not read, by type. They change values, but no shape.
_NOT_READ = {
    "DetectionOutput": ["detection_output_param.nms_param.eta"],
    "Log": ["log_param.base", "log_param.scale", "log_param.shift"],
    "LRN": ["lrn_param.k"],
    "PriorBox": [f"prior_box_param.img_{side}" for side in ("size", "h", "w")],
    "Swish": ["swish_param.beta"],
}


def opencv_class(definition: Message, params: Params) -> type[OpenCvLayer] | None:
    """OpenCV's form of the layer, unless it has none, or none that could run this one."""
    found = _CLASSES.get(definition.type)
    if definition.type == "PriorBox":
        known = {field.name for field, _ in definition.prior_box_param.ListFields()}
        is_a_forks = len(definition.bottom) == 1 or not known <= set(PriorBox.reads.split())
        return None if is_a_forks else found
    if definition.type == "Normalize" and "normalize_type" in params:
        return None
    if definition.type == "Proposal" and not {"ratio", "scale"} <= params.keys():
        return None
    return found


def follow_opencv(definition: Message) -> Iterator[str]:
    """Drop the settings that OpenCV does not read, and say what differs from Caffe."""
    has_image = definition.type != "PriorBox" or len(definition.bottom) > 1
    for path in _NOT_READ.get(definition.type, ()) if has_image else ():
        *blocks, name = path.split(".")
        block = functools.reduce(getattr, blocks, definition)
        if getattr(block, name) != block.DESCRIPTOR.fields_by_name[name].default_value:
            yield f"OpenCV ignores {path}, and so does recaffe.dnn; recaffe.load applies it"
        if block.HasField(name):
            block.ClearField(name)
    if definition.type == "Crop" and not definition.crop_param.ListFields():
        yield (
            "it has no offsets, so as in OpenCV it cuts from the corner, which shifts the result "
            "of HED or an early FCN. Register a class for Crop with dnn.registerLayer, or call "
            "dnn.install() before cv2.dnn_registerLayer"
        )


def set_defaults(definition: Message, params: Params, blobs: Sequence[Array]) -> None:
    """Fill in what OpenCV takes by default, or from the weights, where Caffe would not."""
    if definition.type == "LRN" and "alpha" not in params:
        definition.lrn_param.alpha = 1e-4
    elif definition.type == "Reorg" and "stride" not in params:
        definition.reorg_param.stride = 2
    elif definition.type == "Convolution" and len(blobs) > 1:
        definition.convolution_param.bias_term = True
    elif definition.type == "PReLU" and blobs:
        definition.prelu_param.channel_shared = blobs[0].size == 1
