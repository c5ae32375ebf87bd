"""ONNX files, whose outputs are layers of the same names, as in OpenCV."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from recaffe.dnn.importers.base import Imported, Names
from recaffe.dnn.layer import Layer
from recaffe.dnn.weights import Weights
from recaffe.formats.caffe.schema import pb
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ModelFile
from recaffe.graph.ops import Shape


@dataclass(kw_only=True)
class OnnxImport(Imported):
    # What can convert the model again, if its layers depend on an input's size.
    source: ModelFile | None
    output_names: Sequence[str]
    has_vectors = True

    def outputs(self) -> list[Layer]:
        return sorted(self.layers[-len(self.output_names) :], key=lambda layer: layer.name)

    def for_shapes(self, shapes: Mapping[str, Shape]) -> Imported:
        if self.source is None or self.suits(shapes):
            return self
        return _listed(self.source.for_shapes(shapes), self.output_names)


def import_onnx(path: PathLike, weights_path: PathLike | None = None) -> Imported:
    # These need the onnx package.
    from recaffe.formats.onnx.reader import from_model
    from recaffe.formats.onnx.source import read_onnx

    model = read_onnx(path)
    return _listed(from_model(model, os.fspath(path)), [each.name for each in model.graph.output])


def _listed(read: ModelFile, output_names: Sequence[str]) -> Imported:
    definition = pb.NetParameter(name=read.definition.name, layer=read.definition.layer)
    file = ModelFile(read.origin, definition, fixed_sizes=read.fixed_sizes)
    source = read if read.fixed_sizes else None
    net = OnnxImport(file, Weights(read.origin), source=source, output_names=output_names)
    for stored in read.own_weights or ():
        net.weights.take(stored.name, stored)
    names = Names()
    for layer in definition.layer:
        names.undo_in_place(layer)
        if layer.top and layer.type != "Input":
            net.add(f"onnx_node!{layer.name}", layer.type, layer)
    for name in output_names:
        blobs = [names.blob(name)]
        net.layers.append(Layer(name, "Identity", bottoms=blobs, tops=blobs, slots=()))
    return net
