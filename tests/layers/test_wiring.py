"""Layers among others, where Caffe crashes or its gradient is wrong."""

import numpy as np
import pytest

from recaffe.formats.caffe.prototxt import parse_net
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from tests.support.layers import Case, input_text, layer_text, spread
from tests.support.numbers import assert_close

X = np.abs(spread(2, 3, 2, 2)) + 0.1


def run(layers, output, **inputs):
    """The net, after a forward and a backward from a diff of `spread` values at `output`."""
    text = input_text({name: np.shape(values) for name, values in inputs.items()}) + "".join(layers)
    net = Net(parse_net("force_backward: true " + text), pb.TRAIN, seed=np.random.SeedSequence(0))
    for name, values in inputs.items():
        net.blobs[name].data[...] = values
    net.forward()
    net.blobs[output].diff[...] = spread(*net.blobs[output].shape)
    net.backward()
    return net


@pytest.mark.parametrize(
    ("type", "settings"),
    [
        ("AbsVal", ""),
        ("BNLL", ""),
        ("Clip", "clip_param { min: 0.6 max: 0.8 }"),
        ("Dropout", ""),
        ("Flatten", ""),
        ("Log", ""),
        ("MVN", ""),
        ("Power", "power_param { power: 3 shift: 1 }"),
        ("Reshape", "reshape_param { shape { dim: [4, -1] } }"),
        ("Swish", ""),
    ],
)
def test_working_in_place_changes_no_gradient(device, type, settings):
    first = layer_text("Sigmoid", ["x"], ["a"], name="first")
    apart, in_place = (
        run([first, layer_text(type, ["a"], [top], settings)], top, x=X) for top in "ba"
    )
    assert_close(in_place.blobs["a"].data, apart.blobs["b"].data, 1e-6)
    assert_close(in_place.blobs["x"].diff, apart.blobs["x"].diff, 1e-6)


def test_the_first_gradient_passes_a_reshape_and_a_flatten(device):
    reshape = layer_text("Reshape", ["x"], ["a"], "reshape_param { shape { dim: [4, 3, 2] } }", "r")
    net = run([reshape, layer_text("Flatten", ["a"], ["b"])], "b", x=X)
    assert np.array_equal(net.blobs["x"].diff, spread(*X.shape))


@pytest.mark.parametrize(
    "case",
    [
        Case("Scale", "", [(1, 3, 2)]),
        Case("Parameter", "parameter_param { shape { dim: 3 } }", []),
    ],
    ids=str,
)
def test_weight_gradients_add_up(device, case):
    one = case.build()
    one.forward()
    once = one.backward(1)[-1]
    one.net.backward()
    assert_close(one.weights[0].diff, 2 * once, 1e-6)


def test_hinge_loss_can_run_backward_twice(device):
    one = Case("HingeLoss", "", [(3, 4), [0, 3, 1]]).build()
    one.forward()
    assert np.array_equal(one.backward()[0], one.backward()[0])


@pytest.mark.parametrize("selector", [[0, 0], [0, 1], [1, 1]])
def test_layers_follow_a_filter_down_to_no_rows(device, selector):
    filler = "weight_filler { type: 'gaussian' }"
    layers = [
        ("Convolution", f"convolution_param {{ num_output: 2 kernel_size: 1 {filler} }}"),
        ("BatchNorm", ""),
        ("Pooling", "pooling_param { kernel_size: 2 }"),
        ("Reshape", "reshape_param { shape { dim: [0, -1] } }"),
        ("InnerProduct", f"inner_product_param {{ num_output: 4 {filler} }}"),
    ]
    texts = [layer_text("Filter", ["x", "keep"], ["0"])]
    texts += [layer_text(t, [str(i)], [str(i + 1)], s, t) for i, (t, s) in enumerate(layers)]
    net = run(texts, "5", x=X, keep=selector)
    assert net.blobs["5"].shape == (sum(selector), 4)
    assert net.blobs["x"].diff.any((1, 2, 3)).tolist() == selector
    assert all(np.isfinite(blob.diff).all() for wired in net.layers for blob in wired.weights)


@pytest.mark.parametrize(
    "case",
    [Case("ArgMax"), Case("Threshold"), Case("Accuracy", "", [(2, 3), [0, 1]])],
    ids=str,
)
def test_force_backward_gives_no_gradient_where_there_is_none(device, case):
    one = case.build()
    one.forward()
    assert not one.backward(1)[0].any()
