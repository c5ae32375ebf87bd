"""The loop's own logic: its nets, its hooks, and what it puts off on an asynchronous device."""

import logging
import signal
import threading

import numpy as np
import pytest

from recaffe import backends
from recaffe.errors import DataError, UsageError
from recaffe.solver import signals
from recaffe.solver.solver import Solver
from tests.support import training as t
from tests.support.pycaffe import fc, layer

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def asynchronous(monkeypatch):
    """Call it to have the default device treated as one that must not be waited for."""
    return lambda: monkeypatch.setattr(backends.select(), "asynchronous", True)


def test_states_choose_each_nets_layers():
    def probe(name, rule):
        return layer("Reduction", name, "data", None, f"include {{ {rule} }}")

    probes = probe("a", 'stage: "a"') + probe("b", 'stage: "b"') + probe("deep", "min_level: 2")
    t.write_net(t.data(), t.smooth(), probes)
    t.write_net(t.data(), t.smooth(), name="other.prototxt")
    states = 'train_state { stage: "a" } test_state {} test_state { stage: "b" } test_state {}'
    fields = {"test_net": "other.prototxt", "test_iter": [1, 1, 1], "test_interval": 1}
    solver = Solver(t.write_solver(text=states, **fields), level=2)
    assert solver.net.outputs == ["a", "deep", "loss"]
    assert [(net.origin, net.outputs) for net in solver.test_nets] == [
        ("other.prototxt", ["accuracy", "loss"]),
        ("net.prototxt", ["accuracy", "b", "loss"]),
        ("net.prototxt", ["accuracy", "loss"]),
    ]
    with pytest.raises(UsageError, match="no #3"):
        solver.test(3)


def test_weights_reach_a_layer_that_only_the_test_net_has():
    t.write_net(t.data(), t.smooth(), fc("extra", "hidden"))
    weights = t.write_first_weights()
    t.write_net(t.data(), t.smooth(), fc("extra", "hidden", settings=t.TEST))
    solver = Solver(t.write_solver(weights=weights, random_seed=2, test_iter=1, test_interval=1))
    (wired,) = (wired for wired in solver.test_nets[0].layers if wired.name == "extra")
    np.testing.assert_array_equal(wired.weights[0].data, t.stored_weights(weights)["extra/0"])


def test_iter_size_equals_a_larger_batch(device):
    t.train(iter_size=2, snapshot_prefix="halves")
    t.write_net(t.data(batch=8), t.smooth())
    t.train()
    t.assert_same_snapshots("halves_iter_10", "run_iter_10", 1e-5)


def test_the_seed_decides_the_bytes(device):
    def trained(seed):
        t.train(random_seed=seed, max_iter=2)
        return t.snapshot_bytes("run_iter_2")

    assert trained(1) == trained(1) != trained(2)
    assert trained(None) != trained(None)


def test_iterate_pauses_after_each_iteration_and_obeys_a_request():
    solver = Solver(t.write_solver(test_iter=3, test_interval=2, test_initialization=False))
    seen = []
    for progress in solver.iterate(10):
        seen.append((progress.iteration, list(progress.tests[0])))
        assert 0 < progress.loss < 10
        if progress.iteration == 3:
            solver.request(signals.STOP)
    assert seen == [(1, []), (2, []), (3, ["accuracy", "loss"]), (4, ["accuracy", "loss"])]
    solver.step(2)
    assert (solver.iteration, solver.stopped) == (6, False)


def test_debug_info_comes_with_each_display(caplog):
    with caplog.at_level(logging.INFO, "recaffe"):
        Solver(t.write_solver(debug_info=True, display=2)).step(3)
    assert sum("[Forward] Layer out, top blob out" in line for line in caplog.messages) == 2


def test_an_asynchronous_device_gives_the_same_log_and_bytes(asynchronous):
    def outcome():
        result = t.train(display=4, average_loss=3, snapshot=7)
        lines = [line.rpartition("iters)")[2] for line in result.messages]
        return lines, t.snapshot_bytes("run_iter_7"), t.snapshot_bytes("run_iter_10")

    expected = outcome()
    asynchronous()
    assert outcome() == expected


def test_an_asynchronous_device_is_rarely_waited_for_but_never_saves_past_a_fault(asynchronous):
    asynchronous()
    t.write_noise("bad_db", labels=np.where(np.arange(40) == 17, 3, 0))
    t.write_net(t.data("bad_db"), t.smooth())
    solver = Solver(t.write_solver(snapshot=4))
    with pytest.raises(DataError):
        solver.solve()
    assert (solver.iteration, t.snapshot_iterations()) == (8, [4])


def test_signal_handlers_are_put_back_and_need_no_main_thread():
    before, requests = signal.getsignal(signal.SIGINT), []

    def handle():
        with signals.handling({"SIGINT": signals.STOP, "SIGNONE": 1}, requests.append):
            if threading.current_thread() is threading.main_thread():
                signal.raise_signal(signal.SIGINT)
        requests.append("done")

    handle()
    thread = threading.Thread(target=handle)
    thread.start()
    thread.join()
    assert (requests, signal.getsignal(signal.SIGINT)) == ([signals.STOP, "done", "done"], before)
