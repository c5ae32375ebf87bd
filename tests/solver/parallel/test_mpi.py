"""`mpiexec -n 2 caffe train`."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks.scaling import TWO_HOSTS
from recaffe.formats.caffe.solver_state import read_solver_state
from tests.support import training as t
from tests.support.commands import run
from tests.support.numbers import assert_close, relative_error
from tests.support.pycaffe import fc, in_place


def outputs(log, kind="Test"):
    return [float(value) for value in re.findall(rf"{kind} net output #\d: \w+ = (\S+)", log)]


def write_lenet(batch):
    test = t.data("test_db", 10, t.TEST)
    t.write_net(t.data(batch=batch, rule=t.TRAIN), test, t.lenet())


def write_wide_net():
    """Large enough for two buckets, with statistics and random numbers."""
    norm = in_place("BatchNorm", "norm", "a") + in_place("Dropout", "drop", "a")
    t.small_project(fc("a", "data", 512) + norm + fc("b", "a", 1100) + fc("c", "b") + t.scores("c"))


def endless(launch):
    t.small_project()
    return launch(2, t.train_words(max_iter=t.ENDLESS, display=20))


def test_two_ranks_end_on_the_weights_of_one_process_at_twice_the_batch(launch, device):
    t.write_clothes(records=200)
    t.write_clothes("test_db", 70)
    fields = {"max_iter": 20, "base_lr": 0.01, "display": 10, "test_iter": 5, "test_interval": 10}
    write_lenet(16)
    alone = t.train(snapshot_prefix="alone", **fields)
    write_lenet(8)
    with launch(2, t.train_words(**fields)) as job:
        log = job.finish()
    t.assert_same_weights("run_iter_20", "alone_iter_20", 1e-3)
    # Each test reads on from the last, so the ranks' shares must leave no gap.
    assert outputs(log) == pytest.approx(outputs(alone.stderr), rel=1e-3)
    assert "Training on 2 rank(s)" in log
    assert (log.count("Solving"), log.count("Snapshotting solver state")) == (1, 1)


def test_two_ranks_resume_exactly(launch, device):
    write_wide_net()
    fields = {"base_lr": 0.001, "snapshot": 4, "test_iter": 3, "test_interval": 3, "type": "Adam"}
    with launch(2, t.train_words(**fields)) as job:
        unbroken = job.finish()
    assert "in 2 bucket(s)" in unbroken
    expected = t.snapshot_bytes("run_iter_10")
    Path("run_iter_10.caffemodel").unlink()
    with launch(2, t.train_words("-snapshot", "run_iter_4.solverstate", **fields)) as job:
        assert outputs(job.finish()) == outputs(unbroken)[-4:]
    assert t.snapshot_bytes("run_iter_10") == expected


def test_a_snapshot_resumes_with_another_number_of_ranks(launch):
    t.small_project(batch=6)
    t.train(snapshot=4, snapshot_prefix="alone")
    t.write_net(t.data(batch=2), t.smooth())
    with launch(3, t.train_words("-snapshot", "alone_iter_4.solverstate", max_iter=7)) as job:
        job.finish()
    t.write_net(t.data(batch=6), t.smooth())
    t.train("-snapshot", "run_iter_7.solverstate")
    t.assert_same_snapshots("run_iter_10", "alone_iter_10", 1e-4)


def test_gradients_can_travel_as_bf16(launch):
    t.small_project(batch=8)
    t.train(snapshot_prefix="alone")
    t.write_net(t.data(batch=4), t.smooth())
    with launch(2, t.train_words("--gradient_precision=bf16")) as job:
        job.finish()
    actual, exact = (t.stored_weights(f"{stem}_iter_10.caffemodel") for stem in ("run", "alone"))
    assert 1e-5 < relative_error(actual["out/0"], exact["out/0"]) < 1e-2


def test_batch_norms_statistics_are_those_of_all_ranks(launch):
    t.small_project(in_place("BatchNorm", "norm", "data") + t.smooth(), batch=8)
    t.train(snapshot_prefix="alone")
    Path("net.prototxt").write_text(Path("net.prototxt").read_text().replace("size: 8", "size: 4"))
    with launch(2, t.train_words()) as job:
        job.finish()
    actual, exact = (t.stored_weights(f"{stem}_iter_10.caffemodel") for stem in ("run", "alone"))
    assert_close(actual["norm/0"], exact["norm/0"], 1e-5)


@t.posix_only
@pytest.mark.parametrize(
    ("target", "name"), [("launcher", "SIGINT"), ("launcher", "SIGTERM"), ("rank 1", "SIGTERM")]
)
def test_a_signal_stops_all_ranks_with_one_snapshot(launch, target, name):
    with endless(launch) as job:
        job.wait_for("lr = ")
        (job.process if target == "launcher" else job.ranks()[1]).send_signal(getattr(signal, name))
        log = job.finish()
    assert log.count("Optimization stopped early.") == log.count("Snapshotting solver state") == 1
    (last,) = t.snapshot_iterations()
    (position,) = read_solver_state(f"run_iter_{last}.solverstate").extra["nets"]
    assert position["layers"]["data#1"]["consumed"] == 2 * 4 * last


@t.posix_only
@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_rank_dies_the_job_ends_and_the_last_snapshot_resumes(launch, victim):
    with endless(launch) as job:
        job.wait_for("lr = ")
        ranks = job.ranks()
        ranks[1].send_signal(signal.SIGHUP)
        t.wait_until(t.snapshot_iterations)
        ranks[victim].kill()
        job.finish(status=None)
        survivor = ranks[1 - victim]
        t.wait_until(lambda: not survivor.is_running() or survivor.status() == psutil.STATUS_ZOMBIE)
    (last,) = t.snapshot_iterations()
    t.train("-snapshot", f"run_iter_{last}.solverstate", max_iter=last + 1)
    assert t.snapshot_iterations() == [last, last + 1]


def test_bad_data_on_one_rank_ends_the_job_with_its_message(launch):
    t.write_noise(labels=np.where(np.arange(40) == 27, 9, 0))
    t.write_net(t.data(), t.smooth())
    with launch(2, t.train_words(snapshot=1)) as job:
        log = job.finish(status=None)
    assert re.search(r"^Rank 1: net.prototxt.*'loss'.*9.*0 to 2", log, re.MULTILINE)
    assert "Traceback" not in log
    assert t.snapshot_iterations() == [1, 2, 3]


def test_a_mistake_in_the_files_is_told_once(launch):
    with launch(2, t.train_words(lr_policy=None)) as job:
        assert job.finish(status=1).count("lr_policy is not set") == 1


def test_ranks_with_different_settings_are_refused(launch):
    t.small_project()
    second = [":", "-n", "1", *t.train_words(name="other.prototxt", max_iter=11)]
    with launch(1, [*t.train_words(), *second]) as job:
        assert "Ranks 0 and 1 differ in their max_iter" in job.finish(status=None)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux binds to cores")
def test_ranks_on_one_machine_divide_its_cores(launch, monkeypatch):
    monkeypatch.delenv("RECAFFE_THREADS", raising=False)
    cores = os.sched_getaffinity(0)
    with endless(launch) as job:
        job.wait_for("lr = ")
        first, second = ({*rank.cpu_affinity()} for rank in job.ranks())
    assert len(first) == len(second) == max(len(cores) // 2, 1)
    assert first.isdisjoint(second) or len(cores) == 1


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launcher_without_mpi4py_is_refused(workdir, monkeypatch, variable):
    t.small_project()
    monkeypatch.setenv(variable, "4")
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    message = t.train(status=1).stderr
    assert "one of 4 processes" in message and 'pip install "recaffe[mpi]"' in message
    run("caffe", "train", "-solver", "solver.prototxt", "--nodistributed")
    assert t.snapshot_iterations() == [10]


def test_a_launcher_that_mpi_does_not_understand_is_refused(launch):
    with t.Job(t.train_words(), environment={"SLURM_STEP_NUM_TASKS": "4"}) as job:
        assert "started 4 processes, but MPI sees 1" in job.finish(1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs network namespaces")
def test_two_hosts_train_over_tcp(launch, require):
    require(shutil.which("ip", path=f"{os.defpath}:/usr/sbin:/sbin"), "install iproute2")
    if subprocess.run(["unshare", "-rnmpf", "--mount-proc", "true"]).returncode:
        pytest.skip("this system allows no namespaces")
    t.write_clothes(records=160)
    t.write_net(t.data(batch=16), t.lenet())
    t.train(snapshot_prefix="alone", base_lr=0.01)
    t.write_net(t.data(batch=8), t.lenet())
    with t.Job([TWO_HOSTS, t.find_mpiexec(), *t.train_words(base_lr=0.01)]) as job:
        log = job.finish()
    t.assert_same_weights("run_iter_10", "alone_iter_10", 1e-3)
    size, sent = (int(re.search(p, log)[1]) for p in (r"average (\d+) bytes", r"sent: (\d+)"))
    assert 10 * size < sent < 14 * size
