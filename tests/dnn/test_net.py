"""A net's methods, layers that scripts register, and standing in for `cv2.dnn`."""

import gc
import pickle
import sys
import weakref

import cv2
import numpy as np
import pytest

from recaffe import dnn
from recaffe.dnn import opencv
from recaffe.errors import FileError, ShapeError, UsageError
from tests.dnn.side_by_side import as_buffer, assert_same, both, caffemodel, layer, random
from tests.support import devices
from tests.support.numbers import assert_close

NATIVE = cv2.dnn
X = {"x": random(1, 3, 6, 8)}
CONV = layer("Convolution", "x", "convolution_param { num_output: 4 kernel_size: 3 pad: 3 }", "c")
WEIGHTS = {"c_layer": [(4, 3, 3, 3), (4,)]}
FORK = (
    CONV
    + layer("ReLU", "c", tops="c").replace("c_layer", "relu")
    + layer("Slice", "c", "slice_param { slice_point: 2 }", "a b")
)
HED = CONV + layer("Crop", "c x")


class CentreCrop:
    """It works out its offsets when asked for shapes, as the scripts for HED do."""

    def __init__(self, params, blobs):
        pass

    def getMemoryShapes(self, inputs):
        (batch, channels, *whole), (_, _, *kept) = inputs
        self.parts = [slice((n - k) // 2, (n + k) // 2) for n, k in zip(whole, kept, strict=True)]
        return [[batch, channels, *kept]]

    def forward(self, inputs):
        return [inputs[0][:, :, self.parts[0], self.parts[1]]]


@pytest.fixture(autouse=True)
def on_reference(monkeypatch):
    monkeypatch.setenv("RECAFFE_DEVICE", "reference")


@pytest.fixture
def installed(monkeypatch):
    """`dnn.install()`, undone afterwards."""
    for name in ("dnn", *(name for name in vars(cv2) if name.startswith("dnn_"))):
        monkeypatch.setattr(cv2, name, getattr(cv2, name))
    monkeypatch.setitem(sys.modules, "cv2.dnn", NATIVE)
    dnn.install()
    yield
    opencv.replaced.clear()


def read(text, weights=None, module=dnn):
    files = as_buffer('input: "x"' + text), as_buffer(caffemodel(weights or {}))
    return module.readNetFromCaffe(*files)


def test_a_class_registered_even_after_reading_is_used_at_every_size(installed):
    ours, theirs = (read(HED, WEIGHTS, module) for module in (cv2.dnn, NATIVE))
    assert isinstance(ours, dnn.Net)
    cv2.dnn_registerLayer("Crop", CentreCrop)
    try:
        for size in ((6, 8), (9, 4), (6, 8)):
            for net in (ours, theirs):
                net.setInput(random(1, 3, *size))
            assert_close(ours.forward(), theirs.forward())
    finally:
        cv2.dnn_unregisterLayer("Crop")
    from_corner = read(HED, WEIGHTS)
    from_corner.setInput(random(1, 3, 6, 8))
    assert_close(from_corner.forward()[..., 2:, 2:], ours.forward()[..., :-2, :-2])


def test_a_registered_class_gets_opencvs_arguments(installed):
    seen = []

    class Halves:
        def __init__(self, params, blobs):
            seen.append((params, [blob.ravel().tolist() for blob in blobs]))

        def getMemoryShapes(self, inputs):
            return [inputs[0], inputs[0]]

        def forward(self, inputs):
            return [inputs[0] / 2, -inputs[0] / 2]

    settings = """halves_param { share: 0.5 mode: EVEN }
        pooling_param { pool: AVE global_pooling: true } eltwise_param { coeff: [1, 2] }"""
    cv2.dnn_registerLayer("Halves", Halves)
    try:
        text = layer("Halves", "x", settings, "y z") + layer(
            "Eltwise", "y z", "eltwise_param { operation: MAX }", "m"
        )
        nets = [read(text, {"y_layer": [(2, 2)]}, module) for module in (dnn, NATIVE)]
        for net in nets:
            net.setInput(X["x"])
        assert_same(*nets)
    finally:
        cv2.dnn_unregisterLayer("Halves")
    (params, blobs), (their_params, their_blobs) = seen
    assert blobs == their_blobs
    assert len(params) == 5
    assert params == {name: their_params[name] for name in params}


def test_a_registered_class_must_keep_its_word():
    class Liar(CentreCrop):
        def forward(self, inputs):
            return [inputs[0]]

    dnn.registerLayer("Crop", Liar)
    try:
        with pytest.raises(ShapeError, match=r"'y_layer'.*forward gave \[\(1, 4, 10, 12\)\]"):
            both(HED, X, WEIGHTS)[0].forward()
    finally:
        dnn.unregisterLayer("Crop")


def test_what_opencv_has_and_recaffe_lacks_stays(installed):
    from cv2 import dnn as imported

    assert imported is cv2.dnn is dnn
    assert cv2.dnn_DetectionModel is dnn.DetectionModel
    assert cv2.dnn.readNetFromTensorflow is NATIVE.readNetFromTensorflow
    assert isinstance(cv2.dnn_Model(read(layer("ReLU"), module=NATIVE)), NATIVE.Model)
    assert cv2.dnn_Net().empty()
    with pytest.raises(cv2.error, match=r"frozen\.pb"):
        cv2.dnn.readNet("frozen.pb")
    with pytest.raises(AttributeError, match="has no 'readNetFromNowhere'"):
        cv2.dnn.readNetFromNowhere  # noqa: B018


def test_without_opencv_other_formats_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2.dnn", None)
    with pytest.raises(UsageError, match="Install OpenCV for other formats"):
        dnn.readNet("frozen.pb")


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda: dnn.readNetFromCaffe("missing.prototxt"), FileError),
        (lambda: dnn.DetectionModel("missing.cfg"), FileError),
        (lambda: dnn.blobFromImage(None), UsageError),
        (lambda: dnn.NMSBoxes([], [1], 0, 0), UsageError),
        (lambda: read(CONV).setInput(None), UsageError),
        (lambda: read(CONV).getLayer(7), UsageError),
        (lambda: dnn.Net().forward(), UsageError),
    ],
)
def test_an_error_is_both_ours_and_opencvs(mistake, kind):
    with pytest.raises(cv2.error) as caught:
        mistake()
    assert isinstance(caught.value, kind)
    assert caught.value.msg == str(pickle.loads(pickle.dumps(caught.value)))


