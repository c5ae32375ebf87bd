"""recaffe deploy."""

import numpy as np
import pytest

import caffe
from recaffe.formats.caffe.prototxt import parse_net, read_net
from tests.support.commands import run
from tests.support.datasets import noise, write_database
from tests.support.numbers import assert_close
from tests.support.pycaffe import conv, fc, given, in_place, layer, write


def deployed(*arguments):
    return parse_net(run("recaffe", "deploy", *arguments).stdout)


def wiring(net):
    return [(each.type, " ".join(each.bottom), " ".join(each.top)) for each in net.layer]


@pytest.mark.parametrize(
    ("training", "by_hand", "shape"),
    [
        ("examples/mnist/lenet_train_test", "examples/mnist/lenet", "1,28,28"),
        ("examples/cifar10/cifar10_quick_train_test", "examples/cifar10/cifar10_quick", "3x32x32"),
        ("models/bvlc_alexnet/train_val", "models/bvlc_alexnet/deploy", "3,227,227"),
        ("models/bvlc_googlenet/train_val", "models/bvlc_googlenet/deploy", None),
    ],
)
def test_it_writes_what_bvlc_wrote_by_hand(corpus, training, by_hand, shape):
    folder = corpus / "BVLC+caffe"
    ours = deployed(folder / f"{training}.prototxt", *[f"--shape={shape}"] * bool(shape))
    theirs = read_net(folder / f"{by_hand}.prototxt")
    assert wiring(ours) == wiring(theirs)
    sizes = [list(net.layer[0].input_param.shape[0].dim) for net in (ours, theirs)]
    assert sizes[0] == [1, *sizes[1][1:]]
    assert "filler" not in str(ours) and "lr_mult" not in str(ours)


def test_real_caffe_runs_it_and_gets_the_test_phases_scores(oracle, tmp_path):
    def forward(model, weights, x):
        return caffe.Net(model, weights, caffe.TEST).forward(data=x)

    write_database(tmp_path / "db", noise(4, 3, 9, 9), [0, 1, 2, 0])
    source = f'data_param {{ source: "{(tmp_path / "db").as_posix()}" batch_size: 4 }}'
    shared = 'param { name: "w" lr_mult: 2 } param { lr_mult: 2 }'
    path = write(
        tmp_path,
        layer(
            "Data",
            "data",
            "",
            "data label",
            source + "transform_param { crop_size: 6 scale: 0.01 }",
        ),
        conv("c1", "data", 3, settings=shared),
        in_place("Dropout", "drop", "c1"),
        conv("c2", "c1", 3, settings=shared),
        fc("helper", "c1"),
        layer("SoftmaxWithLoss", "helper_loss", "helper label", None, "loss_weight: 0.3"),
        fc("f", "c2"),
        layer("Accuracy", "accuracy", "f label", None, "include { phase: TEST }"),
        layer("SoftmaxWithLoss", "loss", "f label"),
    )
    net = caffe.Net(path, caffe.TEST, device="reference")
    net.save(tmp_path / "weights")
    blobs = net.forward(["data", "f"])
    run("recaffe", "deploy", path, tmp_path / "deploy", "--batch=4")
    outputs = oracle.call(forward, tmp_path / "deploy", tmp_path / "weights", blobs["data"])
    assert list(outputs) == ["prob"]
    assert_close(outputs["prob"], np.exp(blobs["f"]) / np.exp(blobs["f"]).sum(1, keepdims=True))


START = given("data", 8, 4), given("label", 8), given("target", 8, 3), fc("f", "data")
KEPT = [("Input", "", "data"), ("InnerProduct", "data", "f")]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (layer("EuclideanLoss", "loss", "f target"), []),
        (layer("SigmoidCrossEntropyLoss", "loss", "f target"), [("Sigmoid", "f", "prob")]),
        (layer("Accuracy", "accuracy", "f label"), []),
        (
            layer("Softmax", "own", "f") + layer("SoftmaxWithLoss", "loss", "f label"),
            [("Softmax", "f", "own")],
        ),
        (
            layer("TanH", "seen", "f")
            + layer("Eltwise", "gap", "f target")
            + layer("HingeLoss", "loss", "f label"),
            [("TanH", "f", "seen")],
        ),
        (
            fc("g", "f")
            + layer("SoftmaxWithLoss", "a", "f label")
            + layer("SoftmaxWithLoss", "b", "g target", None, "loss_weight: 0.1"),
            [("InnerProduct", "f", "g"), ("Softmax", "f", "prob"), ("Softmax", "g", "g_prob")],
        ),
    ],
    ids=["regression", "multi-label", "no loss", "own softmax", "other outputs", "two tasks"],
)
def test_each_kind_of_ending(tmp_path, ending, expected):
    assert wiring(deployed(write(tmp_path, *START, ending))) == KEPT + expected


def test_constants_are_not_taken_for_inputs(tmp_path):
    ones = "dummy_data_param { shape { dim: 3 } data_filler { value: 1 } }"
    ending = layer("Bias", "sum", "f ones") + layer("EuclideanLoss", "loss", "sum target")
    net = deployed(write(tmp_path, layer("DummyData", "ones", "", None, ones), *START, ending))
    assert wiring(net) == [("DummyData", "", "ones"), *KEPT, ("Bias", "f ones", "sum")]
    assert net.layer[0].dummy_data_param.data_filler[0].value == 1


def test_data_and_a_loss_that_only_training_has_count(tmp_path):
    only = " include { phase: TRAIN }"
    data = layer("Data", "d", "", "data label", 'data_param { source: "gone" }' + only)
    loss = layer("SoftmaxWithLoss", "loss", "f label", None, only)
    net = deployed(write(tmp_path, data, fc("f", "data"), loss), "--shape=4")
    assert wiring(net) == [*KEPT, ("Softmax", "f", "prob")]


def test_a_deploy_definition_stays_as_it_is(tmp_path):
    path = write(tmp_path, *START, layer("SoftmaxWithLoss", "loss", "f label"))
    run("recaffe", "deploy", path, tmp_path / "once")
    assert run("recaffe", "deploy", tmp_path / "once").stdout == (tmp_path / "once").read_text()


def test_batch_norm_uses_its_statistics_and_softmax_its_axis(tmp_path):
    own = in_place("BatchNorm", "bn", "f", "batch_norm_param { use_global_stats: false }")
    loss = layer("SoftmaxWithLoss", "loss", "f label", None, "softmax_param { axis: -1 }")
    *_, norm, head = deployed(write(tmp_path, *START, own, loss)).layer
    assert not norm.batch_norm_param.HasField("use_global_stats")
    assert head.softmax_param.axis == -1


def test_what_cannot_be_done_is_explained(tmp_path):
    data = layer("Data", "d", "", "data label", 'data_param { source: "gone" batch_size: 1 }')
    path = write(tmp_path, data, fc("f", "data"), layer("SoftmaxWithLoss", "loss", "f label"))
    message = run("recaffe", "deploy", path, status=1).stderr
    assert "gone: data source not found" in message and "--shape" in message
    before = path.read_text()
    assert "itself" in run("recaffe", "deploy", path, path, "--shape=3", status=1).stderr
    assert path.read_text() == before
    path = write(tmp_path, *START, layer("MultiBoxLoss", "loss", "f f f label"))
    assert "DetectionOutput" in run("recaffe", "deploy", path, status=1).stderr
