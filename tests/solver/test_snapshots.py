"""Saving, resuming and fine-tuning."""

import errno
import os
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest

from recaffe.errors import FileError
from recaffe.formats.caffe.solver_state import read_solver_state, write_solver_state
from recaffe.solver import signals
from recaffe.solver.solver import Solver
from tests.support import training as t
from tests.support.pycaffe import fc, in_place, layer, noise

TESTED = {"test_iter": 2, "test_interval": 3, "display": 2, "average_loss": 5}


def write_random_project():
    """Everything random or stateful at once: shuffling, crops, mirrors, dropout and BatchNorm."""
    t.write_noise(records=22)
    t.write_noise("test_db", 12)
    augmented = "crop_size: 6 mirror: true"
    t.write_net(
        t.data(rule=t.TRAIN, transform=augmented, order="shuffle: true"),
        t.data("test_db", rule=t.TEST, transform=augmented),
        fc("hidden", "data", 8),
        in_place("BatchNorm", "norm", "hidden"),
        in_place("Dropout", "drop", "hidden"),
        fc("out", "hidden"),
        t.scores("out"),
    )


def figures(result):
    """The log from iteration 8 on, less its speeds."""
    lines = [line for line in result.messages if line.startswith(("Iteration", "    "))]
    first = next(index for index, line in enumerate(lines) if line.startswith("Iteration 8"))
    return [line.rpartition("iters)")[2] for line in lines[first:]]


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"lr_policy": "multistep", "gamma": 0.5, "stepvalue": [3, 9]}, ""),
        ({"type": "Adam", "iter_size": 2, "random_seed": None, "snapshot_format": "HDF5"}, ".h5"),
    ],
)
def test_a_resumed_run_ends_on_the_same_bytes(workdir, device, fields, ending):
    write_random_project()
    fields = fields | TESTED | {"max_iter": 13, "snapshot": 7}
    unbroken = t.train(**fields)
    expected = t.snapshot_bytes("run_iter_13", ending)
    for path in workdir.glob("run_iter_13.*"):
        path.unlink()
    resumed = t.train("-snapshot", f"run_iter_7.solverstate{ending}", **fields)
    assert t.snapshot_bytes("run_iter_13", ending) == expected
    assert figures(resumed) == figures(unbroken)


def test_a_recurrent_layers_state_is_resumed(workdir, device):
    with h5py.File("steps.h5", "w") as file:
        file["x"], file["y"] = noise((12, 2, 3)), noise((12, 2, 4), 1)
        file["cont"] = np.ones((12, 2), np.float32)
    Path("list.txt").write_text("steps.h5\n")
    source = 'hdf5_data_param { source: "list.txt" batch_size: 3 }'
    lstm = 'recurrent_param { num_output: 4 weight_filler { type: "xavier" } }'
    t.write_net(
        layer("HDF5Data", "data", "", "x cont y", source),
        layer("LSTM", "h", "x cont", None, lstm),
        layer("EuclideanLoss", "loss", "h y"),
    )
    t.train(max_iter=5, snapshot=3)
    expected = t.snapshot_bytes("run_iter_5")
    t.train("-snapshot", "run_iter_3.solverstate", max_iter=5, snapshot=3)
    assert t.snapshot_bytes("run_iter_5") == expected


def test_a_run_stopped_during_a_test_resumes_exactly(workdir):
    write_random_project()
    t.train(**TESTED)
    expected = t.snapshot_bytes("run_iter_10")
    solver = Solver("solver.prototxt", exposes_blobs=False)
    solver.step(6)
    solver.test_nets[0].runner.watch("after_forward", lambda _: solver.request(signals.STOP))
    solver.solve()
    assert (solver.stopped, t.snapshot_iterations()) == (True, [6, 10])
    t.train("-snapshot", "run_iter_6.solverstate", **TESTED)
    assert t.snapshot_bytes("run_iter_10") == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"snapshot": 4}, [4, 8, 10]),
        ({"snapshot": 5}, [5, 10]),
        ({"snapshot": 4, "snapshot_after_train": False}, [4, 8]),
    ],
)
def test_when_snapshots_are_taken(project, fields, expected):
    assert t.train(**fields).stderr.count("Snapshotting solver state") == len(expected)
    assert t.snapshot_iterations() == expected


