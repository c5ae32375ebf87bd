"""What one GPU can show: NCCL with one rank, and MPI with two ranks that share it."""

import pickle
import signal
from pathlib import Path

import numpy as np
import pytest

import caffe
from recaffe import backends
from recaffe.cli.caffe import train as train_command
from recaffe.cli.flags import Parser
from recaffe.solver.parallel import buckets, nccl
from recaffe.workflows import launch as launching
from tests.support import training as t
from tests.support.numbers import assert_close

pytestmark = pytest.mark.gpu
GPU = "cuda:0"


@pytest.fixture(autouse=True)
def gpu(workdir):
    if GPU not in backends.gpu_names():
        pytest.skip("there is no NVIDIA GPU")


def test_nccl_carries_python_values():

    team = nccl.NcclTeam(backends.select(GPU), pickle.loads(pickle.dumps(nccl.new_id())), 0, 1)
    assert team.gather({"名": [1, None]}) == [{"名": [1, None]}]
    assert team.broadcast(np.arange(5)).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 2e-2)])
def test_pycaffes_nccl_with_one_rank_trains_as_a_plain_solver(monkeypatch, bf16, tolerance):
    monkeypatch.setattr(buckets, "SMALLEST_BUCKET", 1)
    t.small_project()
    path = t.write_solver(test_iter=3, test_interval=5)
    plain, joined = (caffe.get_solver(path, device=GPU) for _ in range(2))
    assert caffe.has_nccl()
    team = caffe.NCCL(joined, caffe.NCCL.new_uid(), bf16=bf16)
    team.bcast()
    joined.add_callback(team)
    joined.net.after_backward(team)
    assert len(team._trainer.buckets) > 1
    plain.step(20)
    joined.step(20)
    for name, blobs in plain.net.params.items():
        assert_close(joined.net.params[name][0].data, blobs[0].data, tolerance, name)
    if bf16:
        assert (joined.net.params["out"][0].data != plain.net.params["out"][0].data).any()


def test_the_process_for_a_gpu_trains_as_a_plain_run():
    """`-gpu 0,1` starts these processes. With one GPU there can be only one."""
    t.small_project()
    settings = {"max_iter": 20, "test_iter": 3, "test_interval": 10}
    t.train("-gpu", "0", snapshot_prefix="plain", **settings)
    parser = Parser("caffe train", "")
    train_command.add_flags(parser)
    flags = parser.parse(["-solver", t.write_solver(**settings), "-gpu", "0"])
    vars(flags).update(minloglevel=None, log_dir=None, logtostderr=True)
    assert launching._run_on_gpus(train_command.job_of(flags)) == 0
    t.assert_same_snapshots("run_iter_20", "plain_iter_20", 1e-4)


def test_a_gpu_named_twice_is_refused():
    t.small_project()
    assert "repeats a GPU" in t.train("-gpu", "0,0", status=1).stderr


def test_two_mpi_ranks_on_one_gpu_match_twice_the_batch(launch):
    t.write_clothes()
    settings = {"max_iter": 20, "base_lr": 0.01}
    t.write_net(t.data(batch=16), t.lenet())
    t.train("--device", GPU, snapshot_prefix="alone", **settings)
    t.write_net(t.data(batch=8), t.lenet())
    with launch(2, t.train_words("--device", GPU, **settings)) as job:
        assert f"Use device {GPU}" in job.finish()
    t.assert_same_weights("run_iter_20", "alone_iter_20", 1e-3)


@t.posix_only
def test_a_signal_stops_mpi_ranks_on_a_gpu_with_one_snapshot(launch):
    t.small_project()
    with launch(2, t.train_words("--device", GPU, max_iter=t.ENDLESS, display=50)) as job:
        job.wait_for("lr = ")
        job.ranks()[1].send_signal(signal.SIGTERM)
        assert job.finish().count("Optimization stopped early.") == 1
    (iteration,) = t.snapshot_iterations()
    assert Path(f"run_iter_{iteration}.caffemodel").exists()
