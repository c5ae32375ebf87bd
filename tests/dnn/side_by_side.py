"""Small Caffe models, read by `recaffe.dnn` and by OpenCV 4."""

import cv2
import numpy as np

from recaffe import dnn
from recaffe.formats.caffe.schema import bvlc
from tests.support.layers import layer_text
from tests.support.numbers import assert_close


def as_buffer(contents):
    return np.frombuffer(contents.encode() if isinstance(contents, str) else contents, np.uint8)


def layer(kind, bottoms="x", settings="", tops="y"):
    return layer_text(kind, bottoms.split(), tops.split(), settings, f"{tops.split()[0]}_layer")


def random(*shape, seed=0, low=-2, high=2):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype(np.float32)


def caffemodel(weights, kind=""):
    """`weights` has arrays, or the shapes of random positive ones, by the name of a layer."""
    stored = bvlc.NetParameter()
    for name, arrays in weights.items():
        blobs = stored.layer.add(name=name, type=kind).blobs
        for seed, array in enumerate(arrays):
            if isinstance(array, tuple):
                array = random(*array, seed=seed, low=0.1, high=1)
            blobs.add(data=array.ravel(), shape={"dim": array.shape})
    return stored.SerializeToString()


def both(text, inputs, weights=None):
    """Our net and OpenCV's, with inputs set. The text gets no shapes, as OpenCV needs none."""
    text = "".join(f'input: "{name}"\n' for name in inputs) + text
    files = as_buffer(text), as_buffer(caffemodel(weights or {}))
    nets = [module.readNetFromCaffe(*files) for module in (dnn, cv2.dnn)]
    for net in nets:
        for name, values in inputs.items():
            net.setInput(values, name)
    return nets


def assert_same(ours, theirs, tolerance=2e-5):
    """Their lists of layers, and the results of those that nothing reads."""
    assert ours.getLayerNames() == theirs.getLayerNames()
    names = theirs.getUnconnectedOutLayersNames()
    assert ours.getUnconnectedOutLayersNames() == names
    for own, wanted in zip(*(net.forwardAndRetrieve(names) for net in (ours, theirs)), strict=True):
        for actual, expected in zip(own, wanted, strict=False):
            assert actual.shape == expected.shape
            assert expected.any()
            assert_close(actual, expected, tolerance)