@pytest.mark.parametrize(
    ("prefix", "stem"), [(None, "solver"), ("新 runs/", "新 runs/solver"), ("a/b/c", "a/b/c")]
)
def test_where_snapshots_go(project, prefix, stem):
    t.train(snapshot_prefix=prefix, max_iter=1)
    state = read_solver_state(f"{stem}_iter_1.solverstate")
    assert Path(state.learned_net) == Path(f"{stem}_iter_1.caffemodel")
    assert Path(state.learned_net).exists()


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_a_pair_that_was_moved_resumes_from_its_own_weights(project, is_overwritten):
    t.train(snapshot=5)
    expected = t.snapshot_bytes("run_iter_10")
    Path("kept").mkdir()
    for path in Path().glob("run_iter_5.*"):
        shutil.move(path, "kept")
    if is_overwritten:
        t.train(max_iter=5, random_seed=2)
    assert "has moved" in t.train("-snapshot", "kept/run_iter_5.solverstate").warnings
    assert t.snapshot_bytes("run_iter_10") == expected


def test_a_state_moved_alone_finds_its_weights_until_they_go(project):
    t.train(max_iter=5)
    Path("kept").mkdir()
    state = shutil.move("run_iter_5.solverstate", "kept")
    assert not t.train("-snapshot", state).warnings
    Path("run_iter_5.caffemodel").unlink()
    assert "Keep the caffemodel beside" in t.train("-snapshot", state, status=1).stderr


def test_resuming_beyond_max_iter_says_to_raise_it(project):
    t.train()
    result = t.train("-snapshot", "run_iter_10.solverstate", max_iter=8)
    assert "Raise max_iter" in result.warnings
    assert "Snapshotting" not in result.stderr


def test_a_state_that_does_not_fit_is_refused(project):
    t.train(max_iter=1)
    resume = "-snapshot", "run_iter_1.solverstate"
    assert "6 blobs of history, but Adam" in t.train(*resume, type="Adam", status=1).stderr
    assert "Nesterov will misread" in t.train(*resume, type="Nesterov", max_iter=2).warnings
    t.write_net(t.data(), t.smooth().replace("num_output: 6", "num_output: 7"))
    assert "is (6, 256), not (7, 256)" in t.train(*resume, status=1).stderr


def test_the_wrong_kind_of_file_is_identified(project):
    t.train(max_iter=1)
    for flag, path in (
        ("-snapshot", "run_iter_1.caffemodel"),
        ("-weights", "run_iter_1.solverstate"),
    ):
        message = t.train(flag, path, status=1).stderr.splitlines()[-1]
        assert message.startswith(path)
        assert "weights" in message and "solver state" in message


def test_a_state_cut_anywhere_is_refused(project):
    t.train(max_iter=1)
    whole = Path("run_iter_1.solverstate").read_bytes()
    solver = Solver(t.write_solver())
    for length in [*range(400), *range(len(whole) - 200, len(whole))]:
        Path("cut").write_bytes(whole[:length])
        with pytest.raises(RuntimeError, match=r"^cut\b"):
            solver.restore("cut")
    assert solver.iteration == 0


@pytest.mark.parametrize(
    "extra",
    [
        {"nets": 3},
        {"nets": [{}]},
        {"nets": [{"seed": "x", "forward_count": 0, "layers": {}, "states": {}}]},
        {"nets": [{"seed": 1, "forward_count": None, "layers": {}, "states": {}}]},
        {"losses": [[1]]},
    ],
)
def test_damaged_positions_are_refused(project, extra):
    t.train(max_iter=1)
    state = read_solver_state("run_iter_1.solverstate")
    state.extra |= extra
    write_solver_state("bad", state)
    assert "bad: its data positions" in t.train("-snapshot", "bad", status=1).stderr


def test_fine_tuning_loads_by_name_and_leaves_frozen_weights(project):
    t.train()
    frozen = t.smooth().replace("lr_mult: 1 ", "lr_mult: 0 ").replace('"out"', '"new"')
    t.write_net(t.data(), frozen)
    result = t.train("-weights", "run_iter_10.caffemodel", snapshot_prefix="tuned", random_seed=2)
    assert "Ignoring source layer out" in result.messages
    assert "no weights for 'new'" in result.warnings
    before, after = (t.stored_weights(f"{stem}_iter_10.caffemodel") for stem in ("run", "tuned"))
    unchanged = [name for name in after if np.array_equal(before.get(name), after[name])]
    assert unchanged == ["conv/0", "hidden/1"]


def test_later_weights_win_and_the_flag_replaces_the_solvers(project):
    for seed, prefix in enumerate("ab"):
        t.train(max_iter=0, snapshot_prefix=prefix, random_seed=seed + 5)
    a, b = "a_iter_0.caffemodel", "b_iter_0.caffemodel"
    for flags, weights, expected in [((), [b, a], a), (("-weights", f"{a},{b}"), "absent", b)]:
        t.train(*flags, max_iter=0, weights=weights)
        assert Path("run_iter_0.caffemodel").read_bytes() == Path(expected).read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("num_output: 6", "num_output: 7", "rename the layer"),
        ('name: "', 'name: "other_', "no layer in it has the name of one in the net"),
    ],
)
def test_weights_that_do_not_fit_are_refused(project, old, new, message):
    weights = t.write_first_weights()
    t.write_net(t.data(), t.smooth().replace(old, new))
    assert message in t.train("-weights", weights, status=1).stderr


