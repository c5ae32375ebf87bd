"""Nets with weights, on the reference device."""

import csv

import numpy as np

from recaffe.formats.caffe.prototxt import parse_net
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from tests.differential.generator import draw
from tests.support import references


def _trained_models():
    path = references.SHARED / "corpus" / "MANIFEST.tsv"
    rows = csv.DictReader(path.read_text().splitlines() if path.exists() else [], delimiter="\t")
    return [
        tuple(f"{row['repo'].replace('/', '+')}/{row[file]}" for file in ("partner", "path"))
        for row in rows
        if row["kind"] == "weights"
    ]


# Definitions and weights in the corpus. Without it, one case is left for its fixture to skip.
TRAINED = _trained_models() or [("absent", "absent")]


def load(definition, weights):
    net = Net(definition, pb.TEST, device="reference")
    net.load_weights(weights)
    return net


def with_weights(text, seed=0):
    """Positive statistics for BatchNorm, and normal weights elsewhere."""
    net = Net(parse_net(text), pb.TEST, device="reference")
    random = np.random.default_rng(seed)
    for wired in net.layers:
        for weight, is_learned in zip(wired.weights, wired.learned, strict=True):
            values = random.standard_normal(weight.shape) / 2
            weight.data[...] = values if is_learned else np.abs(values) + 0.5
    return net


def random_inputs(net, seed=0):
    random = np.random.default_rng(seed)
    return {name: random.random(net.blobs[name].shape, np.float32) for name in net.inputs}


def random_net(seed, recipes):
    sketch = draw(seed, recipes)
    net = Net(parse_net(sketch.text), pb.TEST, device="reference")
    for wired in net.layers:
        for blob, values in zip(wired.weights, sketch.weights.get(wired.name, ()), strict=True):
            blob.data[...] = values
    return net, sketch.inputs[0]
