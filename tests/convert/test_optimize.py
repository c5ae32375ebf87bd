"""`recaffe optimize`: real Caffe must read the result, and give the original's outputs."""

import numpy as np
import pytest

from recaffe.convert.affine import Affine
from recaffe.formats.caffe.prototxt import read_net
from tests.convert.nets import TRAINED, load, random_inputs, random_net, with_weights
from tests.convert.runtimes import forward
from tests.differential.recipes import RECIPES
from tests.support.commands import run
from tests.support.layers import input_text, layer_text
from tests.support.numbers import assert_close

IMAGE = input_text({"data": (2, 4, 5, 6)})


def layer(kind, bottoms, tops, settings=""):
    bottoms, tops = bottoms.split(), tops.split()
    return layer_text(kind, bottoms, tops, settings, "-".join([kind, *bottoms, *tops]))


def conv(bottom, top, settings="", kind="Convolution", param=""):
    window = f"convolution_param {{ num_output: 4 kernel_size: 3 pad: 1 {settings} }}"
    return layer(kind, bottom, top, f"{window} {param}")


def normalised(bottom, top):
    scale = "scale_param { bias_term: true }"
    return layer("BatchNorm", bottom, top) + layer("Scale", top, top, scale)


def dense(settings):
    return layer("InnerProduct", "data", "x", f"inner_product_param {{ num_output: 4 {settings} }}")


def in_caffe(definition, weights, inputs):
    net = caffe.Net(definition, caffe.TEST, weights=weights)  # noqa: F821
    return net.forward(**inputs)


@pytest.fixture
def optimize(tmp_path):
    """Gives the result and the two new files."""

    def optimize(net, *flags, status=0):
        (tmp_path / "net.prototxt").write_text(str(net.definition))
        net.save_weights(tmp_path / "net.caffemodel")
        given = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
        result = run("recaffe", "optimize", *given, tmp_path / "out", *flags, status=status)
        return result, (tmp_path / "out.prototxt", tmp_path / "out.caffemodel")

    return optimize


def assert_same(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, name)


def types(files):
    return " ".join(each.type for each in read_net(files[0]).layer[1:])


SHARED = 'param { name: "w" } param { name: "b" }'
CASES = {
    "in place": (conv("data", "x", "bias_term: false") + normalised("x", "x"), "Convolution"),
    "renamed": (conv("data", "x", "group: 2") + normalised("x", "y"), "Convolution"),
    "deconvolution": (
        conv("data", "x", "group: 2 stride: 2", "Deconvolution") + normalised("x", "y"),
        "Deconvolution",
    ),
    "dense": (dense("") + layer("Dropout", "x", "x") + normalised("x", "x"), "InnerProduct"),
    "transposed": (dense("transpose: true") + normalised("x", "x"), "InnerProduct"),
    "dense on another axis": (dense("axis: 2") + normalised("x", "x"), "InnerProduct Scale"),
    "bias and power": (
        conv("data", "x")
        + layer("Bias", "x", "x")
        + layer("Power", "x", "y", "power_param { scale: -2 shift: 1 }")
        + layer("Power", "y", "z", "power_param { power: 2 }"),
        "Convolution Power",
    ),
    "before the convolution": (
        normalised("data", "x") + layer("ReLU", "x", "x") + conv("x", "y"),
        "Scale ReLU Convolution",
    ),
    "a second user": (
        conv("data", "x") + normalised("x", "y") + layer("Eltwise", "x y", "z"),
        "Convolution Scale Eltwise",
    ),
    "shared weights": (
        conv("data", "x", param=SHARED) + normalised("x", "x") + conv("x", "y", param=SHARED),
        "Convolution Scale Convolution",
    ),
    "the batch's statistics": (
        conv("data", "x")
        + layer("BatchNorm", "x", "x", "batch_norm_param { use_global_stats: false }"),
        "Convolution BatchNorm",
    ),
    "a scale along the rows": (
        conv("data", "x") + layer("Scale", "x", "x", "scale_param { axis: 2 }"),
        "Convolution Scale",
    ),
    "dropout names the output": (conv("data", "x") + layer("Dropout", "x", "y"), "Convolution"),
    "dropout on the input": (layer("Dropout", "data", "y"), "Dropout"),
    "a split and work in place": (
        layer("Split", "data", "a b") + layer("TanH", "a", "a") + layer("Eltwise", "a b", "y"),
        "TanH Eltwise",
    ),
    "an edit that a sibling sees": (
        conv("data", "x")
        + layer("Flatten", "x", "flat")
        + layer("ReLU", "flat", "flat")
        + layer("Silence", "flat", "")
        + layer("TanH", "x", "y"),
        "Convolution Flatten ReLU Reshape TanH",
    ),
    "an edit that an output shows": (
        conv("data", "x") + layer("Split", "x", "a b") + layer("ReLU", "a", "a"),
        "Convolution ReLU Reshape Reshape",
    ),
    "a silenced branch": (
        conv("data", "x") + conv("data", "y") + layer("Silence", "y", ""),
        "Convolution",
    ),
    "a silenced part": (
        layer("Slice", "data", "a b") + layer("Silence", "b", "") + layer("TanH", "a", "y"),
        "Slice TanH Silence",
    ),
    "training only": (
        conv("data", "x") + layer("TanH", "x", "x", "include { phase: TRAIN }"),
        "Convolution",
    ),
    "forks' layers that Caffe can say": (
        layer("BN", "data", "x", "bn_param { bn_mode: INFERENCE }")
        + conv("x", "y", kind="DepthwiseConvolution")
        + layer("BatchNorm", "y", "y", "batch_norm_param { scale_bias: true }"),
        "Scale Convolution",
    ),
    "hints": (
        conv("data", "x", "engine: MKL2017")
        + layer("ReLU", "x", "x", "relu_param { engine: CUDNN } forward_type: FLOAT16")
        + layer("Pooling", "x", "y", "pooling_param { kernel_size: 2 ceil_mode: false }"),
        "Convolution ReLU Pooling",
    ),
}


