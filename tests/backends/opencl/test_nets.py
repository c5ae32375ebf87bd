"""Whole nets: against real Caffe, in training, and on their way between devices."""

from collections import Counter

import numpy as np
import pytest

from recaffe.backends.opencl import programs
from recaffe.demo import datasets, lenet
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from recaffe.solver.solver import Solver
from tests.backends.pocl import UNOPTIMISED
from tests.differential.compare import compare
from tests.support.numbers import assert_close


@pytest.mark.parametrize("seed", range(3))
def test_random_nets_agree_with_caffe(name, oracle, tmp_path, monkeypatch, seed):
    monkeypatch.setenv("RECAFFE_DEVICE", name)
    counts = Counter(compare(oracle, seed, tmp_path))
    assert counts["strictly"] > 0.9 * counts.total()


def test_lenet_learns_the_same_twice_and_moves_to_another_device(limited, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "_OPTIONS", [x for x in programs._OPTIONS if x != UNOPTIMISED])
    name = limited().name
    settings, _, _ = lenet.prepare(datasets.find(datasets.SAMPLE), tmp_path, 40)
    settings.net_param.layer[0].data_param.batch_size = 16
    settings.test_interval, settings.test_iter[0] = 1000, 1
    weights = []
    for _ in range(2):
        solver = Solver(settings, device=name, exposes_blobs=False)
        solver.step(3)
        weights.append([x.blob.data_memory.copy(x.blob.shape) for x in solver.net.learnables])
    assert all(map(np.array_equal, *weights))
    solver.step(settings.max_iter - 3)
    assert solver.test()["accuracy"] > 0.4

    solver.net.save_weights(tmp_path / "lenet.caffemodel")
    net = Net(settings.net_param, pb.TEST, device=name, exposes_blobs=False)
    net.load_weights(tmp_path / "lenet.caffemodel")
    net.forward()
    loss = net.loss()
    net.move_to("reference")
    net.forward(1)
    assert_close(net.loss(), loss)
