"""Caffe's and Darknet's files, as nets whose layers and results are OpenCV's."""

from __future__ import annotations

import functools
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from recaffe.dnn.net import Array, Layer, Net
from recaffe.errors import UsageError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.darknet import DarknetOutput
from recaffe.formats.darknet.reader import DarknetFile
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ModelFile
from recaffe.formats.readers import READERS, format_of, is_weights_file, read_model
from recaffe.net.wiring.rules import select_layers
from recaffe.runtime.context import ExecutionContext
from recaffe.runtime.nets import open_net
from recaffe.vision import yolo_boxes
from recaffe.vision.boxes import suppress

# A file's name, or its contents.
Source: TypeAlias = PathLike | bytes | bytearray | NDArray[np.uint8]

# OpenCV normalises Darknet's batches with a tenth of Darknet's constant.
_OPENCV_EPS = 1e-6


def readNet(model: PathLike, config: PathLike = "", framework: str = "") -> Net:
    """A net of any readable format, from its files in either order."""
    definition, weights = (
        (model, config) if not config or is_weights_file(config) else (config, model)
    )
    kind = framework.lower() if framework.lower() in READERS else format_of(model, config)
    if kind is None:
        raise UsageError(
            f"{model}: recaffe.dnn reads only Caffe's and Darknet's models, and tells them by "
            "their files' suffixes"
        )
    return _read(kind, definition, weights)


def readNetFromCaffe(prototxt: Source, caffeModel: Source = "") -> Net:
    return _read("caffe", prototxt, caffeModel)


def readNetFromDarknet(cfgFile: Source, darknetModel: Source = "") -> Net:
    return _read("darknet", cfgFile, darknetModel)


def _read(kind: str, model: Source, weights: Source) -> Net:
    reader = READERS[kind]
    with (
        _as_file(model, reader.model_suffixes) as model_path,
        _as_file(weights, reader.weights_suffixes) as weights_path,
    ):
        file = read_model(model_path, kind)
        if isinstance(file, DarknetFile):
            return _from_darknet(file, weights_path or None)
        return _from_caffe(file, weights_path or None)


def _from_caffe(file: ModelFile, weights: PathLike | None) -> Net:
    definition = file.definition
    definition.state.phase = pb.TEST
    taken = select_layers(definition.layer, definition.state)
    written_tops = [layer.top[:] for layer in taken]
    _undo_in_place(taken)
    net = open_net(file, weights)
    layers, seen = [], Counter[str]()
    for layer, tops in zip(taken, written_tops, strict=True):
        # OpenCV numbers the layers that repeat a name, and calls a convolution by its top.
        name = f"{layer.name}_{seen[layer.name]}" if seen[layer.name] else layer.name
        seen[layer.name] += 1
        if layer.type == "Convolution":
            named = zip(tops, layer.top, strict=True)
            layers += [Layer(top, layer.type, blob, top_names=[blob]) for top, blob in named]
        elif layer.type == "Silence":
            layers.append(Layer(name, layer.type, layer.bottom[0]))
        elif layer.top and layer.type != "Input":
            layers.append(
                Layer(name, layer.type, layer.top[0], _postprocessing(layer), (), layer.top[:])
            )
    ends = set(net.outputs)
    outputs = [each.name for each in layers if each.type == "Silence" or ends & {*each.top_names}]
    return Net(ExecutionContext(net), layers, outputs)


def _from_darknet(file: DarknetFile, weights: PathLike | None) -> Net:
    for layer in file.definition.layer:
        if layer.type == "BatchNorm":
            layer.batch_norm_param.eps = _OPENCV_EPS
    net, model = open_net(file, weights), file.darknet
    heads, layers, outputs = {output.blob: output for output in model.outputs}, [], []
    for layer in model.definition.layer[1:]:
        if "/" not in layer.name:
            layers.append(Layer(layer.name, layer.type, layer.name))
        if output := heads.get(layer.name):
            layers.append(Layer(output.name, "Region", output.blob, Region(output)))
        if layer.name in net.outputs:
            outputs.append(layers[-1].name)
    return Net(ExecutionContext(net), layers, outputs)


@contextmanager
def _as_file(source: Source, suffixes: Sequence[str]) -> Iterator[PathLike]:
    if isinstance(source, str | os.PathLike):
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "".join(["buffer", *suffixes[:1]]))
        path.write_bytes(bytes(source))
        yield path


def _undo_in_place(layers: Sequence[Message]) -> None:
    """Gives each layer blobs of its own: in OpenCV, a layer's result outlives the next layer."""
    latest: dict[str, str] = {}
    for index, layer in enumerate(layers):
        rewritten = set(layer.bottom).intersection(layer.top)
        layer.bottom[:] = [latest.get(name, name) for name in layer.bottom]
        latest.update({name: f"{name} after layer {index}" for name in rewritten})
        layer.top[:] = [latest[name] if name in rewritten else name for name in layer.top]


def _postprocessing(layer: Message) -> Any:
    if layer.type != "DetectionOutput":
        return None
    return functools.partial(_padded, layer.detection_output_param.keep_top_k)


def _padded(keep_top_k: int, rows: Array, input_shape: Sequence[int]) -> Array:
    """OpenCV gives every image `keep_top_k` rows, with zeros after the last detection."""
    found = rows[0, 0, rows[0, 0, :, 1] >= 0]
    result = np.zeros((1, 1, max(keep_top_k * input_shape[0], len(found), 1), 7), np.float32)
    result[0, 0, : len(found)] = found
    return result


class Region:
    """A row for each anchor of each cell: centre x and y, width, height, objectness, scores."""

    def __init__(self, output: DarknetOutput) -> None:
        self._head, section = output.head, output.section
        is_v2 = section.kind == "region"
        self._threshold = section.number("thresh", 0.001 if is_v2 else 0.2)
        self.nms = section.number("nms_threshold", 0.4 if is_v2 else 0)

    def __call__(self, values: Array, input_shape: Sequence[int]) -> Array:
        images = yolo_boxes.by_anchor(values, self._head)
        result = np.zeros((len(images), *images.shape[1:]), np.float32)
        for cells, rows in zip(images, result, strict=True):
            self._decode(cells, rows.reshape(-1, rows.shape[-1]), input_shape[2:])
        result = result.reshape(len(images), -1, result.shape[-1])
        return result[0] if len(images) == 1 else result

    def _decode(self, cells: NDArray[Any], rows: Array, input_size: Sequence[int]) -> None:
        head, flat = self._head, cells.reshape(rows.shape)
        places = list(np.indices(cells.shape[:3]).reshape(3, -1))
        rows[:, :4] = yolo_boxes.decode(cells, places, head, input_size)
        rows[:, 4] = yolo_boxes.probabilities(flat[:, 4], head)
        likely = np.flatnonzero(rows[:, 4] > self._threshold)
        scores = yolo_boxes.class_probabilities(flat[likely, 5:], head) * rows[likely, 4:5]
        owners, labels = np.nonzero(scores > self._threshold)
        if self.nms > 0:
            boxes = yolo_boxes.corners(rows[likely[owners], :4])
            kept = suppress(boxes, scores[owners, labels], self.nms, groups=labels)
            owners, labels = owners[kept], labels[kept]
        rows[likely[owners], 5 + labels] = scores[owners, labels]