@pytest.mark.parametrize(("text", "left"), CASES.values(), ids=CASES)
def test_real_caffe_gives_the_same_outputs_with_fewer_layers(optimize, oracle, text, left):
    net = with_weights(IMAGE + text)
    result, files = optimize(net)
    assert types(files) == left
    assert all("rest of its batch" in line for line in result.stderr.splitlines())
    inputs = random_inputs(net)
    assert_same(oracle.call(in_caffe, *files, inputs), forward(net, inputs))


@pytest.mark.parametrize("seed", range(60))
def test_a_random_net_keeps_its_outputs(optimize, seed):
    net, inputs = random_net(seed, RECIPES)
    plain = load(*optimize(net)[1])
    expected = forward(net, inputs)
    assert_same(forward(plain, {name: inputs[name] for name in plain.inputs}), expected, 1e-3)


@pytest.mark.parametrize(("definition", "weights"), TRAINED)
def test_trained_models_keep_their_outputs(corpus, oracle, optimize, definition, weights):
    net = load(corpus / definition, corpus / weights)
    result, files = optimize(net, "--nocheck")  # The same comparison follows.
    assert "BatchNorm" not in types(files)
    inputs = random_inputs(net)
    if "need a fork" in result.warnings:
        actual = forward(load(*files), inputs)
    else:
        actual = oracle.call(in_caffe, *files, inputs)
    assert_same(actual, forward(net, inputs), 1e-4)


def test_chosen_outputs_end_the_net_and_are_not_folded_away(optimize):
    net = with_weights(IMAGE + conv("data", "x") + normalised("x", "y") + conv("y", "z"))
    _, files = optimize(net, "--outputs", "x,y")
    assert types(files) == "Convolution Scale"
    plain, inputs = load(*files), random_inputs(net)
    for each in (net, plain):
        forward(each, inputs)
    for name in "xy":
        assert_close(plain.blobs[name].data, net.blobs[name].data, 1e-5)
    assert "did you mean 'data'?" in optimize(net, "--outputs", "dat", status=1)[0].stderr


def test_what_caffe_cannot_read_is_named(optimize):
    turn = layer("Permute", "data", "x", "permute_param { order: [0, 1, 3] }")
    floor = "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }"
    net = with_weights(IMAGE + turn + layer("Pooling", "x", "y", floor))
    result, files = optimize(net)
    assert "cannot read its Permute layers" in result.warnings
    assert "Caffe 1.0 lacks" in result.warnings
    assert_same(forward(load(*files), random_inputs(net)), forward(net, random_inputs(net)))


def test_nothing_is_folded_through_a_fused_activation(optimize):
    net = with_weights(IMAGE + conv("data", "x", "relu: true") + normalised("x", "x"))
    _, files = optimize(net)
    assert types(files) == "Convolution Scale"
    assert_same(forward(load(*files), random_inputs(net)), forward(net, random_inputs(net)))


