"""Rules that other implementations of Caffe's layers have got wrong, as worked examples.

Where the oracle has the setting, it confirms each example.
"""

import numpy as np
import pytest

from recaffe.formats.caffe.blobs import encode_blob
from recaffe.formats.caffe.prototxt import parse_net
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from tests.support.layers import Case, run_layer
from tests.support.numbers import assert_close


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def row(*values):
    return np.reshape(values, (1, 1, 1, -1))


def channels(*values):
    return np.reshape(values, (1, -1, 1, 1))


def pooling(settings, x):
    return Case("Pooling", f"pooling_param {{ {settings} }}", [x])


def along_a_row(kernel, stride, pad):
    return f"kernel_h: 1 kernel_w: {kernel} stride_h: 1 stride_w: {stride} pad_h: 0 pad_w: {pad}"


def batch_norm(factor):
    return Case(
        "BatchNorm", "batch_norm_param { eps: 1 }", [[[7]]], 1, [[2], [16], [factor]], pb.TEST
    )


def deconvolution(settings, x, weights):
    settings = f"convolution_param {{ bias_term: false {settings} }}"
    return Case("Deconvolution", settings, [x], weights=[weights])


def crop(settings):
    return Case("Crop", f"crop_param {{ {settings} }}", [GRID, (1, 2, 2, 2)])


GRID = ramp(1, 3, 4, 4)
WIDE = ramp(2, 8, 3, 3)
LRN = "lrn_param { local_size: 3 alpha: 9 beta: 1 k: 2 %s }"
EXAMPLES = {
    "pool size rounds up": (pooling(along_a_row(2, 2, 0), row(1, 2, 3)), [row(2, 3)]),
    "a padded pool drops a window that starts outside": (
        pooling(along_a_row(2, 2, 1), row(1, 2, 3)),
        [row(1, 3)],
    ),
    "an unpadded pool keeps it": (
        pooling(along_a_row(1, 2, 0), row(1, 2)),
        [row(1, np.finfo(np.float32).min)],
    ),
    "the average counts padding but not overhang": (
        pooling("pool: AVE " + along_a_row(3, 2, 1), row(6, 6, 6, 6)),
        [row(4, 6, 3)],
    ),
    "the maximum ignores padding": (pooling(along_a_row(2, 2, 1), row(-1, -2)), [row(-1, -2)]),
    "global pooling covers an oblong": (
        pooling("pool: AVE global_pooling: true", ramp(1, 2, 2, 3)),
        [channels(2.5, 8.5)],
    ),
    "statistics are divided by their factor": (batch_norm(2), [[[2]]]),
    "a factor of zero makes them zero": (batch_norm(0), [[[7]]]),
    "LRN across divides alpha by the size": (
        Case("LRN", LRN % "", [channels(1, 1, 1, 1)]),
        [channels(1 / 8, 1 / 11, 1 / 11, 1 / 8)],
    ),
    "LRN within divides by its square and ignores k": (
        Case("LRN", LRN % "norm_region: WITHIN_CHANNEL", [row(1, 1, 1)]),
        [row(1 / 3, 1 / 4, 1 / 3)],
    ),
    "a crop is not centred": (crop(""), [GRID[:, :, :2, :2]]),
    "one offset serves every cropped axis": (crop("axis: 1 offset: 1"), [GRID[:, 1:, 1:3, 1:3]]),
    "grouped deconvolution weights begin with the input": (
        deconvolution("num_output: 4 group: 2 kernel_size: 1", channels(1, 10), ramp(2, 2, 1, 1)),
        [channels(0, 1, 20, 30)],
    ),
    "deconvolution may be oblong": (
        deconvolution("num_output: 1 kernel_h: 2 kernel_w: 3", row(2), ramp(1, 1, 2, 3)),
        [2 * ramp(1, 1, 2, 3)],
    ),
    "reshape copies and infers": (
        Case("Reshape", "reshape_param { shape { dim: [0, -1, 3] } }", [WIDE]),
        [WIDE.reshape(2, 24, 3)],
    ),
    "the batch is a real axis": (
        Case("Reshape", "reshape_param { shape { dim: [-1, 0] } }", [WIDE]),
        [WIDE.reshape(18, 8)],
    ),
    "softmax takes any axis": (
        Case("Softmax", "softmax_param { axis: 2 }", [np.log([[[1, 3], [4, 4]]])]),
        [[[[0.25, 0.75], [0.5, 0.5]]]],
    ),
    "each bottom has its coeff": (
        Case("Eltwise", "eltwise_param { coeff: [1, -1] }", [[5, 1], [2, 3]]),
        [[3, -2]],
    ),
    "a product keeps the shape": (
        Case("Eltwise", "eltwise_param { operation: PROD }", [GRID, GRID]),
        [GRID**2],
    ),
    "no slice points means equal parts": (
        Case("Slice", "slice_param { slice_dim: 2 }", [WIDE], tops=3),
        np.split(WIDE, 3, 2),
    ),
    "slice points need no alignment": (
        Case("Slice", "slice_param { slice_point: [1, 5, 7] }", [WIDE], tops=4),
        np.split(WIDE, [1, 5, 7], 1),
    ),
    "dropout is the identity in test": (Case("Dropout", "", [GRID], phase=pb.TEST), [GRID]),
    "each channel has its slope": (
        Case("PReLU", "", [-np.ones((1, 2, 1, 2))], weights=[[2, 3]]),
        [[[[[-2, -2]], [[-3, -3]]]]],
    ),
    "so has a single channel": (Case("PReLU", "", [row(-1, 1)], weights=[[2]]), [row(-2, 1)]),
}


