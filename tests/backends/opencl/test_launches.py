"""Replaying a plan, cutting it short for a watchdog, and timing it."""

import itertools

import numpy as np
import pytest

from recaffe.backends.base import Options
from recaffe.backends.opencl import driver, replay, watchdog
from recaffe.backends.opencl.plans import Plan
from recaffe.errors import DeviceError
from recaffe.graph.tensor import Function, Graph
from tests.backends.opencl.test_device import read
from tests.backends.opencl.test_kernels import SMALL, check


def counter(backend):
    """A program of several launches that adds 2 to its input's one element, and that input."""
    view, graph = backend.empty((1,)), Graph()
    backend.upload(view, np.zeros(1))
    x = graph.input((1,))
    step = (x * 0 + graph.constant(np.ones(2))).sum([0])
    function = Function([x], graph.nodes, [], [(x, x + step)])
    return backend.compiler(Options()).compile(function, [view]), view


def test_later_runs_make_no_launch_from_python(backend, monkeypatch):
    program, view = counter(backend)
    program.run([view])
    monkeypatch.delattr(driver, "enqueue")
    other = backend.empty((1,))
    backend.upload(other, np.full(1, 10))
    for each in (view, other, view):
        program.run([each])
    assert [*read(backend, view), *read(backend, other)] == [6, 12]


@pytest.mark.parametrize("earlier_runs", [0, 1])
def test_a_refused_launch_is_an_error_and_none_follows_it(backend, monkeypatch, earlier_runs):
    made, init = [], replay.Replay.__init__
    monkeypatch.setattr(replay.Replay, "__init__", lambda *a: made.append(a[0]) or init(*a))
    program, view = counter(backend)
    program.run([view])
    made[0]._table[0, replay._LOCAL_SIZE], made[0]._has_run = 3, bool(earlier_runs)
    with pytest.raises(DeviceError, match="clEnqueueNDRangeKernel failed: INVALID_WORK_GROUP_SIZE"):
        program.run([view])
    assert read(backend, view) == 2


@pytest.mark.parametrize("times_events", [True, False])
def test_every_step_takes_some_time_by_either_clock(limited, times_events):
    backend, timings = limited(times_events=times_events), []
    program, view = counter(backend)
    program.run([view], 0, timings)
    assert len(timings) > 1
    assert all(timing.seconds > 0 for timing in timings)
    assert read(backend, view) == 2


def test_boxes_hold_each_group_once_and_keep_to_the_limit():
    random = np.random.default_rng(0)
    for _ in range(200):
        groups, most = tuple(random.integers(0, 9, 3).tolist()), random.uniform(1, 1500)
        seen = np.zeros(groups, int)
        for start, counts in watchdog.boxes(groups, 1000, most):
            seen[
                tuple(itertools.starmap(slice, zip(start, np.add(start, counts), strict=True)))
            ] += 1
            assert np.prod(counts) == 1 or np.prod(counts) * 1000 / seen.size <= most
        assert (seen == 1).all()


def test_launches_in_parts_give_the_same_results(limited, force, monkeypatch):
    force(Plan(SMALL, 3))
    starts, words = [], replay.Command.words
    monkeypatch.setattr(replay.Command, "words", lambda c: starts.append(c.box.start) or words(c))
    check(limited(longest_launch=1e5, units=64).name, ((2, 16, 9, 8), 24, 2, 3, 1, 1))
    assert np.max(starts, 0).all(), "every axis was cut"
