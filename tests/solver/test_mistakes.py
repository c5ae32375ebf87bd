"""Everyday mistakes in a solver, its data or its command get one clear message."""

import os
from pathlib import Path

import numpy as np
import pytest

from recaffe import backends
from recaffe.errors import DataError, DefinitionError, DivergenceError, FileError
from recaffe.formats.caffe.schema import pb
from recaffe.solver.snapshots import check_folder
from recaffe.solver.solver import Solver
from tests.support import training as t
from tests.support.commands import GLOG_LINE, run
from tests.support.pycaffe import fc, layer

pytestmark = pytest.mark.usefixtures("project")


def refusal(*flags, **fields):
    """All that the command printed beside its log, which must be one line."""
    (message,) = GLOG_LINE.sub("", t.train(*flags, status=1, **fields).stderr).strip().splitlines()
    return message


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lr_policy": None}, "lr_policy is not set; choose one of fixed, step"),
        ({"lr_policy": "Steps"}, 'did you mean "step"'),
        ({"lr_policy": "step", "gamma": 0.1}, '"step" needs a stepsize above 0'),
        ({"lr_policy": "exp", "gamma": -1}, "needs a gamma of 0 or more"),
        ({"lr_policy": "poly", "power": 1, "max_iter": 0}, "needs a max_iter above 0"),
        ({"type": "adam"}, 'did you mean "Adam"'),
        ({"type": "AdaGrad"}, "AdaGrad takes no momentum"),
        ({"type": "Adam", "momentum": 1}, "momentum is 1; it must be at least 0 and below 1"),
        ({"regularization_type": "L3"}, "one of L1, L2"),
        ({"base_lr": float("nan")}, "base_lr is nan"),
        ({"iter_size": 0}, "iter_size is 0; it must be 1 or more"),
        ({"average_loss": 0}, "average_loss is 0"),
        ({"net": None}, "it names no net to train"),
        ({"train_net": "net.prototxt"}, "it has net and train_net"),
        ({"test_net": "net.prototxt"}, "give one test_iter for each"),
        ({"test_iter": 1}, "test_iter but no test_interval"),
        ({"net": "absent.prototxt"}, "absent.prototxt"),
        ({"weights": "absent.caffemodel"}, "absent.caffemodel"),
        ({"base_rl": 1}, "base_lr"),
        ({"snapshot_prefix": "net.prototxt/run"}, "cannot write snapshots in net.prototxt"),
    ],
)
def test_bad_settings_are_refused_before_any_training(fields, message):
    refused = refusal(**fields) if "base_rl" not in fields else t.train(status=1, **fields).stderr
    assert message in refused
    assert "solver.prototxt" in refused or "absent" in refused
    assert not t.snapshot_iterations()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-snapshot a -weights b", "but not both"),
        ("-snapshot absent.solverstate", "absent.solverstate"),
        ("-weights absent.caffemodel", "not found"),
        ("-gpu first", "-gpu takes numbers"),
        ("--device tpu", "no device called 'tpu'"),
    ],
)
def test_bad_flags(flags, message):
    assert message in refusal(*flags.split())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"type": "Adam", "momentum": None}, "which is not set and so is 0"),
        ({"lr_policy": "inv", "gamma": 0.1}, "uses power, which is not set"),
        ({"base_lr": None}, "uses base_lr, which is not set"),
        ({"lr_policy": "multistep", "gamma": 0.1, "stepvalue": [5, 2]}, "put them in order"),
        ({"test_iter": 2, "test_interval": 1}, "66.67% of its 12 records. Set test_iter to 3"),
    ],
)
def test_doubtful_settings_get_a_warning(fields, message):
    assert message in t.train(max_iter=1, **fields).warnings


def test_a_sound_solver_gets_no_warning():
    assert t.train(test_iter=3, test_interval=5, display=1).warnings == ""


def test_a_missing_filler_gets_a_warning_unless_weights_are_loaded():
    weights = t.write_first_weights()
    t.write_net(t.data(), t.smooth().replace('weight_filler { type: "xavier" }', "", 2))
    assert "the weights of 'conv', 'hidden' start at zero" in t.train(max_iter=1).warnings
    assert t.train("-weights", weights, max_iter=1).warnings == ""


def test_without_a_gpu_the_solvers_wish_gives_way_but_the_flag_does_not(monkeypatch):
    monkeypatch.setattr(backends, "gpu_names", list)
    monkeypatch.delenv("RECAFFE_DEVICE", raising=False)
    result = t.train(solver_mode="GPU", max_iter=1)
    assert result.warnings.endswith("but no GPU was found; using the CPU.")
    assert "\n" not in result.warnings and "Use CPU." in result.messages
    assert "no GPU was found" in refusal("-gpu", "0")


