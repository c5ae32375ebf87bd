"""The forks' other layers and fields, against OpenCV 4, Caffe's own layers, or the formula."""

import numpy as np
import pytest

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.prototxt import parse_net
from recaffe.formats.caffe.schema import pb
from recaffe.formats.caffe.weights import StoredBlob, StoredLayer
from recaffe.net.net import Net
from recaffe.net.wiring.loading import load_layers
from recaffe.solver.rates import Schedule
from tests.layers.forks.opencv import run_in_opencv
from tests.support.layers import Case, run_layer, spread
from tests.support.numbers import assert_close

X = spread(2, 6, 5, 7)
CLIPS = spread(2, 2, 5, 6, 6)
SCALE, SHIFT, MEAN = (spread(1, 6, 1, 1, seed=seed) for seed in range(3))
AXES = {"axis": (0, 2, 3), "keepdims": True}


@pytest.mark.parametrize(
    ("type", "settings", "bottoms"),
    [
        ("Interp", "interp_param { height: 9 width: 4 }", [X]),
        ("Interp", "interp_param { zoom_factor: 3 }", [X]),
        ("Permute", "permute_param { order: 0 order: 3 order: 1 order: 2 }", [X]),
        ("Pooling", "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }", [X]),
        ("ReLU6", "", [X * 5]),
        ("ShuffleChannel", "shuffle_channel_param { group: 2 }", [X]),
    ],
)
def test_as_in_opencv(device, type, settings, bottoms):
    assert_close(run_layer(type, settings, bottoms), run_in_opencv(type, settings, bottoms), 1e-5)


def test_interp_crops_and_shrinks_or_follows_a_second_bottom(device):
    found = run_layer("Interp", "interp_param { shrink_factor: 2 pad_beg: -2 }", [X])
    assert_close(found, X[..., 2::2, 2::2], 1e-6)
    assert_close(run_layer("Interp", "", [X, (1, 1, 1, 3)]), X[..., :1, ::3], 1e-6)


@pytest.mark.parametrize(("across", "axes"), [("true", (1, 2, 3)), ("false", 1)])
def test_normalize(device, across, axes):
    settings = f"norm_param {{ across_spatial: {across} channel_shared: false eps: 0.5 }}"
    expected = SCALE * X / np.sqrt((X * X).sum(axes, keepdims=True) + 0.5)
    assert_close(run_layer("Normalize", settings, [X], weights=[SCALE.ravel()]), expected)


def test_segnets_bn(device):
    settings, weights = "bn_param { scale_filler { value: 1 } }", [SCALE, SHIFT]
    y, mean, variance = run_layer("BN", settings, [X], 3, weights, pb.TEST)
    assert_close(y, (X - X.mean(**AXES)) / X.std(**AXES) * SCALE + SHIFT)
    assert_close([mean, variance], [X.mean(**AXES), X.var(**AXES)])
    y = run_layer("BN", "bn_param { bn_mode: INFERENCE }", [X], weights=weights)
    assert_close(y, X * SCALE + SHIFT)


def test_pspnets_bn(device):
    weights = [SCALE, SHIFT, MEAN, MEAN**2]
    frozen = Case("BN", "param { lr_mult: 1 } bn_param { frozen: true }", [X], weights=weights)
    assert_close(frozen.build().forward()[0], (X - MEAN) / np.sqrt(MEAN**2 + 1e-5) * SCALE + SHIFT)
    assert [entry.lr_mult for entry in frozen.build().net.learnables] == [0] * 4

    one = Case("BN", "bn_param { momentum: 0.75 }", [X], weights=weights).build()
    assert_close(one.forward()[0], (X - X.mean(**AXES)) / X.std(**AXES) * SCALE + SHIFT)
    assert_close(one.weights[2].data, 0.75 * MEAN + 0.25 * X.mean(**AXES))
    assert_close(one.weights[3].data, 0.75 * MEAN**2 + 0.25 * X.var(**AXES))


def test_nvcaffes_batch_norm_has_five_weights_and_plain_averages(device):
    settings = "batch_norm_param { scale_bias: true moving_average_fraction: 0.75 }"
    weights = [MEAN.ravel(), MEAN.ravel() ** 2, [7], SCALE.ravel(), SHIFT.ravel()]
    found = run_layer("BatchNorm", settings, [X], weights=weights, phase=pb.TEST)
    assert_close(found, (X - MEAN) / np.sqrt(MEAN**2 + 1e-5) * SCALE + SHIFT)

    one = Case("BatchNorm", settings, [X], weights=[]).build()
    assert_close(one.forward()[0], (X - X.mean(**AXES)) / X.std(**AXES))
    one.bottoms[0].data[...] = X + 4
    one.forward()
    assert_close(one.weights[0].data, X.mean((0, 2, 3)) + 1)
    assert one.weights[2].data == 1