def test_a_net_without_weights_does_not_run_until_it_has_them():
    net = read(CONV + layer("PReLU", "c"), WEIGHTS)
    net.setInput(X["x"])
    with pytest.raises(UsageError, match=r"'y_layer'.*it needs weights, and .* has none for it"):
        net.forward()
    net.setParam("y_layer", 0, np.zeros(3))
    with pytest.raises(ShapeError, match=r"its weights are \[\(3,\)\], but .* needs \[\(4,\)\]"):
        net.forward()
    net.getLayer("y_layer").blobs = [np.zeros(4)]
    assert net.forward().min() == 0


def test_every_overload_of_reading_and_forward_is_opencvs(tmp_path):
    text, weights = as_buffer('input: "x"' + FORK), as_buffer(caffemodel(WEIGHTS))
    paths = tmp_path / "net.prototxt", tmp_path / "weights.bin"
    for path, contents in zip(paths, (text, weights), strict=True):
        path.write_bytes(contents)
    readers = [
        lambda m: m.readNet("Caffe", weights, text),
        lambda m: m.readNet(framework="caffe", bufferModel=weights, bufferConfig=text),
        lambda m: m.readNet(*paths),
        lambda m: m.readNet(config=paths[0], model=paths[1]),
        lambda m: m.readNetFromCaffe(bufferProto=text, bufferModel=weights),
    ]
    for reader in readers:
        ours, theirs = (reader(module) for module in (dnn, NATIVE))
        assert_close(ours.getParam(layerName="c"), theirs.getParam(layerName="c"))
    calls = [
        lambda net: net.forward(outputName="c"),
        lambda net: net.forward(""),
        lambda net: net.forward(None, "a_layer"),
        lambda net: net.forward(outputBlobs=[], outputName="a_layer"),
        lambda net: net.forward(("relu", "relu")),
        lambda net: net.forward(outBlobNames=["a_layer"]),
        lambda net: net.forwardAndRetrieve(["a_layer"]),
    ]
    for call in calls:
        for net in (ours, theirs):
            net.setInput(X["x"])
        actual, expected = call(ours), call(theirs)
        assert type(actual) is type(expected)
        assert_close(np.array(actual), np.array(expected))


def test_shapes_and_counts_are_opencvs():
    ours, theirs = both(FORK, X, WEIGHTS)
    shape = (2, 3, 7, 5)
    np.testing.assert_equal(ours.getLayersShapes(shape), theirs.getLayersShapes(shape))
    assert ours.getFLOPS(1, [shape]) == theirs.getFLOPS(1, [shape])
    assert ours.getFLOPS(layerId=2, netInputShape=shape) == theirs.getFLOPS(2, shape)
    assert ours.getMemoryConsumption(shape) == theirs.getMemoryConsumption(shape)
    assert ours.getLayersCount("ReLU") == theirs.getLayersCount("ReLU")
    assert_same(ours, theirs)
    ours.setInputsNames(["picture"])
    ours.setInput(-X["x"], "picture")
    assert "relu" in ours.dump()


def test_the_profile_credits_the_layers_that_did_the_work(monkeypatch):
    monkeypatch.setenv("RECAFFE_DEVICE", "cpu")
    net = read(CONV + layer("ReLU", "c", tops="r") + layer("Crop", "r x"), WEIGHTS)
    assert net.getPerfProfile()[0] == 0
    dnn.registerLayer("Crop", CentreCrop)
    try:
        net.setInput(X["x"])
        net.forward()
    finally:
        dnn.unregisterLayer("Crop")
    total, times = net.getPerfProfile()
    # The ReLU is fused into the convolution, and the Crop runs on the host.
    assert (times > 0).tolist() == [True, False, True]
    assert times.sum() == pytest.approx(total)


def test_an_fp16_target_computes_in_fp16(monkeypatch, request):
    devices.open_or_skip("opencl:0", request.config)
    monkeypatch.setattr("recaffe.backends.gpu_names", lambda: ["opencl:0"])
    assert dnn.DNN_TARGET_OPENCL_FP16 in dnn.getAvailableTargets(dnn.DNN_BACKEND_OPENCV)
    ours, theirs = both(CONV, X, WEIGHTS)
    expected = theirs.forward()
    assert_close(ours.forward(), expected, 1e-5)
    ours.setPreferableTarget(dnn.DNN_TARGET_OPENCL_FP16)
    assert_close(ours.forward(), expected, 3e-3)
    assert np.abs(ours.forward() - expected).max() > 1e-4


def test_a_dropped_net_is_freed_at_once():
    net = read(layer("ReLU"))
    watched = weakref.ref(net)
    gc.disable()
    try:
        del net
        assert watched() is None
    finally:
        gc.enable()
