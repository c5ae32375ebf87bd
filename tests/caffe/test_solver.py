"""pycaffe's solvers."""

from pathlib import Path

import numpy as np
import pytest

import caffe
from recaffe.errors import DeviceError, FileError, UsageError
from recaffe.solver.place import PLACE
from tests.support import training as t
from tests.support.numbers import assert_close

KINDS = ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"]


@pytest.fixture(autouse=True)
def project(workdir):
    t.small_project()


def weights_of(net):
    return np.concatenate([blob.data.ravel() for blobs in net.params.values() for blob in blobs])


def script(path, weights):
    """Runs under either `caffe`, and returns all that it saw."""
    solver = caffe.get_solver(path)
    solver.net.copy_from(weights)
    out, seen = solver.net.params["out"][0], []
    held = out.data

    def on_gradients_ready():
        seen.append(out.diff.copy())
        out.diff[0] = 0

    solver.step(2)
    seen += [held.copy(), out.diff.copy(), solver.net.blobs["hidden"].diff.copy()]
    held *= 0.5
    solver.step(1)
    solver.add_callback(lambda: seen.append(np.abs(out.diff) + solver.iter), on_gradients_ready)
    solver.step(9)
    seen += [held.copy(), solver.test_nets[0].forward()["loss"].copy(), np.array(solver.iter)]
    return seen


@pytest.mark.parametrize("fields", [{}, {"type": "Adam", "delta": 1e-4, "iter_size": 2}])
def test_a_script_sees_what_it_sees_in_caffe(oracle, device, fields):
    weights = t.write_first_weights()
    arguments = t.write_solver(test_iter=1, test_interval=4, base_lr=0.01, **fields), weights
    pairs = zip(script(*arguments), oracle.call(script, *arguments), strict=True)
    for index, (actual, expected) in enumerate(pairs):
        assert_close(actual, expected, 1e-4, f"array {index}")
    assert not t.snapshot_iterations()


@pytest.mark.parametrize("kind", KINDS)
def test_get_solver_follows_the_file_and_a_class_overrides_it(kind, caplog):
    named = getattr(caffe, f"{kind}Solver")
    solver = caffe.get_solver(Path(t.write_solver(type=kind, momentum=0)))
    assert type(solver) is named and repr(solver).startswith(f"<{kind}Solver at iteration 0")
    other = "Nesterov" if kind == "SGD" else "SGD"
    overriding = named(t.write_solver(type=other, momentum=0))
    assert f"asks for {other}, but {kind}Solver runs {kind}" in caplog.text
    solver.step(2)
    overriding.step(2)
    np.testing.assert_array_equal(weights_of(overriding.net), weights_of(solver.net))


def test_test_nets_share_weights_from_the_start(device):
    solver = caffe.get_solver(t.write_solver(test_iter=1, test_interval=100))
    deployed = caffe.Net("net.prototxt", caffe.TEST)
    solver.share_weights(deployed)
    solver.net.params["out"][0].data[...] = solver.net.params["out"][1].data[...] = 0
    for net in (solver.test_nets[0], deployed):
        assert net.forward()["loss"] == pytest.approx(np.log(3))


def test_passes_by_hand_and_apply_update_equal_steps(device):
    path = t.write_solver(lr_policy="exp", gamma=0.5)
    stepped, by_hand = caffe.get_solver(path), caffe.get_solver(path)
    stepped.step(3)
    for _ in range(3):
        by_hand.net.clear_param_diffs()
        by_hand.net.forward()
        by_hand.net.backward()
        by_hand.apply_update()
    assert (by_hand.iter, by_hand.lr) == (3, pytest.approx(0.05 / 8))
    assert_close(weights_of(by_hand.net), weights_of(stepped.net), 1e-5)


def test_settings_can_be_changed_between_steps():
    solver = caffe.get_solver(t.write_solver(momentum=0))
    solver.step(1)
    before = weights_of(solver.net)
    solver.param.base_lr, solver.param.max_iter = 0, 3
    solver.solve()
    np.testing.assert_array_equal(weights_of(solver.net), before)
    assert t.snapshot_iterations() == [3]


def test_snapshot_restore_and_solve(device):
    solver = caffe.get_solver(t.write_solver())
    solver.step(4)
    solver.snapshot()
    solver.solve()
    expected, held = weights_of(solver.net), solver.net.params["out"][0].data
    solver.restore(Path("run_iter_4.solverstate"))
    np.testing.assert_array_equal(held, t.stored_weights("run_iter_4.caffemodel")["out/0"])
    solver.step(6)
    fresh = caffe.get_solver("solver.prototxt")
    fresh.solve("run_iter_4.solverstate")
    for each in (solver, fresh):
        np.testing.assert_array_equal(weights_of(each.net), expected)


def test_mistakes_raise():
    with pytest.raises(FileError, match=r"absent\.prototxt"):
        caffe.get_solver("absent.prototxt")
    solver = caffe.get_solver(t.write_solver())
    with pytest.raises(TypeError, match="two functions"):
        solver.add_callback(print)
    with pytest.raises(DeviceError, match="Start the processes with mpiexec"):
        caffe.NCCL(caffe.get_solver("solver.prototxt", device="reference"), b"")


def test_rank_and_count_share_out_the_records(monkeypatch):
    monkeypatch.setattr(PLACE, "rank", 0)
    monkeypatch.setattr(PLACE, "size", 1)
    t.write_noise("numbered_db", labels=range(40))
    t.write_net(t.data("numbered_db"))
    caffe.set_solver_rank(1)
    with pytest.raises(UsageError, match="no rank 1 among 1"):
        caffe.get_solver(t.write_solver())
    caffe.set_solver_count(3)
    caffe.set_multiprocess(True)
    assert (caffe.solver_rank(), caffe.solver_count()) == (1, 3)
    solver = caffe.get_solver("solver.prototxt")
    assert solver.net.forward()["label"].tolist() == [1, 4, 7, 10]
    solver.snapshot()
    assert not t.snapshot_iterations()
