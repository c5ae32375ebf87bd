"""Definitions and trained models from public projects."""

import csv
from pathlib import Path

import h5py
import numpy as np
import pytest

from recaffe.formats.caffe.blobs import write_blob
from recaffe.formats.caffe.prototxt import read_net, read_solver
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from recaffe.solver.solver import Solver
from tests.support import references
from tests.support.datasets import noise, picture, write_database
from tests.support.numbers import assert_close


def _manifest():
    path = references.SHARED / "corpus" / "MANIFEST.tsv"
    lines = path.read_text().splitlines() if path.exists() else []
    rows = csv.DictReader(lines, delimiter="\t")
    return {(row["repo"].replace("/", "+"), row["path"]): row for row in rows}


MANIFEST = _manifest()
# BVLC's schema reads these, but BVLC Caffe cannot build them.
NOT_FOR_CAFFE = {
    "presets/squeezenet.prototxt",  # Only for drawing: its Data layer has no source.
    "presets/squeezenet_v11.prototxt",
    "models/SE-ResNet-50.prototxt",  # Axpy
    "voc-fcn8s/train.prototxt",  # Its project's own Python layer
    "models/intel_optimized_models/VNet/test_noPooling_ResNet_cinque.prototxt",  # 5-D PReLU
}
# Without the corpus there is still one case, which its fixture skips or fails.
DEFINITIONS = [
    f"{repo}/{path}"
    for (repo, path), row in MANIFEST.items()
    if row["kind"] in ("deploy", "train")
    and row["bvlc_parses"] == "yes"
    and path not in NOT_FOR_CAFFE
] or [None]
SOLVERS = [
    path
    for (repo, path), row in MANIFEST.items()
    # A notebook writes that solver's nets.
    if (repo, row["kind"]) == ("BVLC+caffe", "solver") and "lenet_auto" not in path
] or [None]
MODELS = [
    (repo, path, row["partner"])
    for (repo, path), row in MANIFEST.items()
    if row["kind"] == "weights" and MANIFEST[repo, row["partner"]]["bvlc_parses"] == "yes"
] or [(None,) * 3]

PYLOSS = """
import caffe

class EuclideanLossLayer(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1)
"""


def _make_stand_ins(layer):
    """Write, under the working directory, the files that a layer names."""

    def fresh(name):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        return not Path(name).exists()

    def sample_shape(name):
        sets = {"siamese": (2, 28, 28), "mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
        return next((shape for key, shape in sets.items() if key in name), (3, 256, 256))

    if (mean := layer.transform_param.mean_file) and fresh(mean):
        write_blob(mean, noise(1, *sample_shape(mean)), legacy=True)
    if (source := layer.data_param.source) and fresh(source):
        write_database(Path(source), noise(2, *sample_shape(source)))
    if (source := layer.hdf5_data_param.source) and fresh(source):
        with h5py.File("rows.h5", "w") as file:
            file["data"], file["label"] = np.ones((10, 4)), np.ones(10)
        Path(source).write_text("rows.h5\n")
    if (source := layer.image_data_param.source) and fresh(source):
        picture().save("image.jpg")
        Path(source).write_text("image.jpg 0\n")
    if (source := layer.window_data_param.source) and fresh(source):
        picture().save("image.jpg")
        Path(source).write_text("# 0\nimage.jpg\n3 24 32\n2\n1 0.9 2 2 20 20\n1 0.1 0 0 9 9\n")
    if layer.python_param.module:
        Path(f"{layer.python_param.module}.py").write_text(PYLOSS)


def _quick_copy(path):
    """A definition with small batches and no weight fillers. Its stand-in files are written."""
    definition = read_net(path)
    for layer in definition.layer:
        _make_stand_ins(layer)
        # Real Caffe takes seconds to draw the weights of a large net, and to fetch its batches.
        for settings in ("convolution_param", "inner_product_param"):
            if layer.HasField(settings):
                getattr(layer, settings).ClearField("weight_filler")
        for settings in ("data_param", "image_data_param", "window_data_param"):
            if layer.HasField(settings):
                getattr(layer, settings).batch_size = 4
        if layer.HasField("data_param"):
            layer.data_param.backend = pb.DataParameter.LMDB
    return definition


@pytest.mark.parametrize("path", DEFINITIONS)
def test_every_bvlc_definition_builds_with_caffes_shapes(
    corpus, oracle, tmp_path, monkeypatch, path
):
    def shapes(path, phase, stages):
        net = caffe.Net(path, phase, stages=stages)  # noqa: F821
        blobs = [(name, tuple(blob.shape)) for name, blob in net.blobs.items()]
        weights = [tuple(blob.shape) for layer in net.layers for blob in layer.blobs]
        return blobs, weights, sorted(net.outputs)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    definition = _quick_copy(corpus / path)
    Path("quick.prototxt").write_text(str(definition))

    stages = ["test-on-test"] if "autoencoder" in path else []
    phases = {rule.phase for layer in definition.layer for rule in layer.include} or {pb.TEST}
    for phase in phases:
        original = Net(corpus / path, phase, stages=stages, device="reference")
        assert original.outputs or original.losses
        if any(layer.type == "Python" for layer in definition.layer):
            continue
        net = Net("quick.prototxt", phase, stages=stages, device="reference")
        blobs = [(name, blob.shape) for name, blob in net.blobs.items()]
        weights = [blob.shape for wired in net.layers for blob in wired.weights]
        assert (blobs, weights, net.outputs) == oracle.call(shapes, "quick.prototxt", phase, stages)


@pytest.mark.parametrize("path", SOLVERS)
def test_every_bvlc_solver_builds(corpus, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    settings = read_solver(corpus / "BVLC+caffe" / path)
    for name in filter(None, (settings.net, settings.train_net, *settings.test_net)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(str(_quick_copy(corpus / "BVLC+caffe" / name)))
    for layer in settings.net_param.layer:
        _make_stand_ins(layer)
    solver = Solver(corpus / "BVLC+caffe" / path, device="reference")
    assert solver.net.losses
    assert len(solver.test_nets) == len(settings.test_iter)


def _readable_by_caffe(weights, folder):
    """NVCaffe keeps half-precision values in a field that BVLC Caffe does not have."""
    stored = pb.NetParameter.FromString(weights.read_bytes())
    raw = [blob for layer in stored.layer for blob in layer.blobs if blob.raw_data]
    for blob in raw:
        blob.data[:] = np.frombuffer(blob.raw_data, "<f2").tolist()
    (folder / "weights").write_bytes(stored.SerializeToString())
    return folder / "weights" if raw else weights


@pytest.mark.parametrize(("repo", "weights", "definition"), MODELS)
def test_trained_models_give_caffes_outputs(
    corpus, oracle, device, tmp_path, repo, weights, definition
):
    def forward(definition, weights, inputs):
        net = caffe.Net(definition, caffe.TEST, weights=weights)  # noqa: F821
        net.forward(**inputs)
        return net.outputs, {name: blob.data for name, blob in net.blobs.items()}

    definition, weights = corpus / repo / definition, corpus / repo / weights
    net = Net(definition, pb.TEST)
    net.load_weights(weights)
    inputs = {name: noise(*net.blobs[name].shape) / np.float32(255) for name in net.inputs}
    for name, values in inputs.items():
        net.blobs[name].data[...] = values
    net.forward()
    outputs, expected = oracle.call(
        forward, definition, _readable_by_caffe(weights, tmp_path), inputs
    )
    assert net.outputs == sorted(outputs)
    for name in [*outputs, *expected]:
        assert_close(net.blobs[name].data, expected[name], 1e-4, name)
