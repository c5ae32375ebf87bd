"""Blobs shared with other libraries."""

import gc

import numpy as np
import pytest

import caffe
from tests.support import pycaffe as p
from tests.support.numbers import assert_close


@pytest.fixture(
    params=[
        "reference numpy",
        "emulated numpy",
        pytest.param("real cupy", marks=pytest.mark.gpu),
        pytest.param("real torch", marks=pytest.mark.gpu),
    ]
)
def library(request, monkeypatch):
    device, name = request.param.split()
    if device != "reference":
        device = request.getfixturevalue(device).name
    monkeypatch.setenv("RECAFFE_DEVICE", device)
    return pytest.importorskip(name)


@pytest.fixture
def net(library, tmp_path):
    layers = p.given("data", 2, 3, 4, 5), p.conv("conv", "data", 8, 1), p.fc("out", "conv")
    return p.build(tmp_path, "force_backward: true\n", *layers, phase=caffe.TEST)


def on_host(tensor):
    return np.array(tensor.tolist(), np.float32)


def expected_conv(net, value):
    weights, bias = (blob.data.copy() for blob in net.params["conv"])
    return np.broadcast_to((value * weights.sum((1, 2, 3)) + bias)[:, None, None], (2, 8, 4, 5))


def test_passes_and_tensors_see_each_others_writes(library, net):
    data, conv = (library.from_dlpack(net.blobs[name]) for name in ("data", "conv"))
    for value in (1, 2, 3):
        data[...] = value
        net.forward()
        assert_close(on_host(conv), expected_conv(net, value))
    assert (net.blobs["data"].data == 3).all()


def test_a_write_outlives_its_tensor(library, net):
    net.forward(data=np.ones((2, 3, 4, 5)))
    library.from_dlpack(net.blobs["data"])[...] = 2
    net.forward()
    assert_close(net.blobs["conv"].data, expected_conv(net, 2))


def test_looking_through_numpy_undoes_no_write(library, net):
    data = library.from_dlpack(net.blobs["data"])
    assert not net.blobs["data"].data.any()
    data[...] = 2
    net.forward()
    assert_close(net.blobs["conv"].data, expected_conv(net, 2))
    net.forward(data=np.full((2, 3, 4, 5), 5))
    assert (on_host(data) == 5).all()


def test_shared_weights_are_prepared_again(library, net):
    net.forward(data=np.ones((2, 3, 4, 5)))
    weights, bias = (library.from_dlpack(blob) for blob in net.params["conv"])
    bias[...] = 0
    for value in (1, 2, 3):
        weights[...] = value
        net.forward()
        assert (net.blobs["conv"].data == 3 * value).all()
    assert (net.params["conv"][0].data == 3).all()


def test_diffs_are_shared(library, net):
    net.forward(data=p.noise((2, 3, 4, 5)))
    top, bottom = (library.from_dlpack(net.blobs[name].dlpack_diff) for name in ("out", "conv"))
    top[...] = 1
    net.backward()
    assert_close(on_host(bottom)[0].reshape(-1), net.params["out"][0].data.sum(0))


def test_a_tensor_outlives_its_net(library, tmp_path):
    net = p.build(tmp_path, p.given("data", 300))
    net.blobs["data"].data[...] = 4
    tensor = library.from_dlpack(net.blobs["data"])
    del net
    gc.collect()
    other = p.build(tmp_path, p.given("data", 300))
    library.from_dlpack(other.blobs["data"])[...] = 9
    assert (on_host(tensor) == 4).all()
