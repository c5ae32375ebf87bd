"""Caffe's files, as OpenCV's importer reads them."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf.message import Message as AnyMessage

from recaffe.dnn.importers.base import Imported, Names
from recaffe.dnn.importers.dialect import ENGINE_TYPES, follow_opencv, opencv_class, set_defaults
from recaffe.dnn.layers.base import OpenCvLayer
from recaffe.dnn.layers.registered import CLASSES, Registered
from recaffe.dnn.weights import Weights
from recaffe.formats.caffe.blobs import StoredBlob, blob_to_array
from recaffe.formats.caffe.prototxt import parse_message, text_of
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.caffe.unknown_fields import UnknownField, unknown_fields
from recaffe.formats.caffe.upgrade import upgrade_net
from recaffe.formats.caffe.weights import StoredLayer
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ModelFile
from recaffe.layers import layer_types
from recaffe.layers.base import Context, Layer
from recaffe.layers.custom import Custom
from recaffe.layers.providers import class_of
from recaffe.net.wiring.build import LayerFactory
from recaffe.net.wiring.rules import select_layers

logger = logging.getLogger(__name__)


@dataclass
class CaffeImport(Imported):
    # By the names of the definition's layers.
    unknown: dict[str, list[UnknownField]] = field(default_factory=lambda: defaultdict(list))
    _warned: set[str] = field(default_factory=set)

    def own_types(self) -> Mapping[str, LayerFactory]:
        return {layer.type: self._new_layer for layer in self.file.definition.layer}

    def _new_layer(self, definition: Message, context: Context) -> Layer:
        unknown, kind = self.unknown[definition.name], definition.type
        params = dict(_settings(definition)) | _as_params(unknown)
        blobs = self.weights.of(definition.name)
        notes: list[str] = []
        own_class: type[OpenCvLayer] | None
        if CLASSES[kind]:
            own_class, unknown = Registered, []
        elif issubclass(layer_types().get(kind, Layer), Custom):
            own_class = None
        else:
            notes += follow_opencv(definition)
            set_defaults(definition, params, blobs)
            own_class = opencv_class(definition, params)
        if own_class is None:
            if not issubclass(layer_types().get(kind, Custom), Custom):
                definition.ClearField("custom_param")
            layer = class_of(definition, context.folder)(definition, context)
            unknown = [] if isinstance(layer, Custom) else unknown
        else:
            layer = own = own_class(definition, context)
            own.params, own.blobs = params, blobs
            unknown = [each for each in unknown if each.path[-1] not in own.reads.split()]
        place = f"{self.file.origin}: layer {definition.name!r}"
        for text in [f"{place}: {note}" for note in notes] + _ignored(self.file.origin, unknown):
            if text not in self._warned:
                self._warned.add(text)
                logger.warning("%s.", text)
        return layer


def import_caffe(path: PathLike, weights_path: PathLike | None) -> Imported:
    origin = os.fspath(path)
    with text_of(path, "net definition") as text:
        definition = parse_message(text, origin, pb.NetParameter(), skips_unknown=True)
        unknown, count = list(unknown_fields(text)), len(definition.layer)
        if definition.input and not (definition.input_shape or definition.input_dim):
            definition.input_shape.extend(pb.BlobShape() for _ in definition.input)
            upgrade_net(definition, origin)
            definition.layer[0].ClearField("input_param")
        else:
            upgrade_net(definition, origin)
    for note in _ignored(origin, [each for each in unknown if each.layer is None]):
        logger.warning("%s.", note)
    by_layer = defaultdict(list)
    for each in unknown:
        # Counted from the end, since the upgrade may have put an Input first.
        by_layer[None if each.layer is None else each.layer - count].append(each)

    definition.state.phase = pb.TEST
    file = ModelFile(origin, pb.NetParameter(name=definition.name, state=definition.state))
    net = CaffeImport(file, Weights(os.fspath(weights_path or "")))
    stored: dict[str, list[StoredLayer]] = defaultdict(list)
    for source in file.read_weights(weights_path) if weights_path else ():
        stored[source.name] += [source] * bool(source.blobs)
    names = Names()
    for index, layer in enumerate(definition.layer, -len(definition.layer)):
        if select_layers([layer], definition.state):
            inline = StoredLayer("", "", [StoredBlob(blob_to_array(b)) for b in layer.blobs])
            source = stored[layer.name].pop(0) if stored[layer.name] else inline
            _keep_only_the_forward(layer)
            name = _add(net, layer, source, names)
            net.unknown[name] = by_layer[index]
    return net


def _keep_only_the_forward(layer: Message) -> None:
    """Drop the settings for training and for saving detections.

    OpenCV does neither, so mistakes in those settings do not stop it.
    """
    for name in ("blobs", "loss_weight", "propagate_down"):
        layer.ClearField(name)
    # Names share weights, and the count tells the two BNs apart.
    if layer.type != "BN" and not any(spec.name for spec in layer.param):
        layer.ClearField("param")
    if layer.HasField("detection_output_param"):
        layer.detection_output_param.ClearField("save_output_param")


def _add(net: CaffeImport, layer: Message, stored: StoredLayer, names: Names) -> str:
    """Add the one or two layers that OpenCV makes of it. Returns the name of the last."""
    written_tops, kind = list(layer.top), layer.type
    layer.name = names.layer(layer.name)
    names.undo_in_place(layer)
    net.weights.take(layer.name, stored)
    layers = net.file.definition.layer
    if first := _first_step(layer):
        first.name = names.layer(first.name)
        layers.append(first)
        net.add(first.name, first.type, layers[-1])
        if kind == "BatchNorm" and stored.blobs:
            size = stored.blobs[0].data.size
            neutral = [
                np.zeros(size, np.float32),
                np.ones(size, np.float32),
                np.ones(1, np.float32),
            ]
            net.weights.take(layer.name, StoredLayer("", "", [*map(StoredBlob, neutral)]))
    if kind == "SoftMax" and not layer.softmax_param.HasField("axis"):
        layer.softmax_param.axis = -1
    if kind == "Crop":
        # The engine would align one that has no block, which OpenCV does not.
        layer.crop_param.SetInParent()
    layer.type = ENGINE_TYPES.get(layer.type, layer.type)
    layers.append(layer)
    if kind == "Convolution":
        # OpenCV calls a convolution by its top.
        for name, bottom, top in zip(written_tops, layer.bottom, layer.top, strict=False):
            listed = net.add(name, kind, layers[-1])
            listed.bottoms, listed.tops = [bottom], [top]
    elif kind == "Silence":
        net.add(layer.name, kind, layers[-1]).tops = list(layer.bottom)
    elif layer.top and kind != "Input":
        listed_as = {"Axpy": "Eltwise", "ConvolutionDepthwise": "Convolution", "Resample": "Resize"}
        net.add(layer.name, listed_as.get(kind, kind), layers[-1])
    return str(layer.name)


def _first_step(layer: Message) -> Message | None:
    """Split a layer that OpenCV lists as two, and return the first. `layer` becomes the second."""
    settings = layer.batch_norm_param
    by_batch = settings.HasField("use_global_stats") and not settings.use_global_stats
    if layer.type == "BatchNorm" and by_batch and len(layer.bottom) == 1:
        name, settings.use_global_stats = f"{layer.name}/mvn", True
        first = pb.LayerParameter(name=name, type="MVN", bottom=layer.bottom, top=[name])
        first.mvn_param.eps, layer.bottom[0] = settings.eps, name
        return first
    if layer.type == "Axpy" and len(layer.bottom) == 3:
        name, (factors, x, y) = f"{layer.name}/scale", layer.bottom
        first = pb.LayerParameter(name=name, type="Scale", bottom=[x, factors], top=[name])
        first.scale_param.axis, layer.type, layer.bottom[:] = 0, "Eltwise", [name, y]
        return first
    return None


def _settings(message: Message, is_inside: bool = False) -> Iterator[tuple[str, Any]]:
    """The fields that are set in a layer's blocks, at any depth, with enums by name."""
    for known, value in message.ListFields():
        is_single = isinstance(value, int | float | str | bytes | AnyMessage)
        values = [value] if is_single else list(value)
        if known.message_type and (is_inside or known.name.endswith("_param")):
            yield from _settings(values[0], is_inside=True)
        elif is_inside:
            if known.enum_type:
                values = [known.enum_type.values_by_number[number].name for number in values]
            values = [int(each) if isinstance(each, bool) else each for each in values]
            yield known.name, tuple(values) if len(values) > 1 else values[0]


def _as_params(unknown: Sequence[UnknownField]) -> dict[str, Any]:
    by_name = defaultdict(list)
    for each in unknown:
        by_name[each.path[-1]].append(each.value)
    return {name: tuple(own) if len(own) > 1 else own[0] for name, own in by_name.items()}


def _ignored(origin: str, unknown: Sequence[UnknownField]) -> list[str]:
    lines = {".".join(each.path): each.line for each in reversed(unknown)}
    return [f"{origin}:{line}: {path} is unknown, and is ignored" for path, line in lines.items()]
