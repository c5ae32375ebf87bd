"""Real models from public projects. The Darknet ones are tested with their reader."""

import csv
import gc
import os
import re
import sys

import cv2
import numpy as np
import pytest

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.prototxt import read_net
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from tests.layers.forks.opencv import detections
from tests.support.numbers import assert_close
from tests.support.references import SHARED

# Set it to run every definition at its own size, which takes minutes.
FULL_SIZE = os.environ.get("RECAFFE_TEST_FULL_SIZE")
# Smaller inputs for the nets that take any, by a part of their names.
SMALLER = {
    "faster": (64, 80),
    "rfcn": (64, 80),
    "fcn8s": (32, 32),
    "smoke_test": (64, 64),
}


def files(kind):
    """Each file's path, and its definition's. Without a corpus, one case that the fixture stops."""
    manifest = SHARED / "corpus/MANIFEST.tsv"
    if not manifest.exists():
        return [(None, None)]
    rows = csv.DictReader(manifest.read_text().splitlines(), delimiter="\t")
    return [
        pytest.param(f"{folder}/{row['path']}", f"{folder}/{row['partner']}", id=row["path"])
        for row in rows
        for folder in [row["repo"].replace("/", "+")]
        if row["kind"] == kind and not row["path"].endswith(".weights")
    ]


@pytest.fixture(autouse=True)
def _free_large_nets():
    yield
    gc.collect()


def compare_with_opencv(net, model, weights, image):
    blob = net.blobs[net.inputs[0]]
    count, channels, height, width = blob.shape
    pixels = cv2.resize(image, (width, height)).transpose(2, 0, 1)[:channels]
    blob.data[...] = x = np.repeat(np.float32(pixels)[None], count, 0)
    net.forward()
    # OpenCV has another name for YOLO's Upsample.
    text = re.sub(
        rb'"Upsample"([^{]*)upsample_param\s*{\s*scale',
        rb'"Resize"\1resize_param { interpolation: nearest zoom_factor',
        model.read_bytes(),
    )
    peer = cv2.dnn.readNetFromCaffe(np.frombuffer(text, np.uint8), np.fromfile(weights, np.uint8))
    peer.setInput(np.ascontiguousarray(x))
    for wired in net.layers:
        if wired.tops[0].name in net.outputs and wired.tops[0].name not in wired.definition.bottom:
            found, expected = wired.tops[0].data, peer.forward(wired.name)
            if wired.definition.type == "DetectionOutput":
                found, expected = detections(found), detections(expected)
            assert expected.any()
            assert_close(found, expected.reshape(found.shape), 1e-4, wired.name)
            yield wired.name


@pytest.mark.parametrize(("weights", "model"), files("weights"))
def test_trained_models_give_opencvs_outputs(corpus, device, weights, model):
    net = Net(corpus / model, pb.TEST)
    net.load_weights(corpus / weights)
    image = cv2.imread(str(corpus / "BVLC+caffe/examples/images/fish-bike.jpg"))
    # Only this one was trained on whole grey levels.
    image = image if "yuface" in model else image / 255
    assert len(list(compare_with_opencv(net, corpus / model, corpus / weights, image))) == len(
        net.outputs
    )


@pytest.mark.parametrize(("model", "_"), files("deploy"))
def test_deploy_files_run(corpus, monkeypatch, model, _):
    monkeypatch.setenv("RECAFFE_DEVICE", "cpu")
    definition = read_net(corpus / model)
    if any(layer.python_param.module == "pyloss" for layer in definition.layer):
        # Another test imports a stand-in of that name.
        monkeypatch.delitem(sys.modules, "pyloss", raising=False)
        with pytest.raises(DefinitionError, match="there is no module 'pyloss'"):
            Net(definition, pb.TEST)
        return
    net = Net(definition, pb.TEST, origin=corpus / model)
    # With the variance of 0 that it starts with, each BatchNorm would multiply by 316.
    for wired in net.layers:
        if wired.definition.type == "BatchNorm":
            wired.weights[1].data[...] = wired.weights[2].data[...] = 1
    data = net.blobs[net.inputs[0]]
    if not FULL_SIZE:
        size = next((size for name, size in SMALLER.items() if name in model), data.shape[2:])
        data.reshape(1, data.shape[1], *size)
    data.data[...] = np.random.default_rng(0).random(data.shape, np.float32)
    if "im_info" in net.inputs:
        net.blobs["im_info"].data[...] = *data.shape[2:], 1
    net.forward()
    net.raise_faults()
    for name in net.outputs:
        assert np.isfinite(net.blobs[name].data).all(), name
