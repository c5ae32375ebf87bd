"""Every kind of layer, and random nets of them, through ONNX."""

import dataclasses

import numpy as np
import pytest

from recaffe.convert.to_onnx import to_onnx
from recaffe.formats.caffe.schema import pb
from tests.convert.nets import random_net
from tests.convert.runtimes import assert_same_outputs, free_axes, onnx_runtime, resized
from tests.differential.recipes import RECIPES
from tests.layers.gradient_cases import all_cases
from tests.support.layers import Case, spread

pytestmark = pytest.mark.usefixtures("on_reference")

MORE_CASES = [
    Case("Accuracy", "accuracy_param { top_k: 2 }", [(4, 5), [0, 4, 2, 1]]),
    Case("ArgMax", "argmax_param { top_k: 2 out_max_val: true }"),
    Case("ArgMax", "argmax_param { axis: 1 }"),
    Case("ArgMax", "argmax_param { top_k: 10 out_max_val: true }"),
    Case("Threshold", "threshold_param { threshold: 0.3 }"),
    Case("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
    # The last window overhangs, lies wholly outside, or leaves a remainder.
    Case("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }", [(2, 2, 6, 7)]),
    Case("Pooling", "pooling_param { pool: AVE kernel_size: 1 stride: 3 }", [(2, 2, 5, 6)]),
    Case("Pooling", "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }", [(2, 2, 6, 7)]),
    Case("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", [np.ones((2, 1, 3, 4))], tops=2),
    Case("Convolution", "convolution_param { num_output: 2 kernel_size: 4 stride: 3 }"),
    Case("Convolution", "convolution_param { num_output: 2 kernel_size: 2 axis: 2 }"),
    Case(
        "Deconvolution",
        "convolution_param { num_output: 2 kernel_size: 3 stride: 2 pad: 1 dilation: 2 }",
    ),
]
CASES = [
    dataclasses.replace(case, phase=pb.TEST)
    for case in all_cases() + MORE_CASES
    if case.type not in ("MultiBoxLoss", "CtcLoss", "RegionLoss", "Yolov3")
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_layer_gives_our_outputs_at_any_batch_size(case):
    one = case.build()
    if case.type in ("BatchNorm", "BN"):
        for weight in one.weights:
            weight.data[...] = np.abs(weight.data)
    inputs = {name: one.net.blobs[name].data.copy() for name in one.net.inputs}
    model = to_onnx(one.net)
    batches = [inputs]
    if case.type != "BatchReindex":
        batches += [resized(model, inputs, size) for size in (1, 5)]
    assert_same_outputs(one.net, model, batches)
    if case.type not in ("Parameter", "LSTMUnit") and "bn_mode: LEARN" not in case.settings:
        assert free_axes(model.graph.input[0])


def test_a_filter_may_keep_no_row():
    net = Case("Filter", "", [(3, 2), (3,)], phase=pb.TEST).build().net
    batches = [{"x0": spread(3, 2), "x1": np.float32(keep)} for keep in ([0, 0, 0], [0, 1, 0])]
    assert_same_outputs(net, to_onnx(net), batches)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_net_gives_our_outputs(seed):
    net, inputs = random_net(seed, RECIPES)
    model = to_onnx(net)
    assert_same_outputs(net, model, [inputs, resized(model, inputs, 4)], [onnx_runtime], 1e-3)
