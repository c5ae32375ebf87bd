"""Whole nets: training, replay, precisions and failures."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import caffe
from benchmarks import nets
from recaffe.backends.base import Options
from recaffe.errors import DataError, DeviceError, DivergenceError
from recaffe.solver.solver import Solver
from recaffe.workflows.launch import TrainingJob, launch
from tests.backends.cuda.emulator import Emulator
from tests.support import pycaffe as p
from tests.support import training as t
from tests.support.numbers import assert_close

pytestmark = pytest.mark.usefixtures("workdir")


def trained(device, precision="float32", steps=6, **fields):
    solver = caffe.get_solver(t.write_solver(**fields), device=device, precision=precision)
    solver.step(steps)
    return {name: blobs[0].data.copy() for name, blobs in solver.net.params.items()}


def test_replayed_steps_follow_the_rate_the_data_and_the_random_counter(cuda):
    dropout = p.in_place("Dropout", "drop", "hidden")
    t.small_project(p.fc("hidden", "data", 6) + dropout + p.fc("out", "hidden") + t.scores("out"))
    fields = {"lr_policy": "exp", "gamma": 0.7}
    actual, again = (trained("cuda:0", **fields) for _ in range(2))
    for name, expected in trained("reference", **fields).items():
        assert_close(actual[name], expected, 1e-4, name)
        np.testing.assert_array_equal(again[name], actual[name])


def test_a_training_step_is_recorded_once(emulated):
    t.small_project()
    solver = caffe.get_solver(t.write_solver(lr_policy="exp", gamma=0.9), device="cuda:0")
    solver.step(4)
    before = emulated.runtime.recordings
    solver.step(5)
    assert emulated.runtime.recordings == before > 0


@pytest.mark.parametrize(
    ("cuda", "precision", "tolerance"),
    [
        ("emulated", "bf16", 5e-2),
        *[
            pytest.param("real", *case, marks=pytest.mark.gpu)
            for case in [("float32", 1e-3), ("tf32", 2e-2), ("fp16", 2e-2), ("bf16", 5e-2)]
        ],
    ],
    indirect=["cuda"],
)
def test_a_residual_net_trains_as_on_the_reference(cuda, precision, tolerance):
    t.small_project(t.residual())
    actual = trained("cuda:0", precision, 3)
    for name, expected in trained("reference", steps=3).items():
        assert_close(actual[name], expected, tolerance, name)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), [("resnet50", "bf16"), ("googlenet", "float32")])
def test_overlapping_steps_changes_no_bit(real, name, precision):
    Path("net.prototxt").write_text(nets.definition(name, train=True, batch=8))
    path, results = t.write_solver(base_lr=1e-4), []
    # A timed pass runs its steps one after another.
    for timings in (None, []):
        solver = Solver(path, device="cuda:0", options=Options(precision), exposes_blobs=False)
        data, first = solver.net.blobs["data"], solver.net.learnables[0].blob
        data.data[...], before = p.noise(data.shape), first.data.copy()
        solver.net.runner.timings = timings
        solver.step(5)
        results.append([each.blob.data.copy() for each in solver.net.learnables])
        assert (first.data != before).any()
    for overlapped, in_turn in zip(*results, strict=True):
        np.testing.assert_array_equal(overlapped, in_turn)


def test_a_bad_label_is_named(cuda):
    t.write_noise(labels=[0, 1, 2] * 7 + [7] + [0] * 18)
    t.write_net(t.data(), t.smooth())
    with pytest.raises(DataError, match=r"loss.*\b7\b"):
        trained("cuda:0", steps=9)


def test_a_loss_that_is_not_finite_is_named(cuda):
    t.small_project()
    with pytest.raises(DivergenceError, match="base_lr"):
        trained("cuda:0", steps=30, base_lr=1e30)


@pytest.mark.parametrize("spoiled", ["weights", "sums"])
def test_an_overflow_of_fp16_names_its_layer(cuda, tmp_path, spoiled):
    names = "data", "first", "second", "third"
    layers = [p.conv(name, bottom, 8, 1) for bottom, name in itertools.pairwise(names)]
    given = p.given("data", 2, 8, 3, 3)
    net = p.build(tmp_path, given, *layers, device="cuda:0", precision="fp16")
    data = p.noise((2, 8, 3, 3)) * 100
    weights, before = net.params["second"][0].data, net.forward(data=data)["third"].copy()
    kept = weights.copy()
    weights[...] = 1e6 if spoiled == "weights" else 6e4
    with pytest.raises(DivergenceError, match="layer 'second' overflows FP16"):
        net.forward(data=data)
    weights[...] = kept
    assert np.isnan(net.forward(data=data * np.nan)["third"]).all()
    np.testing.assert_array_equal(net.forward(data=data)["third"], before)


@pytest.mark.parametrize(("precision", "count"), [("float32", 1), ("bf16", 0)])
def test_training_in_float32_mentions_the_faster_precisions(emulated, caplog, precision, count):
    t.small_project()
    job = TrainingJob(t.write_solver(max_iter=2), devices=["cuda:0"], options=Options(precision))
    with caplog.at_level("INFO", "recaffe"):
        launch(job)
    assert caplog.text.count("cuda:0 is faster with --precision bf16 or tf32") == count


def test_a_precision_that_the_card_lacks_lists_the_others(install, tmp_path):
    turing = Emulator(None)
    turing.capability = 75
    install(turing)
    with pytest.raises(DeviceError, match=r"no precision 'int8'.*of float32, fp16$"):
        p.build(tmp_path, p.given("data", 1, 2), device="cuda:0", precision="int8")


def test_running_out_of_memory_names_a_batch_that_fits(cuda, tmp_path, monkeypatch):
    total = cuda.memory().total
    # The check before the first pass would refuse it sooner.
    monkeypatch.setattr(cuda, "memory", lambda: None)
    wide = p.conv("wide", "data", 1 << 16, 1)
    side = int((total / 4 / 32 / (1 << 16)) ** 0.5) + 1
    mean = p.pool("mean", "wide", "pool: AVE global_pooling: true")
    net = p.build(tmp_path, p.given("data", 32, 1, side, side), wide, mean, device="cuda:0")
    with pytest.raises(DeviceError, match=r"out of memory.*batch of 8, and 4 times the iter_size"):
        net.forward()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [7, 100_000, 20_000_000])
def test_uploads_keep_their_order_while_the_device_is_busy(real, size):
    busy = [real.empty((1 << 28,)) for _ in range(2)]
    place, array = real.empty((size,)), np.empty(size, np.float32)
    copies = [real.empty((size,)) for _ in range(9)]
    for number, copy in enumerate(copies):
        array[:] = np.arange(size) % 1000 + number
        real.upload(place, array)
        for _ in range(50):
            real.copy(*busy)
        real.copy(place, copy)
    for number, copy in enumerate(copies):
        real.download(copy, array)
        np.testing.assert_array_equal(array, np.arange(size) % 1000 + number)
