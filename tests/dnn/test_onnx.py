"""`readNetFromONNX`, beside OpenCV 4's."""

import cv2
import numpy as np
import onnx.parser
import pytest

from recaffe import dnn
from recaffe.errors import FileError
from tests.dnn.side_by_side import as_buffer, random
from tests.support.numbers import assert_close

HEADER = '<ir_version: 8, opset_import: ["" : 13]>'


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("RECAFFE_DEVICE", "reference")

    def save(graph):
        onnx.save(onnx.parser.parse_model(HEADER + graph), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


def test_outputs_have_opencvs_names_order_and_values(saved):
    path = saved("""net (float[1, 2, 3, 4] x) => (float[1, 2, 3, 4] z, float[1, 2, 3, 4] a)
        <float[2, 2, 1, 1] w = {1, -2, 3, 4}> {
        c = Conv<kernel_shape=[1, 1]>(x, w)  z = Relu(c)  a = Tanh(z) }""")
    theirs, contents = cv2.dnn.readNetFromONNX(str(path)), as_buffer(path.read_bytes())
    names = theirs.getUnconnectedOutLayersNames()
    theirs.setInput(random(1, 2, 3, 4))
    for ours in (
        dnn.readNet(path),
        dnn.readNet("onnx", contents),
        dnn.readNetFromONNX(buffer=contents),
    ):
        assert isinstance(ours, dnn.Net)
        assert ours.getUnconnectedOutLayersNames() == names
        ours.setInput(random(1, 2, 3, 4), "x")
        assert_close(ours.forward(), theirs.forward())
        assert_close(np.array(ours.forward(names)), np.array(theirs.forward(names)))
    assert dnn.Model(path).predict(np.zeros((9, 9, 2), np.uint8))[0].shape == (1, 2, 3, 4)
    assert isinstance(dnn.TextDetectionModel_DB(ours), cv2.dnn.TextDetectionModel_DB)


def test_a_model_whose_layers_depend_on_its_size_takes_any(saved):
    path = saved("""net (float[1, 2, H, W] x) => (float[1, 2, H, W] y) <int64[1] k = {3}> {
        s = Shape(x)  w = Gather(s, k)  f = Cast<to=1>(w)  y = Mul(x, f) }""")
    net = dnn.readNetFromONNX(path)
    for width in (5, 3, 3):
        net.setInput(random(1, 2, 4, width))
        assert_close(net.forward("y"), width * random(1, 2, 4, width))


def test_what_only_opencv_can_read_goes_to_it(saved, caplog):
    net = dnn.readNetFromONNX(saved("net (float[1, 3] x) => (float[1, 3] y) { y = Atanh(x) }"))
    assert isinstance(net, cv2.dnn.Net)
    assert "OpenCV runs this model" in caplog.text
    with pytest.raises(FileError, match=r"missing\.onnx"):
        dnn.readNetFromONNX("missing.onnx")
