"""Each mistake gets an error of ours that names the layer and the cause."""

import contextlib
import dataclasses
import re

import numpy as np
import pytest

from recaffe.errors import DataError, DefinitionError, RecaffeError
from recaffe.layers import layer_types
from recaffe.layers.base import BlobLayer
from tests.layers.gradient_cases import all_cases
from tests.support.layers import Case

IMAGE = [(2, 4, 5, 5)]
PAIR = [(2, 3), (2, 3)]
SEQUENCE = [(3, 2, 4), (3, 2)]


def case(type, settings="", bottoms=IMAGE, tops=1):
    """`settings` are those of the layer's own message."""
    others = {"Deconvolution": "convolution", "LSTM": "recurrent", "RNN": "recurrent"}
    name = others.get(type) or re.sub(r"(?<=[a-z])(?=[A-Z][a-z]{3})", "_", type).lower()
    return Case(type, settings and f"{name}_param {{ {settings} }}", bottoms, tops, weights=[])


def convolution(settings, type="Convolution"):
    return case(type, f"num_output: 2 {settings}")


MISTAKES = [
    (case("Relu"), "no layer type 'Relu'; did you mean 'ReLU'"),
    (case("Convolutional"), "did you mean 'Convolution'"),
    (case("DenseCRF"), "the fork DeepLab has it, and recaffe does not. Define it with"),
    (case("SeLu"), "the fork py-RFCN-priv has it"),
    (case("Flop"), "did you mean 'Flip'\\? If it is a fork's layer, define it with recaffe.layer"),
    (case("Frobnicate"), "check its spelling"),
    (case("ReLU", "", PAIR), r"2 bottom\(s\), but takes 1"),
    (convolution("kernel_size: 3 stride_h: 2"), "stride_w is missing"),
    (case("Pooling", "kernel_size: 3 stride_h: 2"), "stride_w is missing"),
    (convolution(""), "kernel_size is missing"),
    (convolution("kernel_size: 3 stride: 0"), "stride must be 1 or more"),
    (convolution("kernel_size: [1, 1, 1]"), "given 3 times"),
    (convolution("kernel_size: 3 kernel_h: 3 kernel_w: 3"), "not both"),
    (convolution("kernel_size: 7"), r"kernel \(7, 7\) .* \(2, 4, 5, 5\)"),
    (convolution("kernel_size: 1 pad: 3", "Deconvolution"), "leaves nothing"),
    (convolution("kernel_size: 1 group: 4"), "group 4 must divide"),
    (case("Pooling", "kernel_size: 7"), r"kernel \(7, 7\) .* \(5, 5\)"),
    (case("Pooling", "kernel_size: 2 pad: 2"), "smaller than the kernel"),
    (case("Pooling", "global_pooling: true kernel_size: 2"), "global_pooling takes no"),
    (case("Pooling", "pool: AVE kernel_size: 2", tops=2), "only MAX"),
    (case("Pooling", "kernel_size: 2", [(2, 3)]), "needs spatial axes"),
    (case("SPP", "pyramid_height: 3"), "too small to fill 4 bins"),
    (case("SPP"), "pyramid_height must be"),
    (case("LRN", "local_size: 4"), "must be odd"),
    (case("InnerProduct"), "num_output must be"),
    (case("Softmax", "axis: 4"), "axis is 4, but the bottom .* has 4 axes"),
    (case("Concat", "", [(2, 3), (3, 3)]), r"cannot join \(2, 3\) and \(3, 3\)"),
    (case("Concat", "axis: 1 concat_dim: 1", PAIR), "old name of axis"),
    (case("Eltwise", "", [(2, 3), (2, 1)]), "must have one shape"),
    (case("Eltwise", "coeff: 2", PAIR), "one coeff for each"),
    (case("Scale", "", [(2, 3), (2,)]), "does not match"),
    (case("Slice", tops=3), "does not divide into 3"),
    (case("Slice", "slice_point: [1, 2]", tops=2), "need 1 slice_point"),
    (case("Slice", "slice_point: [2, 1]", tops=3), "must rise"),
    (case("Slice", "slice_point: 5", tops=2), "at most 4"),
    (case("Flatten", "axis: 3 end_axis: 1"), "before axis"),
    (case("Reshape", "shape { dim: [-1, -1] }"), "may have one -1"),
    (case("Reshape", "shape { dim: [-1, 3] }"), "200 values .* cannot take"),
    (case("Reshape", "shape { dim: [0, 0, 0] }", [(2, 3)]), "copies an axis"),
    (case("Reshape", "axis: 3 num_axes: 2"), "reach outside"),
    (case("Tile"), "tiles must be given"),
    (case("Crop", "offset: 2", [*IMAGE, (1, 1, 4, 4)]), "does not fit"),
    (case("Crop", "offset: [0, 0, 0]", IMAGE * 2), "given 3 times"),
    (case("Crop", "", [*IMAGE, (4, 4)]), "equally many axes"),
    (case("Dropout", "dropout_ratio: 1"), "from 0 to below 1"),
    (case("Clip"), "clip_param is missing"),
    (case("Clip", "min: 2 max: 1"), "min 2 is above max 1"),
    (case("Exp", "base: -2"), "base must be positive"),
    (case("Log", "base: 1"), "base 1"),
    (case("PReLU", "", [(3,)]), "channel axis"),
    (case("ArgMax", "axis: 1 top_k: 5"), "from 1 to 4"),
    (case("Accuracy", "top_k: 4", [(2, 3), (2,)]), "from 1 to 3"),
    (case("Accuracy", "", PAIR), "not one-hot"),
    (case("SoftmaxWithLoss", "", PAIR), "not one-hot"),
    (case("EuclideanLoss", "", [(2, 3), (3, 2)]), "same batch size"),
    (case("ContrastiveLoss", "", [*PAIR, (3,)]), "one label each"),
    (case("InfogainLoss", "", [(2, 3), (2,)]), "third bottom, or in a source"),
    (case("InfogainLoss", "", [(2, 3), (2,), (2, 2)]), "3 by 3"),
    (case("Embed", "num_output: 2"), "input_dim and num_output"),
    (case("BatchReindex", "", PAIR), "one axis of indices"),
    (case("Filter", "", PAIR), "one value a row"),
    (case("Filter", "", [(2, 3), (3,)]), "the 3 rows"),
    (case("Filter", "", [(2, 3), (2,)], tops=2), "one top for each"),
    (case("LSTM", "", SEQUENCE), "num_output must be"),
    (case("LSTM", "num_output: 2", [(3, 2, 4), (3,)]), r"\(T, N\)"),
    (case("LSTM", "num_output: 2 expose_hidden: true", SEQUENCE), "takes 4 bottoms"),
    (case("RNN", "num_output: 2", [*SEQUENCE, (3, 4)]), r"must begin with \(2,\)"),
    (case("RNN", "num_output: 2 expose_hidden: true", [*SEQUENCE, (2, 2)], 2), "exposed state"),
    (case("LSTMUnit", "", [(1, 2, 3), (1, 2, 3), (1, 2)], 2), "4H"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=str)
def test_a_bad_definition(device, mistake, message):
    with pytest.raises(DefinitionError, match=rf"layer 'layer' \({mistake.type}\): .*{message}"):
        mistake.build()


@pytest.mark.parametrize("bad", [3, -1, 1e9, np.inf])
@pytest.mark.parametrize(
    ("type", "settings", "bottoms"),
    [
        ("Accuracy", "", lambda labels: [(2, 3), labels]),
        ("BatchReindex", "", lambda labels: [(3, 2), labels]),
        ("Embed", "input_dim: 3 num_output: 2", lambda labels: [labels]),
        ("HingeLoss", "", lambda labels: [(2, 3), labels]),
        ("InfogainLoss", "", lambda labels: [(2, 3), labels, (3, 3)]),
        ("MultinomialLogisticLoss", "", lambda labels: [np.ones((2, 3)), labels]),
        ("SoftmaxWithLoss", "", lambda labels: [(2, 3), labels]),
    ],
)
def test_a_label_or_index_out_of_range(device, type, settings, bottoms, bad):
    case(type, settings, bottoms([2.9, 0])).build().forward()
    message = rf"\({type}\): \w+ {re.escape(f'{bad:g}')} is outside the valid range 0 to 2"
    with pytest.raises(DataError, match=message):
        case(type, settings, bottoms([1, bad])).build().forward()


def test_a_label_of_nan(device):
    with pytest.raises(DataError, match="outside the valid range"):
        case("SoftmaxWithLoss", "", [(2, 3), [0, np.nan]]).build().forward()


def test_a_kernel_may_overhang_by_less_than_its_stride(device):
    settings = "convolution_param { num_output: 1 kernel_size: 5 stride: 2 bias_term: false }"
    one = Case("Convolution", settings, [np.ones((1, 1, 4, 4))], weights=[np.ones((1, 1, 5, 5))])
    assert one.build().forward()[0].tolist() == [[[[16]]]]


@pytest.mark.parametrize(
    ("type", "settings"),
    [("Convolution", "num_output: 1 kernel_size: 1"), ("Pooling", "kernel_size: 2"), ("LRN", "")],
)
def test_an_engine_is_only_a_hint(device, type, settings):
    hinted, plain = (case(type, f"{settings} engine: {e}").build() for e in ("CUDNN", "CAFFE"))
    assert np.array_equal(hinted.forward()[0], plain.forward()[0])


@pytest.mark.parametrize(
    "type",
    [
        name
        for name, layer in layer_types().items()
        if layer.bottom_count[0] and layer.top_count[1] and not issubclass(layer, BlobLayer)
    ],
)
def test_odd_bottoms_run_or_get_an_error_of_ours(monkeypatch, type):
    """Scalars, empty blobs and stray ranks, at first and after a reshape."""
    monkeypatch.setenv("RECAFFE_DEVICE", "reference")
    shapes = [(), (0,), (3,), (0, 3), (2, 0), (2, 3), (1, 1, 1), (0, 3, 2, 3), (2, 3, 0, 3)]
    layer = layer_types()[type]
    plain = case(type, "", IMAGE * layer.bottom_count[0], layer.top_count[0])
    usual = next((known for known in all_cases() if known.type == type), plain)
    for shape in shapes:
        for changed in ([0], range(len(usual.bottoms))):
            bottoms = [np.zeros(shape) if i in changed else x for i, x in enumerate(usual.bottoms)]
            with contextlib.suppress(RecaffeError):
                one = dataclasses.replace(usual, bottoms=bottoms, weights=[]).build()
                one.forward()
                one.backward(1)
            with contextlib.suppress(RecaffeError):
                one = usual.build()
                for index in changed:
                    one.bottoms[index].reshape(shape)
                one.forward()