def test_a_solver_run_from_another_folder_finds_its_files(workdir, monkeypatch):
    t.write_solver(max_iter=1)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "net.prototxt" in run("caffe", "train", "-solver", "../solver.prototxt").warnings
    assert t.snapshot_iterations() == [1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_solver_saved_on_windows_trains_alike(encoding):
    t.train(max_iter=2)
    expected = t.snapshot_bytes("run_iter_2")
    text = "# 学习率的设置\n\n" + Path("solver.prototxt").read_text().replace(": ", ":\t")
    Path("设置.prototxt").write_text(text, encoding, newline="\r\n")
    Path("run_iter_2.caffemodel").unlink()
    run("caffe", "train", "-solver", "设置.prototxt")
    assert t.snapshot_bytes("run_iter_2") == expected


@pytest.mark.parametrize("fields", [{}, {"iter_size": 2}, {"clip_gradients": 1}])
def test_a_bad_label_stops_training_and_spoils_no_weight(device, fields):
    t.write_noise("bad_db", labels=np.where(np.arange(40) == 17, 3, 0))
    t.write_net(t.data("bad_db"), t.smooth())
    solver = Solver(t.write_solver(**fields))
    solver.step(4 // solver.settings.iter_size)
    before = [blob.data.copy() for blob, _, _ in solver.net.learnables]
    with pytest.raises(DataError, match=r"net.prototxt.*'loss'.*3.*0 to 2"):
        solver.step(1)
    for (blob, _, _), expected in zip(solver.net.learnables, before, strict=True):
        np.testing.assert_array_equal(blob.data, expected)


def write_exploding_net():
    t.write_net(t.data(), fc("a", "data", 1), layer("EuclideanLoss", "loss", "a label"))


def test_a_nan_loss_stops_training_and_keeps_the_last_good_snapshot(device):
    write_exploding_net()
    message = refusal(base_lr=100, max_iter=100, snapshot=2)
    last = t.snapshot_iterations()[-1]
    assert (
        "the loss is not finite: NaN or infinity first shows in 'loss' of layer 'loss'" in message
    )
    assert message.endswith(f"The last snapshot is run_iter_{last}.solverstate.")
    assert all(
        np.isfinite(w).all() for w in t.stored_weights(f"run_iter_{last}.caffemodel").values()
    )


def test_the_first_bad_layer_is_named(device):
    t.write_net(t.data(), fc("a", "data"), layer("Log", "b", "a"), fc("c", "b"), t.scores("c"))
    assert "first shows in 'b' of layer 'b'" in refusal()


def test_weights_ruined_by_the_last_update_are_not_saved():
    write_exploding_net()
    with pytest.raises(DivergenceError, match="no snapshot was taken"):
        Solver(t.write_solver(base_lr=3e38, weight_decay=1e6, max_iter=1)).solve()
    assert not list(Path().glob("run_*"))


def test_a_batch_too_large_for_memory_is_refused_with_advice():
    wide = "convolution_param { num_output: 4096 kernel_size: 1 pad: 60 }"
    t.write_net(t.data(batch=100_000), layer("Convolution", "a", "data", None, wide))
    assert "iter_size" in refusal()


def test_poly_has_no_rate_past_its_end():
    solver = Solver(t.write_solver(lr_policy="poly", power=0.5, max_iter=2))
    with pytest.raises(DefinitionError, match="raise max_iter"):
        solver.step(4)


def test_a_python_layers_exception_is_shown_with_its_traceback(workdir):
    Path("faulty.py").write_text(
        "import caffe\n"
        "class Faulty(caffe.Layer):\n"
        "    def setup(self, bottom, top): pass\n"
        "    def reshape(self, bottom, top): top[0].reshape(1)\n"
        "    def forward(self, bottom, top): 1 / 0\n"
    )
    t.write_net(layer("Python", "a", "", None, 'python_param { module: "faulty" layer: "Faulty" }'))
    with t.Job(t.train_words()) as job:
        log = job.finish(1)
    assert 'faulty.py", line 5, in forward' in log and "ZeroDivisionError" in log


def test_a_folder_that_refuses_snapshots_is_tried_once(monkeypatch):
    """On Windows, `tempfile` would try names there for hours."""
    tries, real_open = [], os.open

    def refusing(path, *arguments, **keywords):
        if "locked" not in os.fspath(path):
            return real_open(path, *arguments, **keywords)
        tries.append(path)
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "open", refusing)
    monkeypatch.delattr("tempfile.TemporaryFile")
    with pytest.raises(FileError, match="cannot write snapshots in locked: Permission denied"):
        check_folder(pb.SolverParameter(snapshot_prefix="locked/run"), "solver.prototxt")
    assert len(tries) == 1