def test_the_default_names_leave_the_inputs_alone(optimize, tmp_path, monkeypatch):
    optimize(with_weights(IMAGE + conv("data", "x")))
    monkeypatch.chdir(tmp_path)
    run("recaffe", "optimize", "net.prototxt", "net.caffemodel")
    assert load("net_optimized.prototxt", "net_optimized.caffemodel").outputs == ["x"]
    result = run("recaffe", "optimize", "net.prototxt", "net.caffemodel", "net", status=1)
    assert "one of the inputs" in result.stderr


def pooling(settings):
    return layer("Pooling", "x", "y", f"pooling_param {{ {settings} }}")


FORKS = {
    "swish in place": layer("Swish", "x", "x", "swish_param { beta: 2 }") + conv("x", "y"),
    "a shuffle in place": layer("ShuffleChannel", "x", "x", "shuffle_channel_param { group: 2 }"),
    "mish": layer("Mish", "x", "y"),
    "leaky relu6": layer("ReLU6", "x", "y", "relu6_param { negative_slope: 0.1 }"),
    "upsample": layer("Upsample", "x", "y", "upsample_param { scale: 2 pad_out_h: true }"),
    "interp": layer("Interp", "x", "y", "interp_param { zoom_factor: 2 pad_end: -1 }"),
    "normalize": layer("Normalize", "x", "y", "norm_param { across_spatial: false }"),
    "darknet's reorg": pooling("kernel_size: [2, 1]")
    + layer("Reorg", "y", "z", "reorg_param { stride: 2 }"),
    "axpy": pooling("global_pooling: true") + layer("Axpy", "y x data", "z"),
    "floor": pooling("pool: AVE kernel_size: 2 stride: 3 round_mode: FLOOR"),
    "a divisor without padding": pooling("pool: AVE kernel_size: 3 pad: 1 avg_include_pad: false"),
    "a permute of nothing, then work in place": layer("Permute", "x", "y")
    + layer("TanH", "y", "y")
    + layer("Eltwise", "x y", "z"),
}


@pytest.mark.parametrize("text", FORKS.values(), ids=FORKS)
def test_the_target_bvlc_rewrites_the_forks_layers(optimize, oracle, text):
    net = with_weights(IMAGE + conv("data", "x") + text)
    result, files = optimize(net, "--target", "bvlc")
    assert not result.stderr
    inputs = random_inputs(net)
    assert_same(oracle.call(in_caffe, *files, inputs), forward(net, inputs))


def test_the_target_bvlc_names_the_fields_that_it_cannot_rewrite(optimize):
    result, files = optimize(
        with_weights(IMAGE + conv("data", "x", "relu: true")), "--target=bvlc", status=1
    )
    assert "(Convolution): Caffe lacks convolution_param.relu" in result.stderr
    assert not any(file.exists() for file in files)


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (2, 1), (3, 1), (3, 3)])
def test_darknets_pooling_suits_real_caffe(workdir, oracle, size, stride):
    sections = "[net]\nwidth=8\nheight=7\nchannels=1\n[convolutional]\nfilters=1\nsize=1\n"
    (workdir / "n.cfg").write_text(
        f"{sections}activation=linear\n[maxpool]\nsize={size}\nstride={stride}"
    )
    (workdir / "n.weights").write_bytes(
        np.int32([0, 2, 0, 0, 0]).tobytes() + np.float32([1, -2]).tobytes()
    )
    run("recaffe", "optimize", "n.cfg", "n.weights", "out", "--target=bvlc")
    net = load("n.cfg", "n.weights")
    inputs = random_inputs(net)
    assert_same(
        oracle.call(in_caffe, "out.prototxt", "out.caffemodel", inputs), forward(net, inputs)
    )


def test_a_wrong_removal_is_caught_even_before_a_layer_that_hides_it(optimize, monkeypatch):
    net = with_weights(IMAGE + normalised("data", "x") + layer("ArgMax", "x", "y"))
    assert "Relative error against the source" in optimize(net)[0].stdout
    monkeypatch.setattr(Affine, "changes_nothing", True)
    assert "has a relative error" in optimize(net, status=1)[0].stderr


def test_a_wrong_fold_is_traced_to_its_layer(optimize, monkeypatch):
    net = with_weights(
        IMAGE + conv("data", "w") + conv("w", "x") + normalised("x", "x") + conv("x", "y")
    )
    monkeypatch.setattr("recaffe.convert.plain._absorb", lambda step, affine: True)
    result, files = optimize(net, status=1)
    assert "The first layer that differs is 'Convolution-w-x'" in result.stderr
    assert not any(file.exists() for file in files)
