"""Signals, kill -9 and a full disk, on a command in a process of its own."""

import signal
import time
from pathlib import Path

import numpy as np
import pytest

from recaffe.errors import FileError
from recaffe.solver.solver import Solver
from tests.support import training as t
from tests.support.pycaffe import fc

pytestmark = [t.posix_only, pytest.mark.usefixtures("project")]


def start(*flags, **fields):
    return t.Job(t.train_words(*flags, max_iter=t.ENDLESS, display=20, **fields))


def test_a_hang_up_snapshots_and_ctrl_c_stops_where_a_run_resumes_exactly():
    with start() as job:
        job.wait_for("lr = ")
        job.process.send_signal(signal.SIGHUP)
        job.wait_for("Snapshotting solver state")
        job.wait_for("lr = ", job.log.count("lr = ") + 1)
        job.process.send_signal(signal.SIGINT)
        log = job.finish()
    assert (log.count("Optimization stopped early."), log.count("Optimization Done.")) == (1, 1)
    first, last = t.snapshot_iterations()
    expected = t.snapshot_bytes(f"run_iter_{last}")
    Path(f"run_iter_{last}.caffemodel").unlink()
    t.train("-snapshot", f"run_iter_{first}.solverstate", max_iter=last, display=20)
    assert t.snapshot_bytes(f"run_iter_{last}") == expected


def test_the_flags_change_the_effects_and_sigterm_always_snapshots():
    flags = "-sigint_effect", "none", "-sighup_effect", "none"
    with start(*flags, snapshot_after_train=False) as job:
        job.wait_for("lr = ")
        job.process.send_signal(signal.SIGINT)
        job.process.send_signal(signal.SIGHUP)
        job.wait_for("lr = ", job.log.count("lr = ") + 2)
        assert not t.snapshot_iterations()
        job.process.send_signal(signal.SIGTERM)
        assert "Optimization stopped early." in job.finish()
    assert len(t.snapshot_iterations()) == 1


@pytest.mark.parametrize(
    ("kind", "form"),
    [("caffemodel", "BINARYPROTO"), ("solverstate", "BINARYPROTO"), ("solverstate", "HDF5")],
)
def test_kill_9_in_the_middle_of_a_file_leaves_whole_snapshots(kind, form):
    t.write_net(t.data(), fc("wide", "data", 4000), fc("out", "wide"), t.scores("out"))
    fields = {"snapshot": 1, "snapshot_format": form, "base_lr": 1e-4}
    with start(**fields) as job:
        job.wait_for("Snapshotting to", 2)

        def is_caught():
            job.process.suspend()
            t.wait_until(lambda: job.process.status() == "stopped")
            if any(Path().glob(f".*.{kind}*.partial")):
                return True
            job.process.resume()
            return False

        while not is_caught():
            time.sleep(0.001)
        job.process.kill()
        job.finish(-signal.SIGKILL)
    solver = Solver(t.write_solver(**fields))
    states = sorted(Path().glob("run_iter_*.solverstate*"))
    assert states
    for path in states:
        solver.restore(path)
    for path in Path().glob("run_iter_*.caffemodel*"):
        assert len(t.stored_weights(path)) == 4
    solver.step(1)
    assert np.isfinite(solver.progress.loss)


@pytest.mark.parametrize(("form", "ending"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_a_limit_on_the_size_of_files_is_met_before_training(form, ending):
    """The new files would have the old names."""
    import resource

    t.write_net(t.data(), fc("wide", "data", 1000), fc("out", "wide"), t.scores("out"))
    t.train(max_iter=2, snapshot_format=form)
    before, names = t.snapshot_bytes("run_iter_2", ending), {*Path().iterdir(), Path("job.log")}

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    words = t.train_words(max_iter=2, snapshot_format=form, random_seed=2)
    with t.Job(words, preexec_fn=limit) as job:
        log = job.finish(1)
    assert log.splitlines()[-1].startswith(f"run_iter_2.caffemodel{ending}: cannot write")
    assert "Traceback" not in log and "Solving" not in log
    assert t.snapshot_bytes("run_iter_2", ending) == before
    assert set(Path().iterdir()) == names


def test_a_disk_that_fills_between_the_two_files_leaves_the_earlier_pair():
    """A limit on the size of files stands in for the disk. Adam's state is twice the weights."""
    import resource

    t.write_net(t.data(), fc("wide", "data", 1000), fc("out", "wide"), t.scores("out"))
    t.train(max_iter=2, type="Adam")
    before, solver = t.snapshot_bytes("run_iter_2"), Solver(t.write_solver(type="Adam", base_lr=1))
    solver.step(2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (800_000, limits[1]))
    try:
        with pytest.raises(FileError, match=r"^run_iter_2\.solverstate: .* The weights alone"):
            solver.snapshot()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert t.snapshot_bytes("run_iter_2") == before
    (rescued,) = Path().glob("rescued_*")
    assert np.array_equal(t.stored_weights(rescued)["wide/0"], solver.net.learnables[0].blob.read())
