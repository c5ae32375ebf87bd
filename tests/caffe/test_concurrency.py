"""Nets in threads, and in workers started after the parent has used one."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import caffe
import recaffe
from tests.support.pycaffe import build, conv, fc, given, in_place, noise, pool, write

PARTS = (
    given("data", 2, 8, 24, 24),
    conv("c1", "data", 32),
    in_place("ReLU", "r", "c1"),
    conv("c2", "c1", 32),
    pool("p", "c2", "pool: AVE global_pooling: true"),
    fc("f", "p"),
)
WORKERS = """
import multiprocessing, sys
import numpy as np
import caffe

def score(size):
    global net
    if "net" not in globals() or size % 2:  # A forked worker also uses its parent's very net.
        net = caffe.Net("net.prototxt", "weights", caffe.TEST)
    net.blobs["data"].reshape(2, 8, size, size)
    return net.forward(data=np.random.RandomState(size).randn(2, 8, size, size))["f"].copy()

if __name__ == "__main__":
    expected = score(24)
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        found = pool.map_async(score, [24, 26, 25], 1).get(100)
    assert np.array_equal(found, [expected, score(26), score(25)])
    print("agreed")
"""


def test_separate_nets_run_in_separate_threads(tmp_path, device):
    build(tmp_path, *PARTS).save(tmp_path / "weights")

    def work(number):
        net = caffe.Net(tmp_path / "net.prototxt", caffe.TEST, weights=tmp_path / "weights")
        results = []
        for step in range(12):
            shape = (2, 8, 20 + step % 2, 20 + number)
            net.blobs["data"].reshape(*shape)
            net.params["f"][1].data[...] = step
            results.append(net.forward(data=noise(shape, step))["f"].copy())
        return results

    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(work, range(3)))
    assert np.array_equal(together, [work(number) for number in range(3)])


def test_threads_take_turns_at_one_model(tmp_path, device):
    build(tmp_path, *PARTS).save(tmp_path / "weights")
    model = recaffe.load(tmp_path / "net.prototxt", tmp_path / "weights")
    batches = [noise((1 + seed % 2, 8, 9, 9), seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(model, batches))
    assert np.array_equal(np.concatenate(together), np.concatenate([*map(model, batches)]))


def test_a_pass_releases_the_gil(tmp_path, device):
    """With switching all but off, another thread gets a turn only when a pass lets go."""
    wide = given("data", 4, 32, 48, 48), conv("c", "data", 64), pool("p", "c")
    net, state = build(tmp_path, *wide), {"inside": False, "seen": False}
    net.forward()
    engine, interval = net._net, sys.getswitchinterval()

    def passes():
        for _ in range(200):
            state["inside"] = True
            engine.forward()
            state["inside"] = False
            if state["seen"]:
                return

    sys.setswitchinterval(1000)
    try:
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(passes)
            state["seen"] = state["inside"]
            running.result()
    finally:
        sys.setswitchinterval(interval)
    assert state["seen"]


@pytest.mark.parametrize("method", ["fork", "spawn"] if hasattr(os, "fork") else ["spawn"])
def test_workers_run_nets_after_their_parent_has(tmp_path, device, method):
    if ":" in device and method == "fork":
        pytest.skip("a GPU's driver does not survive a fork")
    build(tmp_path, *PARTS).save(tmp_path / "weights")
    script = write(tmp_path, WORKERS, name="workers.py")
    done = subprocess.run(
        [sys.executable, script, method],
        cwd=tmp_path,
        env=os.environ | {"RECAFFE_THREADS": "2", "GLOG_minloglevel": "2"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.stdout == "agreed\n", done.stderr
