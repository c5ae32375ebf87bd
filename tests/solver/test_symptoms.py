"""Training, loading and backward say why they will go nowhere."""

from pathlib import Path

import numpy as np
import pytest

import caffe
from recaffe.solver.solver import Solver
from tests.support import training as t
from tests.support.pycaffe import build, conv, fc, given, in_place, layer, noise

pytestmark = pytest.mark.usefixtures("project")
FROZEN, LIVE = (f"batch_norm_param {{ use_global_stats: {word} }}" for word in ("true", "false"))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def train(*body, batch=4, **fields):
    t.write_net(t.data(batch=batch), *body)
    Solver(t.write_solver(**fields)).step(30)


def test_a_sound_run_has_no_warning(caplog):
    train(fc("out", "data"), in_place("BatchNorm", "norm", "out"), t.scores("out"), batch=8)
    assert not warnings(caplog)


def test_a_loss_at_the_clamp_is_explained_once(caplog):
    train(fc("out", "data"), t.scores("out"), base_lr=1e4, weight_decay=0, momentum=0.99)
    (message,) = warnings(caplog)
    assert "layer 'loss'" in message and "87.3365" in message


def test_a_large_sum_of_small_losses_is_no_symptom(caplog):
    loss = layer("SoftmaxWithLoss", "loss", "out label", None, "loss_param { normalization: NONE }")
    train(fc("out", "data"), loss, batch=40, base_lr=1e-6)
    assert not warnings(caplog)


def test_training_notices_data_sorted_by_class(caplog):
    t.write_noise("sorted", 48, np.arange(48) // 16)
    t.write_net(t.data("sorted", 8), fc("out", "data"), t.scores("out"))
    Solver(t.write_solver(base_lr=1e-3)).step(20)
    (message,) = warnings(caplog)
    assert "6 of its first 6 batches hold one class" in message


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (in_place("BatchNorm", "norm", "out", FROZEN), "statistics of 'norm' are empty"),
        (in_place("Softmax", "twice", "out"), "applies softmax again"),
    ],
)
def test_training_warns_of_what_summary_does(caplog, body, message):
    train(fc("out", "data"), body, t.scores("out"), base_lr=1e-9)
    assert message in warnings(caplog)[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (in_place("BatchNorm", "norm", "x", LIVE), "depend on the rest of its batch"),
        (conv("c", "x", 2, 5).replace("pad: 2", "stride: 2"), "larger than the padded input"),
    ],
)
def test_loading_warns_of_what_summary_does(caplog, body, message):
    build(Path(), given("x", 2, 3, 4, 4), body)
    (found,) = warnings(caplog)
    assert message in found


def test_loading_warns_of_weights_that_are_empty_or_not_finite(caplog):
    net = build(Path(), given("x", 2, 3), fc("y", "x"), in_place("BatchNorm", "norm", "y"))
    net.params["y"][0].data[0, 0] = np.nan
    net.save("weights")
    net.copy_from("weights")
    first, second = warnings(caplog)
    assert "layer 'y' (InnerProduct): weights holds NaN or infinity" in first
    assert "statistics of 'norm' are empty" in second


LOSS = layer("Reduction", "loss", "y", None, "loss_weight: 1")


@pytest.mark.parametrize(
    ("head", "tail", "phase", "diffs", "is_explained"),
    [
        ("", "", caffe.TEST, None, True),
        ("", "", caffe.TRAIN, None, True),
        ("", LOSS, caffe.TEST, None, True),
        ("", LOSS, caffe.TRAIN, ["x"], True),
        ("", LOSS, caffe.TRAIN, ["y"], False),
        ("force_backward: true\n", "", caffe.TEST, None, False),
    ],
)
def test_backward_explains_zeros_once(caplog, head, tail, phase, diffs, is_explained):
    net = build(Path(), head, given("x", 2, 3), fc("y", "x"), tail, phase=phase)
    net.forward(x=noise((2, 3)))
    net.backward(diffs)
    net.backward(diffs)
    assert ["force_backward: true" in text for text in warnings(caplog)] == [True] * is_explained