def convolution(settings):
    return f"convolution_param {{ kernel_size: 3 pad: 1 {settings} }}"


@pytest.mark.parametrize(
    ("type", "settings", "bottom", "plain", "plain_settings"),
    [
        (
            "ConvolutionDepthwise",
            convolution(""),
            X,
            "Convolution",
            convolution("num_output: 6 group: 6"),
        ),
        (
            "DepthwiseConvolution",
            convolution("num_output: 12"),
            X,
            "Convolution",
            convolution("num_output: 12 group: 6"),
        ),
        *(
            (
                f"{plain}3D",
                "convolution3d_param { num_output: 3 kernel_size: 3 kernel_depth: 2 "
                "pad: 1 stride: 2 }",
                CLIPS,
                plain,
                "convolution_param { num_output: 3 kernel_size: [2, 3, 3] "
                "pad: [0, 1, 1] stride: [1, 2, 2] }",
            )
            for plain in ("Convolution", "Deconvolution")
        ),
        (
            "Pooling3D",
            "pooling3d_param { kernel_size: 3 kernel_depth: 2 stride: 2 temporal_stride: 2 }",
            CLIPS,
            "Pooling",
            "pooling_param { kernel_size: [2, 3, 3] stride: 2 }",
        ),
        (
            "Pooling",
            "pooling_param { pool: AVE kernel_size_3d: [2, 3, 3] stride_3d: 2 pad_3d: 1 }",
            CLIPS,
            "Pooling",
            "pooling_param { pool: AVE kernel_size: [2, 3, 3] stride: 2 pad: 1 }",
        ),
    ],
)
def test_other_names_for_caffes_layers(device, type, settings, bottom, plain, plain_settings):
    assert_close(run_layer(type, settings, [bottom]), run_layer(plain, plain_settings, [bottom]))


def test_c3ds_five_sizes_line_up_with_the_last_axis():
    one = Case("InnerProduct", "inner_product_param { num_output: 2 }", [(1, 3)]).build()
    blobs = [StoredBlob(spread(1, 1, 1, 2, 3), True), StoredBlob(spread(1, 1, 1, 1, 2), True)]
    load_layers(one.net.layers, [StoredLayer("layer", "", blobs)], "file")
    assert_close(one.weights[0].data, spread(2, 3), 0)


@pytest.mark.parametrize(
    ("settings", "adds", "slope"),
    [
        ("fuse_type: FUSED_CONV_RELU relu_param { negative_slope: 0.5 }", False, 0.5),
        ("fuse_type: FUSED_CONV_ELTWISE", True, 1),
        ("fuse_type: FUSED_CONV_ELTWISE_RELU eltwise_param { operation: SUM }", True, 0),
        ("fuse_type: FUSED_CONV_ELTWISE_PRELU", True, spread(6, 1, 1, seed=12) / 2),
        ("relu: true negative_slope: 0.25 fusion_type: SUM_FUSION", True, 0.25),
    ],
)
def test_fused_convolutions(device, settings, adds, slope):
    y = run_layer("Convolution", convolution("num_output: 6"), [X]) + adds * X * X
    found = run_layer(
        "Convolution", convolution(f"num_output: 6 {settings}"), [X, X * X][: 1 + adds]
    )
    assert_close(found, np.where(y > 0, y, y * slope))


def test_lrn_fused_with_pooling(device):
    pooling = "pooling_param { kernel_size: 3 stride: 2 }"
    expected = run_layer("Pooling", pooling, [run_layer("LRN", "", [X])])
    found = run_layer("LRN", f"lrn_param {{ fuse_type: FUSED_POOL_MAX {pooling} }}", [X])
    assert_close(found, expected)


@pytest.mark.parametrize("type", ["Convolution", "InnerProduct"])
def test_intels_quantization_rounds_and_saturates(device, type):
    block = (
        "convolution_param { kernel_size: 1" if type == "Convolution" else "inner_product_param {"
    )
    settings = f"""{block} num_output: 2 bias_term: false }} quantization_param {{
        bw_layer_in: 8 scale_in: 2 bw_params: 8 scale_params: [4, 100]
        bw_layer_out: 8 fl_layer_out: -1 }}"""
    one = Case(type, settings, [np.reshape([-3, 10.2, 500], (1, 3, 1, 1))]).build()
    one.weights[0].data.flat = [1, 0.6, 0.2, 1, 5, 0]
    # The input is 0, 10 and 127.5; the weights are 1, 0.5, 0.25 and 1, 1.27, 0.
    assert one.forward()[0].ravel().tolist() == [36, 12]


