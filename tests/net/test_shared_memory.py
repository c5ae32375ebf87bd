"""Caffe's memory as scripts see it: blobs that share it, bare addresses, and reshaping."""

import ctypes

import numpy as np
import pytest

import caffe
from tests.support.numbers import assert_close
from tests.support.pycaffe import build, fc, given, in_place, layer, noise, write

# Each makes `view` on the memory of `c`.
SHARING = {
    "Flatten": layer("Flatten", "view", "c"),
    "Reshape": layer("Reshape", "view", "c", None, "reshape_param { shape { dim: -1 } }"),
    "Concat": layer("Concat", "view", "c"),
    "Slice": layer("Slice", "view", "c"),
    "Split": layer("Split", "split", "c", "view spare") + layer("Silence", "quiet", "spare", ""),
}


def branches(kind):
    """`before` sees the blob as it was made, `between` after one edit and `after` after both."""
    return (
        "force_backward: true\n" + given("x", 2, 3) + fc("c", "x", 4),
        layer("Power", "before", "c") + SHARING[kind],
        in_place(
            "Scale", "twice", "view", "scale_param { axis: 0 num_axes: 0 filler { value: 2 } }"
        ),
        layer("Power", "between", "c") + in_place("ReLU", "relu", "view"),
        fc("after", "c"),
    )


def passes(net, x):
    net.blobs["x"].data[...] = x
    found = {name: array.copy() for name, array in net.forward().items()}
    for name in net.outputs:
        net.blobs[name].diff[...] = np.arange(net.blobs[name].count).reshape(found[name].shape)
    net.backward()
    weights = net.params["after"][0]
    return found | {"dx": net.blobs["x"].diff.copy(), "dw": weights.diff.copy()}


@pytest.mark.parametrize("kind", SHARING)
def test_a_layer_in_place_reaches_the_later_readers_of_shared_memory(tmp_path, device, kind):
    net = build(tmp_path, *branches(kind))
    found = net.forward(x=noise((2, 3)))
    c, (weights, bias) = found["before"], net.params["after"]
    assert c.min() < 0
    assert_close(found["between"], 2 * c, 1e-6)
    assert_close(found["after"], np.maximum(2 * c, 0) @ weights.data.T + bias.data, 1e-5)
    assert_close(net.blobs["c"].data, np.maximum(2 * c, 0), 1e-6)


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("kind", SHARING)
def test_shared_memory_trains_as_in_caffe(tmp_path, oracle, kind, by_layer):
    def in_caffe(folder, x):
        net = caffe.Net(folder + "/net.prototxt", caffe.TRAIN, weights=folder + "/weights")
        found = {name: array.copy() for name, array in net.forward(x=x).items()}
        for name in net.outputs:
            net.blobs[name].diff[...] = np.arange(net.blobs[name].count).reshape(found[name].shape)
        net.backward()
        return dict(found, dx=net.blobs["x"].diff.copy(), dw=net.params["after"][0].diff.copy())

    net, x = build(tmp_path, *branches(kind), phase=caffe.TRAIN), noise((2, 3))
    net.save(tmp_path / "weights")
    if by_layer:
        net.before_forward(lambda index: None)
    found = passes(net, x)
    for name, expected in oracle.call(in_caffe, tmp_path, x).items():
        assert_close(found[name], expected, 1e-5, name)


@pytest.mark.parametrize("host", ["reference", "cpu"])
def test_an_address_taken_once_feeds_every_pass(tmp_path, host):
    double = layer("Power", "y", "x", None, "power_param { scale: 2 }")
    net = build(tmp_path, "force_backward: true\n", given("x", 4), double, device=host)
    addresses = net.blobs["x"].data.ctypes.data, net.blobs["y"].diff.ctypes.data
    for seed in range(3):
        frame = noise(4, seed)
        for address in addresses:
            ctypes.memmove(address, frame.ctypes.data, frame.nbytes)
        assert np.array_equal(net.forward()["y"], 2 * frame)
        assert np.array_equal(net.backward()["x"], 2 * frame)


def test_a_fused_blob_keeps_its_leading_values_when_it_shrinks(tmp_path, device):
    shift = "power_param { shift: 1 }"
    steps = layer("Power", "a", "x", None, shift), layer("Power", "b", "a", None, shift)
    net, x = build(tmp_path, given("x", 2, 3), *steps), noise((2, 3))
    net.forward(x=x)
    net.blobs["x"].reshape(1, 3)
    net.reshape()
    net.blobs["x"].data[...] = 7
    assert np.array_equal(net.blobs["a"].data, x[:1] + 1)
    assert np.array_equal(net.forward()["b"], [[9, 9, 9]])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("BatchNorm", ""),
        ("Scale", "scale_param { bias_term: true bias_filler { value: -0.5 } }"),
        ("Bias", "bias_param { filler { value: 0.5 } }"),
    ],
)
def test_a_layer_in_place_after_a_relu_leaves_its_gradient_true(
    tmp_path, device, oracle, kind, settings
):
    def gradients(path, x, g):
        net = caffe.Net(str(path), caffe.TRAIN)
        y = net.forward(x=x)["y"].copy()
        net.backward(y=g)
        return y, {name: blob.diff.copy() for name, blob in net.blobs.items()}

    start, x, g = "force_backward: true\n" + given("x", 6, 4), noise((6, 4)), noise((6, 4), 1)
    chain = layer("Power", "y", "x") + in_place("ReLU", "relu", "y")
    chain = write(tmp_path, start, chain, in_place(kind, "last", "y", settings), name="chain")
    apart = layer("ReLU", "relu", "x") + layer(kind, "y", "relu", None, settings)
    y, true = oracle.call(gradients, write(tmp_path, start, apart, name="apart"), x, g)

    ours, theirs = gradients(chain, x, g), oracle.call(gradients, chain, x, g)
    assert_close(ours[0], y, 1e-5)
    assert_close(ours[1]["x"], true["x"], 1e-5)
    # Caffe's ReLU takes the last layer's output for its own.
    assert ((y > 0) != (x > 0)).any()
    assert_close(theirs[0], y, 1e-5)
    assert_close(theirs[1]["x"], true["relu"] * (y > 0), 1e-5)


def test_a_parameters_top_is_its_weight_as_in_caffe(tmp_path, device, oracle):
    def train(path):
        solver = caffe.SGDSolver(str(path))
        solver.net.params["p"][0].data[...] = [1, 2, 3]
        solver.step(2)
        return [blob.data.copy() for blob in (solver.net.blobs["p"], solver.net.params["p"][0])]

    weight = layer("Parameter", "p", "", None, "parameter_param { shape { dim: 3 } }")
    loss = layer("Reduction", "loss", "p", None, "loss_weight: 1")
    settings = f"net_param {{ {weight} {loss} }} base_lr: 0.5 lr_policy: 'fixed' solver_mode: CPU"
    path = write(tmp_path, settings, name="solver")
    (top, learned), expected = train(path), oracle.call(train, path)
    assert_close(learned, expected[1], 1e-6)
    assert_close(top, expected[0], 1e-6)


def test_a_layer_in_place_leaves_a_parameters_weight_alone(tmp_path, device):
    weight = layer("Parameter", "p", "", None, "parameter_param { shape { dim: 2 } }")
    net = build(tmp_path, weight, in_place("ReLU", "relu", "p"))
    net.params["p"][0].data[...] = [-1, 2]
    assert np.array_equal(net.forward(end="p")["p"], [-1, 2])
    assert np.array_equal(net.forward()["p"], [0, 2])
    assert np.array_equal(net.params["p"][0].data, [-1, 2])
