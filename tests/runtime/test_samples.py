"""Telling whether a function mixes the samples of its batch."""

import pytest

from recaffe.graph import functions as fn
from recaffe.graph.passes.prune import prune
from recaffe.graph.samples import work_on_a_sample
from recaffe.graph.tensor import Function, Graph


def work(write, count=4):
    graph = Graph()
    x, w = graph.input((count, 4)), graph.input((4, 4))
    y = write(x, w)
    return work_on_a_sample(prune(Function([x, w], graph.nodes, [y])), [x])


@pytest.mark.parametrize(
    "write",
    [
        lambda x, w: (x @ w) / x.mean([1]),
        lambda x, w: fn.concatenate([x, x * w.slice(0, 0, 1)], 1).reshape((-1, 2, 4)),
        lambda x, w: fn.gather(x, {1: x}),
    ],
)
def test_work_on_each_sample_is_the_same_at_any_size(write):
    assert work(write) == work(write, 2) is not None


@pytest.mark.parametrize(
    "write",
    [
        lambda x, w: x - x.sum([0]),
        lambda x, w: x.transpose(),
        lambda x, w: w @ x,
        lambda x, w: x @ x,
        lambda x, w: x + w,
        lambda x, w: x + x.sum([1]).reshape((4,)),
        lambda x, w: fn.gather(x, {0: x}),
        lambda x, w: fn.concatenate([x, w], 1),
        lambda x, w: w * 2,
    ],
)
def test_mixing_is_found(write):
    assert work(write) is None


def test_a_number_that_follows_the_batch_size_shows():
    assert work(lambda x, w: x / x.shape[0]) != work(lambda x, w: x / x.shape[0], 2)
