"""Buckets, cores, bfloat16 and the supervisor, each without a transport."""

import functools
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from recaffe.errors import DeviceError
from recaffe.solver.parallel import buckets, cores, mpi
from recaffe.solver.parallel.supervisor import supervise
from recaffe.solver.parallel.team import Team
from recaffe.solver.parallel.trainer import ParallelTrainer
from recaffe.solver.solver import Solver
from tests.support import training as t
from tests.support.numbers import assert_close
from tests.support.pycaffe import fc, in_place


class Alone(Team):
    """A team of one, which keeps a copy of each bucket as it was handed over."""

    rank, size = 0, 1

    def __init__(self):
        self.events = []

    def gather(self, value):
        return [value]

    def broadcast(self, value):
        return value

    def average(self, backend, bucket, bf16, last):
        self.events.append(np.empty(bucket.shape, np.float32))
        backend.download(bucket, self.events[-1])


def tied():
    shared = 'param { name: "w" } param { name: "b" }'
    body = fc("a", "data", 2) + fc("b", "a", 2, shared) + in_place("TanH", "tanh", "b")
    return body + fc("c", "b", 2, shared) + fc("d", "c", 200) + fc("e", "d") + t.scores("e")


@pytest.mark.parametrize("body", [t.residual, tied])
@pytest.mark.parametrize("fields", [{}, {"iter_size": 2, "clip_gradients": 0.5}])
def test_backward_in_buckets_trains_as_backward_in_one(workdir, device, monkeypatch, body, fields):
    monkeypatch.setattr(buckets, "SMALLEST_BUCKET", 1)
    t.small_project(body())
    t.train(snapshot_prefix="whole", max_iter=4, **fields)
    solver = Solver(t.write_solver(max_iter=4, **fields), exposes_blobs=False)
    assert len(ParallelTrainer(solver, Alone()).buckets) > 1
    solver.solve()
    t.assert_same_snapshots("run_iter_4", "whole_iter_4", 1e-4)


def test_a_bucket_leaves_complete_while_backward_goes_on(workdir, device, monkeypatch):
    monkeypatch.setattr(buckets, "SMALLEST_BUCKET", 1)
    t.small_project(tied())
    solver, team = Solver(t.write_solver()), Alone()
    trainer = ParallelTrainer(solver, team)
    solver.net.runner.watch("before_backward", team.events.append)
    norms = []

    def measure():
        norms.append(sum(np.abs(weight.diff).sum() for weight in solver.optimizer.weights))

    solver.on_gradients_ready.append(measure)
    solver.step(1)
    sent = {i: event for i, event in enumerate(team.events) if isinstance(event, np.ndarray)}
    assert [team.events[i - 1] for i in sent] == [bucket.first for bucket in trainer.buckets]
    assert_close(sum(np.abs(array).sum() for array in sent.values()), norms[0], 1e-5)


def test_callbacks_see_the_average_only_after_the_exchange(workdir, device):
    class Cancelling(Alone):
        def average(self, backend, bucket, bf16, last):
            backend.upload(bucket, np.zeros(bucket.shape, np.float32))

    def look():
        seen.append(bool(solver.optimizer.weights[0].diff.any()))

    t.small_project()
    solver, seen = Solver(t.write_solver()), []
    solver.on_gradients_ready += [look, ParallelTrainer(solver, Cancelling()).exchange, look]
    solver.step(2)
    assert seen == [True, False] * 2


def test_without_layer_wise_reduce_there_is_one_bucket(workdir, monkeypatch):
    monkeypatch.setattr(buckets, "SMALLEST_BUCKET", 1)
    t.small_project(tied())
    solver = Solver(t.write_solver(layer_wise_reduce=False))
    assert len(ParallelTrainer(solver, Alone()).buckets) == 1


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ([[0, 4, 1, 5]] * 2, [[0, 4], [1, 5]]),
        ([[0, 1, 2, 3, 4]] * 2, [[0, 1], [2, 3]]),
        ([[0, 1]] * 3, [[0], [1], [0]]),
        ([[0, 1], [2, 3], [0, 1]], [[0], [2, 3], [1]]),
    ],
)
def test_sharing_cores(masks, expected):
    assert [cores.share(masks, index) for index in range(len(masks))] == expected


def test_bf16_keeps_the_nearest_value_and_never_hides_a_nan():
    values = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
    values *= np.float32(10) ** np.arange(-25, 25, dtype=np.float32).repeat(20)
    assert np.abs(mpi.from_bf16(mpi.to_bf16(values)) / values - 1).max() <= 2**-8
    special = np.array([0xFFFFFFFF, 0x7F800001, 0x7F800000, 0xFF800000, 0], np.uint32)
    restored = mpi.from_bf16(mpi.to_bf16(special.view(np.float32)))
    np.testing.assert_array_equal(restored, [np.nan, np.nan, np.inf, -np.inf, 0])


def work(ending, rank):
    """Rank 1 ends as it is told to, once rank 0 is waiting."""
    if not rank:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        Path("pid").write_text(str(os.getpid()))
        Path("ready").touch()
        time.sleep(t.PATIENCE)
    t.wait_until(Path("ready").exists)
    if ending == "exit":
        sys.exit(3)
    os.kill(
        *{"kill": (os.getpid(), signal.SIGKILL), "signal": (os.getppid(), signal.SIGTERM)}[ending]
    )


@t.posix_only
@pytest.mark.parametrize(("ending", "status"), [("exit", 3), ("kill", None), ("signal", 7)])
def test_the_supervisor_passes_signals_on_and_ends_all_when_one_fails(workdir, ending, status):
    if status:
        assert supervise(functools.partial(work, ending), 2) == status
    else:
        with pytest.raises(DeviceError, match="Rank 1 was ended by signal 9"):
            supervise(functools.partial(work, ending), 2)
    assert not psutil.pid_exists(int(Path("pid").read_text()))
