"""bf16 and int8 are exact on numbers that they can hold, so they face the float32 tolerance."""

import logging

import numpy as np
import pytest

from recaffe import backends
from recaffe.backends.base import Options
from recaffe.backends.cpu import algorithms, compiler, precision
from recaffe.errors import UsageError
from recaffe.graph import functions as fn
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function, Origin
from recaffe.layers.normalization import standardize
from tests.backends import test_ops as ops
from tests.backends.harness import Case

BF16_ROUNDING = 2.0**-8


def needs(has):
    if not has(backends.select("cpu").machine.target):
        pytest.skip("this processor lacks the instructions")


@pytest.mark.parametrize("settings", ops.CONVOLUTIONS[1::2], ids=str)
def test_bf16_convolution_and_its_gradients(settings):
    needs(precision.has_bf16)
    case, x, w, y = ops.convolution_case(*settings)
    y, dx, dw = case.with_gradients(y, x, w)
    for value in case.arrays:
        case.arrays[value] = np.round(case.arrays[value] * 4)
    # Activations are rounded once, as they are stored. The weights' gradient stays float32.
    case.check("cpu", [y, dx], tolerance=BF16_ROUNDING, options=Options("bf16"))
    case.check("cpu", dw, options=Options("bf16"))


def test_bf16_inference_does_not_round_its_outputs():
    needs(precision.has_bf16)
    case, _, _, y = ops.convolution_case(*ops.CONVOLUTIONS[5], stable=True)
    for value in case.arrays:
        case.arrays[value] = np.round(case.arrays[value] * 4)
    case.check("cpu", fn.sigmoid(y * 0.01), tolerance=1e-6, options=Options("bf16"))


def test_bf16_keeps_batch_statistics_in_float32():
    needs(precision.has_bf16)
    case, _, _, y = ops.convolution_case((3, 6, 5, 5), 8, 1, 1)
    for value in case.arrays:
        case.arrays[value] = np.round(case.arrays[value] * 2)
    _, mean, variance = standardize(y, [0, 2, 3], 1e-5)
    case.check("cpu", [mean, variance], tolerance=1e-5, options=Options("bf16"))


def in_steps(case, x, w, low, high):
    """Inputs and weights on the grids that int8 will choose."""
    case.arrays[x] = case.random.integers(low, high + 1, x.shape).astype(np.float32) / 8
    case.arrays[w] = case.random.integers(-127, 128, w.shape).astype(np.float32)
    case.arrays[w].reshape(w.shape[0], -1)[:, 0] = 127
    case.arrays[w] *= 2.0 ** case.random.integers(-3, 3, (w.shape[0],) + (1,) * (w.ndim - 1))
    origins = (Origin("layer", "forward"),)
    case.graph.nodes[:] = [node._replace(origins=origins) for node in case.graph.nodes]
    return Options("int8", calibration={"layer": (low / 8, high / 8)})


def kernel_names(case, output, options):
    backend, timings = backends.select("cpu"), []
    function = Function(list(case.arrays), case.graph.nodes, [output], [], frozenset(case.stable))
    views = [backend.empty(value.shape) for value in function.inputs]
    backend.compiler(options).compile(prune(function), views).run(views, timings=timings)
    return {timing.kernel for timing in timings}


@pytest.mark.parametrize("bounds", [(0, 255), (-127, 127)])
@pytest.mark.parametrize("number", [1, 5, 7, 9, 12, 15, 16, 24, 26])
def test_int8_convolution(number, bounds):
    needs(precision.has_int8)
    case, x, w, y = ops.convolution_case(*ops.CONVOLUTIONS[number], stable=True)
    options = in_steps(case, x, w, *bounds)
    case.check("cpu", y, tolerance=1e-5, options=options)
    assert "direct int8" in kernel_names(case, y, options)


@pytest.mark.parametrize("bounds", [(0, 255), (-127, 127)])
@pytest.mark.parametrize("rows", [1, 5, 19])
def test_int8_product_after_pooling_and_concatenation(rows, bounds):
    needs(precision.has_int8)
    case = Case()
    x, w = case.input((rows, 7, 6, 6), last=True), case.input((45, 126), stable=True)
    pooled, _ = fn.max_pool(fn.concatenate([x, x], 1), ops.window_of(2, 3, 2, 1), (3, 3))
    y = pooled.reshape((rows, 126)) @ w.transpose()
    case.check("cpu", y, tolerance=1e-5, options=in_steps(case, x, w, *bounds))


@pytest.mark.parametrize(("name", "cause"), [("bf16", "BF16"), ("int8", "VNNI"), ("fp16", "GPUs")])
def test_a_precision_that_is_lacking_gets_a_notice_and_float32(use_cpu, caplog, name, cause):
    use_cpu("avx2")
    precision.usable.cache_clear()
    case, _, _, y = ops.convolution_case(*ops.CONVOLUTIONS[5], stable=True)
    with caplog.at_level(logging.WARNING, "recaffe"):
        case.check("cpu", y, options=Options(name))
    assert cause in caplog.text and "float32" in caplog.text


def test_an_unknown_precision_is_refused():
    with pytest.raises(UsageError, match=r"'half' is not a precision.*bf16"):
        Options("half")


def test_tuning_tries_every_candidate_and_keeps_the_winner(monkeypatch, tmp_path):
    monkeypatch.setenv("RECAFFE_CACHE", str(tmp_path))
    real, tried = compiler.time_convolution, set()

    def rigged(*arguments):
        algorithm = arguments[-1]
        tried.add(algorithm.outputs)
        return (1.0 if algorithm.outputs == 2 else 2.0), real(*arguments)[1]

    monkeypatch.setattr(compiler, "time_convolution", rigged)
    case, _, _, y = ops.convolution_case((1, 32, 24, 24), 32, 1, 3, 1, 1, stable=True)
    assert "Winograd F(2,3)" not in kernel_names(case, y, Options())
    case.check("cpu", y, options=Options(tune=True))
    assert tried == {0, *(side - 2 for side in algorithms.SIDES)}
    assert "Winograd F(2,3)" in kernel_names(case, y, Options())