@pytest.mark.parametrize(("form", "ending"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_a_pair_from_two_runs_is_refused_unless_the_state_has_no_checksum(project, form, ending):
    t.train(max_iter=2, snapshot_format=form)
    path = f"run_iter_2.solverstate{ending}"
    shutil.copy(path, "kept")
    t.train(max_iter=2, snapshot_format=form, random_seed=2)
    solver = Solver(t.write_solver())
    with pytest.raises(FileError, match=r"kept was not saved with run_iter_2\.caffemodel"):
        solver.restore("kept")
    state = read_solver_state("kept")
    del state.extra["weights_crc32"]
    write_solver_state("kept", state, hdf5=bool(ending))
    solver.restore("kept")
    assert solver.iteration == 2


@pytest.mark.parametrize("failing", range(4))
def test_a_rename_that_fails_puts_the_earlier_pair_back(project, monkeypatch, failing):
    t.train(max_iter=2)
    before, rename, calls = t.snapshot_bytes("run_iter_2"), Path.rename, []

    def unreliable(source, target):
        calls.append(source)
        if len(calls) == failing + 1:
            raise OSError(errno.EACCES, "locked")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", unreliable)
    t.train(max_iter=2, random_seed=2, status=1)
    assert t.snapshot_bytes("run_iter_2") == before
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("snapshot", [0, 5])
@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("a//b", {"snapshot_format": "HDF5"}, "cannot name an HDF5 group"),
        ("out", {"snapshot_format": "HDF5"}, "is repeated"),
        ("fc", {"snapshot_prefix": "x" * 250}, "cannot write"),
        ("fc", {"snapshot_prefix": "taken"}, "it is a folder"),
    ],
)
def test_what_would_fail_a_snapshot_is_found_first(project, snapshot, name, fields, message):
    hidden = fc("hidden", "data").replace('name: "hidden"', f'name: "{name}"')
    t.write_net(t.data(), hidden, fc("out", "hidden"), t.scores("out"))
    os.mkdir("taken_iter_10.solverstate")
    with pytest.raises(FileError, match=message):
        next(Solver(t.write_solver(snapshot=snapshot, **fields)).solving())


def test_a_disk_without_room_is_found_first(project, monkeypatch, caplog):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    Solver(t.write_solver(snapshot=1, max_iter=1000))
    assert "of the 1000 to come" in caplog.text
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    with pytest.raises(FileError, match="has room for none"):
        Solver(t.write_solver(snapshot=1))


def test_a_snapshot_that_fails_all_the_same_is_saved_elsewhere(project):
    solver = Solver(t.write_solver(snapshot=2, snapshot_prefix="gone/run", snapshot_format="HDF5"))
    os.rmdir("gone")
    Path("gone").touch()
    with pytest.raises(FileError, match=r"cannot write.* was saved as rescued_"):
        solver.step(2)
    (rescued,) = Path().glob("rescued_*_iter_2.solverstate")
    resumed = Solver(t.write_solver())
    resumed.restore(rescued)
    for ours, theirs in zip(resumed.net.learnables, solver.net.learnables, strict=True):
        assert np.array_equal(ours.blob.read(), theirs.blob.read())


@pytest.mark.parametrize("iter_size", [1, 2])
def test_a_run_that_ctrl_c_breaks_after_any_pass_ends_on_the_same_bytes(
    workdir, monkeypatch, iter_size
):
    write_random_project()
    path = t.write_solver(iter_size=iter_size, **TESTED)
    unbroken = Solver(path)
    unbroken.step(10)
    unbroken.snapshot()
    expected, solver, passes, breaks = t.snapshot_bytes("run_iter_10"), Solver(path), [], 0

    def interrupting(net):
        run = net.runner._run

        def run_then_interrupt(chosen):
            inputs = run(chosen)
            passes.append(chosen)
            if len(passes) % 3 == 0:
                signal.raise_signal(signal.SIGINT)
            return inputs

        monkeypatch.setattr(net.runner, "_run", run_then_interrupt)

    for net in (solver.net, *solver.test_nets):
        interrupting(net)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    while solver.iteration < 10:
        try:
            solver.step(10 - solver.iteration)
        except KeyboardInterrupt:
            breaks += 1
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    solver.snapshot()
    assert breaks > 3
    assert t.snapshot_bytes("run_iter_10") == expected