@pytest.mark.parametrize("rule", EXAMPLES)
def test_rule(device, rule):
    case, expected = EXAMPLES[rule]
    for top, wanted in zip(case.build().forward(), expected, strict=True):
        np.testing.assert_allclose(top, np.float32(wanted), rtol=1e-5, strict=True)


@pytest.mark.parametrize("rule", EXAMPLES)
def test_caffe_keeps_the_rule(oracle, tmp_path, monkeypatch, rule):
    def forward(path, phase, inputs, weights):
        net = caffe.Net(path, phase)  # noqa: F821
        for blob, values in zip(net.layers[len(net.layers) - 1].blobs, weights):  # noqa: B905
            blob.data[...] = values
        return [values for _, values in sorted(net.forward(**inputs).items())]

    monkeypatch.setenv("RECAFFE_DEVICE", "reference")
    case, expected = EXAMPLES[rule]
    one = case.build()
    (tmp_path / "net").write_text(str(one.net.definition))
    inputs, weights = (
        {b.name: b.data.copy() for b in one.bottoms},
        [w.data.copy() for w in one.weights],
    )
    tops = oracle.call(forward, tmp_path / "net", case.phase, inputs, weights)
    for top, wanted in zip(tops, expected, strict=True):
        np.testing.assert_allclose(top, np.float32(wanted), rtol=1e-5, strict=True)


@pytest.mark.parametrize("floor", ["round_mode: FLOOR", "ceil_mode: false"])
def test_both_spellings_of_floor_pooling(device, floor):
    settings = f"pooling_param {{ {along_a_row(2, 2, 0)} {floor} }}"
    assert_close(run_layer("Pooling", settings, [row(1, 2, 3)]), row(2))


def test_a_v1_net_with_legacy_blobs(device, tmp_path):
    text = """
        input: "x" input_dim: [1, 2, 1, 1]
        layers {
            name: "fc" type: INNER_PRODUCT bottom: "x" top: "y"
            inner_product_param { num_output: 3 }
        }"""
    stored = pb.NetParameter()
    layer = stored.layers.add(name="fc", type="INNER_PRODUCT")
    for values in (ramp(1, 1, 3, 2), row(10, 20, 30)):
        layer.blobs.add().ParseFromString(b"".join(encode_blob(values, legacy=True)))
    (tmp_path / "weights").write_bytes(stored.SerializeToString())
    net = Net(parse_net(text), pb.TEST)
    net.load_weights(tmp_path / "weights")
    net.blobs["x"].data[...] = channels(1, 2)
    net.forward()
    assert net.blobs["y"].data.tolist() == [[12, 28, 44]]