def test_an_input_that_is_forced_to_bytes_is_already_scaled():
    settings = """convolution_param { kernel_size: 1 num_output: 1 bias_term: false }
        quantization_param { bw_layer_in: 8 scale_in: 4 force_u8_input: true }"""
    found = run_layer("Convolution", settings, [[[[[10.2, 300]]]]], weights=[[[[[1]]]]])
    assert found.ravel().tolist() == [2.5, 63.75]


def test_a_scale_of_zero_silences_its_output():
    settings = """inner_product_param { num_output: 2 bias_term: false }
        quantization_param { bw_params: 8 scale_params: [0, 2] }"""
    assert run_layer("InnerProduct", settings, [[[3]]], weights=[[[1], [1]]]).tolist() == [[0, 3]]


def test_small_settings(device):
    def tested(type, settings, bottoms=(X,)):
        return run_layer(type, settings, bottoms, phase=pb.TEST)

    gates = spread(2, 6, 1, 1)
    assert_close(tested("Axpy", "", [gates, X, X * X]), gates * X + X * X)
    assert_close(tested("Permute", "permute_param { order: 2 }"), X.transpose(2, 0, 1, 3), 0)
    assert_close(tested("Dropout", "dropout_param { scale_train: false }"), X / 2)
    assert set((tested("Dropout", "dropout_param { sample_weights_test: true }") / X).flat) == {
        0,
        2,
    }
    assert_close(tested("ELU", "elu_param { lambda: 3 }"), 3 * np.where(X > 0, X, np.expm1(X)))
    steps = "continuation_indicator_param { time_step: 3 batch_size: 2 }"
    assert tested("ContinuationIndicator", steps, []).tolist() == [[0, 0], [1, 1], [1, 1]]
    unpadded = "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 avg_include_pad: false }"
    assert_close(tested("Pooling", unpadded, [np.ones((1, 1, 4, 5))]), np.ones((1, 1, 3, 3)))
    weighed = """loss_param { weight_by_label_freqs: true class_weighting: [3, 5]
        normalization: PRE_FIXED pre_fixed_normalizer: 4 }"""
    assert_close(tested("SoftmaxWithLoss", weighed, [np.zeros((2, 2)), [0, 1]]), 2 * np.log(2))


def test_nvcaffes_rampup():
    settings = pb.SolverParameter(base_lr=5, lr_policy="fixed", rampup_interval=4, rampup_lr=1)
    assert [Schedule(settings).rate(i) for i in (0, 2, 4, 9)] == [1, 2, 5, 5]


@pytest.mark.parametrize(
    ("type", "settings", "name"),
    [
        ("Deconvolution", convolution("num_output: 1 fuse_type: FUSED_CONV_RELU"), "fuse_type"),
        ("Convolution", convolution("fuse_type: FUSED_CONV_MAX_POOLING_RELU"), "MAX_POOLING_RELU"),
        ("Convolution", convolution("num_output: 1 coeff: 2"), "coeff"),
        ("ReLU", "quantization_param { bw_layer_in: 8 }", "quantization_param"),
        ("BatchNorm", "batch_norm_param { filler { value: 2 } }", "filler"),
        ("BN", "bn_param { bn_mode: LEARN frozen: true }", "SegNet's bn_mode with PSPNet's frozen"),
    ],
)
def test_what_would_change_the_numbers_is_refused_by_name(type, settings, name):
    with pytest.raises(DefinitionError, match=name):
        run_layer(type, settings, [X])


def test_intels_batch_norm_fillers_start_the_scale_layer_after_it():
    text = """input: "x" input_shape { dim: [1, 2, 1, 1] }
        layer { name: "bn" type: "BatchNorm" bottom: "x" top: "y"
                batch_norm_param { filler { value: 0 } bias_filler { value: 3 } } }
        layer { name: "scale" type: "Scale" bottom: "y" top: "y"
                scale_param { bias_term: true } }"""
    *_, statistics, scale = Net(parse_net(text), pb.TRAIN, device="reference").layers
    assert len(statistics.weights) == 3
    assert [weight.data.tolist() for weight in scale.weights] == [[0, 0], [3, 3]]
