"""FP16 from ordinary weights: its accuracy, its overflows, and training with a loss scale."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import caffe
import recaffe
from recaffe import backends
from recaffe.backends.opencl.executable import OpenClExecutable
from recaffe.errors import DivergenceError
from recaffe.solver import loss_scale
from tests.support.numbers import assert_close, relative_error

NET = """
layer { name: "in" type: "Input" top: "data" top: "label"
        input_param { shape { dim: [4, 8, 6, 6] } shape { dim: 4 } } }
layer { name: "first" type: "Convolution" bottom: "data" top: "first"
        convolution_param { num_output: 8 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "squash" type: "TanH" bottom: "first" top: "squashed" }
layer { name: "second" type: "Convolution" bottom: "squashed" top: "second"
        convolution_param { num_output: 8 kernel_size: 4 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "second" bottom: "label" top: "loss"
        loss_weight: %g }
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_solver(device, precision, loss_weight=1.0):
    with open("net.prototxt", "w") as net, open("solver.prototxt", "w") as settings:
        net.write(NET % loss_weight)
        settings.write(f'net: "net.prototxt" base_lr: {0.1 / loss_weight} lr_policy: "fixed" ')
        settings.write('max_iter: 9 random_seed: 1 snapshot_prefix: "run"')
    solver = caffe.get_solver("solver.prototxt", device=device, precision=precision)
    solver.net.blobs["data"].data[...] = np.random.default_rng(0).standard_normal((4, 8, 6, 6))
    solver.net.blobs["label"].data[...] = [1, 5, 0, 7]
    return solver


def movement(solver, steps=1):
    before = solver.net.params["first"][0].data.copy()
    solver.step(steps)
    return solver.net.params["first"][0].data - before


def test_inference_is_close_and_an_overflow_names_its_layer(name):
    source = new_solver("reference", "float32").net
    source.save("net.caffemodel")
    source.forward()
    net = caffe.Net("net.prototxt", "net.caffemodel", caffe.TEST, device=name, precision="fp16")
    inputs = {blob: source.blobs[blob].data for blob in ("data", "label")}
    net.forward(**inputs)
    assert 1e-5 < relative_error(net.blobs["second"].data, source.blobs["second"].data) < 5e-3

    net.params["second"][0].data[...] *= 1e6
    with pytest.raises(DivergenceError, match="layer 'second' overflows FP16"):
        net.forward(**inputs)
    net.params["second"][0].data[...] /= 1e6
    assert_close(net.forward(**inputs)["loss"], source.blobs["loss"].data, 5e-3)


def test_an_overflow_reaches_only_the_thread_that_caused_it(name):
    new_solver("reference", "float32").net.save("net.caffemodel")
    paths, items = ("net.prototxt", "net.caffemodel"), np.ones((1, 8, 6, 6), np.float32)
    wild, tame = (
        recaffe.load(*paths, device=name, precision="fp16", outputs="first") for _ in range(2)
    )
    backend, run = backends.select(name), OpenClExecutable.run
    expected = tame(items)

    def with_another_caller(executable, timings):
        run(executable, timings)
        if backend.unchecked and threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as other:
                results.append(other.submit(tame, items))

    results = []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DivergenceError, match="overflows"):
        patch.setattr(OpenClExecutable, "run", with_another_caller)
        wild(items * 1e6)
    assert results and all((result.result() == expected).all() for result in results)


@pytest.mark.parametrize("shares_memory", [True, False])
def test_an_overflow_in_a_stream_is_named_at_its_item(limited, shares_memory):
    new_solver("reference", "float32").net.save("net.caffemodel")
    device = limited(shares_memory=shares_memory).name
    paths = "net.prototxt", "net.caffemodel"
    model = recaffe.load(*paths, device=device, precision="fp16", outputs="first")
    items, results = np.ones((4, 1, 8, 6, 6), np.float32), []
    items[2] = 1e6
    with pytest.raises(DivergenceError, match="layer 'first' overflows FP16"):
        results.extend(model.stream(items))
    assert len(results) == 2
    assert_close(model(items[0]), results[0])
    # The item that overflows is started, and never asked for.
    next(model.stream(items[1:]))
    assert_close(model(items[0]), results[0])


@pytest.mark.parametrize("region", ["ACROSS_CHANNELS", "WITHIN_CHANNEL"])
def test_lrn_takes_activations_whose_squares_do_not_fit(name, region):
    with open("net.prototxt", "w") as file:
        file.write((NET % 1).replace('"TanH"', f'"LRN" lrn_param {{ norm_region: {region} }}'))
    exact = caffe.Net("net.prototxt", caffe.TEST, device="reference")
    exact.save("net.caffemodel")
    net = caffe.Net("net.prototxt", "net.caffemodel", caffe.TEST, device=name, precision="fp16")
    for each in (exact, net):
        each.blobs["data"].data[...] = np.random.default_rng(0).uniform(0, 2000, (4, 8, 6, 6))
        each.forward()
    assert_close(net.blobs["second"].data, exact.blobs["second"].data, 1e-2)


def test_the_loss_scale_saves_small_gradients_and_shows_in_no_diff(name, monkeypatch):
    exact, mixed = new_solver("reference", "float32", 1e-6), new_solver(name, "fp16", 1e-6)
    expected = movement(exact)
    assert_close(movement(mixed), expected, 1e-2)
    assert_close(mixed.net.blobs["first"].diff, exact.net.blobs["first"].diff, 1e-2)
    monkeypatch.setattr(loss_scale, "_FIRST", 1.0)
    assert relative_error(movement(new_solver(name, "fp16", 1e-6)), expected) > 0.1


def test_an_overflow_skips_the_update_and_the_scale_is_kept_in_snapshots(name, caplog):
    expected = movement(new_solver("reference", "float32", 100))
    solver = new_solver(name, "fp16", 100)
    with caplog.at_level(logging.INFO, "recaffe"):
        assert not movement(solver).any()
    assert "loss scale = 2048" in caplog.text
    solver.snapshot()
    resumed = new_solver(name, "fp16", 100)
    resumed.restore("run_iter_1.solverstate")
    moved = movement(resumed)
    assert moved.any()
    assert_close(moved, expected, 1e-2)


def test_the_scale_rises_again(name, monkeypatch, caplog):
    monkeypatch.setattr(loss_scale, "_FIRST", 2048.0)
    monkeypatch.setattr(loss_scale, "_STEPS_BEFORE_DOUBLING", 1)
    solver = new_solver(name, "fp16", 1e-6)
    engine = solver._solver.optimizer.loss_scale
    solver.step(3)
    assert engine.state() == [8 * 2048, 0]
