"""Darknet's files, as OpenCV's importer lists them."""

from __future__ import annotations

import os

from recaffe.dnn.importers.base import Imported
from recaffe.dnn.layers.region import Region
from recaffe.dnn.weights import Weights
from recaffe.formats.darknet.reader import read_model
from recaffe.formats.files import PathLike

# OpenCV's types, by how its names begin, where they are not those of our layers.
_TYPES = {"bn": "BatchNorm", "identity": "Identity", "upsample": "Resize", "adjust_crop": "Scale"}


def import_darknet(path: PathLike, weights_path: PathLike | None) -> Imported:
    file = read_model(os.fspath(path), as_opencv=True)
    net = Imported(file, Weights(os.fspath(weights_path or "")))
    for stored in file.read_weights(weights_path) if weights_path else ():
        net.weights.take(stored.name, stored)
    heads = {output.blob: output for output in file.darknet.outputs}
    by_name = {layer.name: layer for layer in file.definition.layer[1:]}
    for name in (name for name in by_name if "/" not in name):
        # Of a pooling that takes several layers, this one has the window.
        definition = by_name.get(f"{name}/padded", by_name[name])
        layer = net.add(name, _TYPES.get(name.rpartition("_")[0], definition.type), definition)
        layer.tops = [name]
        if layer.type == "BatchNorm":
            layer.slots = [(part, i) for part in (f"{name}/statistics", name) for i in (0, 1)]
        if output := heads.get(name):
            layer = net.add(output.name, "Region", definition)
            layer.bottoms = [name, "data"] if output.section.kind == "yolo" else [name]
            layer.region, layer.slots = Region(output), ()
    return net
