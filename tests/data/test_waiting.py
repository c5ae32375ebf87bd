"""The notice that data is the limit. The clock is a fake one."""

import itertools
import types

import pytest

import caffe
from recaffe.layers.data import source
from tests.support import training as t


@pytest.mark.parametrize(("wait", "step", "count"), [(0.3, 0.1, 1), (0.01, 0.39, 0)])
def test_training_that_waits_for_data_says_so_once(workdir, monkeypatch, caplog, wait, step, count):
    times = itertools.accumulate(itertools.cycle([step, wait]))
    monkeypatch.setattr(source, "time", types.SimpleNamespace(perf_counter=lambda: next(times)))
    t.small_project()
    with caplog.at_level("INFO", "recaffe"):
        caffe.get_solver(t.write_solver(), device="reference").step(50)
    assert caplog.text.count("Data is the limit: layer 'data'") == count
    assert caplog.text.count("waits for it 75% of the time. Keep the data on a local SSD") == count
