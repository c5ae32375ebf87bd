"""The benchmark nets as ONNX, written from the layer lists and not by recaffe's exporter."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import helper, numpy_helper

from benchmarks import nets
from benchmarks.weights import Weights


def build(layers: list[nets.Layer], weights: Weights) -> onnx.ModelProto:
    """A deploy net from `data` to its last top, whose first axis is the free dimension "batch"."""
    nodes, constants = [], []
    latest = {"data": "data"}  # ONNX has no in-place writes, so each layer names its own value.
    for layer in layers[1:]:
        if layer.type in ("Scale", "Dropout"):
            continue
        inputs, blobs = [latest[blob] for blob in layer.bottoms], weights.get(layer.name, [])
        if layer.type == "BatchNorm":
            blobs = [*weights[f"{layer.top}_scale"], blobs[0] / blobs[2], blobs[1] / blobs[2]]
        elif layer.type == "InnerProduct":
            nodes.append(helper.make_node("Flatten", inputs, [f"{layer.name}.flat"]))
            inputs = [f"{layer.name}.flat"]
        for index, blob in enumerate(blobs):
            inputs.append(f"{layer.name}.{index}")
            constants.append(numpy_helper.from_array(blob, inputs[-1]))
        operator, attributes = _operator(layer)
        nodes.append(helper.make_node(operator, inputs, [layer.name], **attributes))
        latest[layer.top] = layer.name
    data, prob = (
        helper.make_tensor_value_info(end.top, onnx.TensorProto.FLOAT, ["batch", *end.shape[1:]])
        for end in (layers[0], layers[-1])
    )
    graph = helper.make_graph(nodes, "net", [data], [prob], constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _operator(layer: nets.Layer) -> tuple[str, dict[str, Any]]:
    settings = layer.settings
    match layer.type:
        case "Convolution" | "Deconvolution":
            operator = "Conv" if layer.type == "Convolution" else "ConvTranspose"
            return operator, {**_window(layer), "group": settings.get("group", 1)}
        case "Pooling" if settings["pool"] == "MAX":
            return "MaxPool", {**_window(layer), "ceil_mode": 1}
        case "Pooling":
            return "GlobalAveragePool", {}
        case "LRN":
            size, alpha, beta = (settings[key] for key in ("local_size", "alpha", "beta"))
            return "LRN", {"size": size, "alpha": alpha, "beta": beta}
        case "InnerProduct":
            return "Gemm", {"transB": 1}
        case "Concat" | "Softmax":
            return layer.type, {"axis": 1}
    return {"BatchNorm": "BatchNormalization", "Eltwise": "Add", "ReLU": "Relu"}[layer.type], {}


def _window(layer: nets.Layer) -> dict[str, list[int]]:
    (kernel, stride, pad), rank = layer.window, len(layer.shape) - 2
    return {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
