"""The benchmark nets as ONNX, written from the layer lists and not by recaffe's exporter."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import nets
from benchmarks.weights import Weights


def build(layers: list[nets.Layer], weights: Weights) -> onnx.ModelProto:
    """A deploy net from `data` to its unread tops. The first axis is the free dimension "batch"."""
    nodes, constants = [], []
    latest = {"data": "data"}  # ONNX has no in-place writes, so each layer names its own value.
    unread: dict[str, nets.Shape] = {}
    for before, layer in itertools.pairwise(layers):
        for bottom in layer.bottoms:
            unread.pop(bottom, None)
        unread |= dict.fromkeys(layer.tops, layer.shape)
        if layer.type == "Flatten":
            # It is there only for Caffe's Scale, which does not broadcast as Mul does.
            latest[layer.top] = latest[layer.bottoms[0]]
        if layer.type in ("Dropout", "Flatten", "Silence") or before.type == "BatchNorm":
            continue
        inputs = [latest[blob] for blob in layer.bottoms]
        steps = _steps(layer, weights)
        for number, (operator, blobs, attributes) in enumerate(steps, 1):
            name = layer.name if number == len(steps) else f"{layer.name}.step{number}"
            for index, blob in enumerate(blobs):
                inputs.append(f"{name}.{index}")
                constants.append(numpy_helper.from_array(blob, inputs[-1]))
            outputs = [name, *layer.tops[1:]]
            nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
            inputs = [name]
        latest |= zip(layer.tops, outputs, strict=True)
    data, *results = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape[1:]])
        for name, shape in [("data", layers[0].shape), *((latest[b], unread[b]) for b in unread)]
    )
    graph = helper.make_graph(nodes, "net", [data], results, constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _steps(layer: nets.Layer, weights: Weights) -> list[tuple[str, list[Any], dict[str, Any]]]:
    """Operators in a row, as PyTorch would export them, with their constants and attributes."""
    blobs, settings = weights.get(layer.name, []), layer.settings
    match layer.type:
        case "BatchNorm":
            moments = blobs[0] / blobs[2], blobs[1] / blobs[2]
            return [("BatchNormalization", [*weights[f"{layer.top}_scale"], *moments], {})]
        case "Scale" if blobs:
            moments = np.zeros_like(blobs[0]), np.ones_like(blobs[0])
            return [("BatchNormalization", [*blobs, *moments], {"epsilon": 0.0})]
        case "InnerProduct":
            return [("Flatten", [], {}), ("Gemm", blobs, {"transB": 1})]
        case "ReLU6":
            return [("Clip", [np.array(0, np.float32), np.array(6, np.float32)], {})]
        case "Upsample":
            scales = np.array([1, 1, *[settings["scale"]] * 2], np.float32)
            rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return [("Resize", [np.zeros(0, np.float32), scales], {"mode": "nearest", **rule})]
        case "ShuffleChannel":
            groups, (_, channels, *size) = settings["group"], layer.shape
            return [
                ("Reshape", [np.array([0, groups, channels // groups, *size])], {}),
                ("Transpose", [], {"perm": [0, 2, 1, 3, 4]}),
                ("Reshape", [np.array([0, channels, *size])], {}),
            ]
    operator, attributes = _operator(layer)
    return [(operator, blobs, attributes)]


def _operator(layer: nets.Layer) -> tuple[str, dict[str, Any]]:
    settings = layer.settings
    match layer.type:
        case "Convolution" | "Deconvolution":
            operator = "Conv" if layer.type == "Convolution" else "ConvTranspose"
            return operator, {**_window(layer), "group": settings.get("group", 1)}
        case "Pooling" if settings["pool"] == "MAX":
            return "MaxPool", {**_window(layer), "ceil_mode": 1}
        case "Pooling" if "kernel_size" in settings:
            return "AveragePool", {**_window(layer), "ceil_mode": 1}
        case "Pooling":
            return "GlobalAveragePool", {}
        case "LRN":
            size, alpha, beta = (settings[key] for key in ("local_size", "alpha", "beta"))
            return "LRN", {"size": size, "alpha": alpha, "beta": beta}
        case "ReLU" if settings:
            return "LeakyRelu", {"alpha": settings["negative_slope"]}
        case "Slice":
            return "Split", {"axis": 1}
        case "Concat" | "Softmax":
            return layer.type, {"axis": 1}
    return {"Eltwise": "Add", "ReLU": "Relu", "Scale": "Mul", "Sigmoid": "Sigmoid"}[layer.type], {}


def _window(layer: nets.Layer) -> dict[str, list[int]]:
    (kernel, stride, pad), rank = layer.window, len(layer.shape) - 2
    return {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
