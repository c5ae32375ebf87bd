"""bf16 and int8 are exact on numbers that they can hold, so they face the float32 tolerance."""

import logging

import numpy as np
import pytest

from recaffe import backends
from recaffe.backends.base import Options
from recaffe.backends.cpu import algorithms, compiler, precision, select
from recaffe.errors import UsageError
from recaffe.graph import functions as fn
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function, Origin
from recaffe.layers.normalization import standardize
from tests.backends import test_ops as ops
from tests.backends.harness import Case

BF16_ROUNDING = 2.0**-8


@pytest.fixture
def use(use_cpu, poisoned_memory):
    def use(processor, dtype):
        if not use_cpu(processor).machine.instructions.multiplies(dtype):
            pytest.skip("this processor lacks the instructions")
        poisoned_memory()

    return use


def cases(settings, **numbers):
    """All on this processor, and those with these numbers on each emulated one."""
    emulated = [(f"emulated {name}", settings[n]) for name in numbers for n in numbers[name]]
    return [(None, each) for each in settings] + emulated


# The last is deep enough for its sums to be carried from one call to the next.
BF16_CONVOLUTIONS = [*ops.CONVOLUTIONS[1::2], ops.CONVOLUTIONS[2], ((1, 700, 5, 9), 150, 1, 3, 2)]
# These can be read in place, with windows at the padding too.
BF16_CONVOLUTIONS += [((3, 64, 9, 11), 80, 2, 3, 1, 1), ((1, 32, 5, 9), 40, 1, 1)]


@pytest.mark.parametrize(
    ("processor", "settings"),
    cases(BF16_CONVOLUTIONS, amx=[0, 2, 3, 7, 8, 15, 16, 17, 18], avx512=[7], i8mm=[7]),
    ids=str,
)
def test_bf16_convolution_and_its_gradients(use, monkeypatch, processor, settings):
    use(processor, "bfloat16")
    monkeypatch.setattr(algorithms, "_winograd_sizes", lambda *_: [])
    case, x, w, y = ops.convolution_case(*settings)
    y, dx, dw = case.with_gradients(y, x, w)
    for value in case.arrays:
        case.arrays[value] = np.round(case.arrays[value] * 4)
    # Activations are rounded once, as they are stored. The weights' gradient stays float32.
    case.check("cpu", [y, dx], tolerance=BF16_ROUNDING, options=Options("bf16"))
    case.check("cpu", dw, options=Options("bf16"))


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("columns", [12, 40, 170])
def test_amx_on_any_team(use_cpu, poisoned_memory, threads, columns):
    use_cpu("emulated amx", threads)
    poisoned_memory()
    case, _, _, y = ops.convolution_case((1, 56, 13, 17), columns, 1, 1, stable=True)
    for value in case.arrays:
        case.arrays[value] = np.round(case.arrays[value] * 4)
    case.check("cpu", y, tolerance=1e-6, options=Options("bf16"))


def test_bf16_inference_does_not_round_its_outputs(use):
    use("emulated amx", "bfloat16")
    case, _, _, y = ops.convolution_case(*ops.CONVOLUTIONS[5], stable=True)
    for value in case.arrays:
        case.arrays[value] = np.round(case.arrays[value] * 4)
    case.check("cpu", fn.sigmoid(y * 0.01), tolerance=1e-6, options=Options("bf16"))


def test_bf16_keeps_batch_statistics_in_float32(use):
    use("emulated amx", "bfloat16")
    case, _, _, y = ops.convolution_case((3, 6, 5, 5), 8, 1, 1)
    for value in case.arrays:
        case.arrays[value] = np.round(case.arrays[value] * 2)
    _, mean, variance = standardize(y, [0, 2, 3], 1e-5)
    case.check("cpu", [mean, variance], tolerance=1e-5, options=Options("bf16"))


def in_steps(case, x, w, low, high, output_axis=0):
    """Inputs and weights on the grids that int8 will choose."""
    case.arrays[x] = case.random.integers(low, high + 1, x.shape).astype(np.float32) / 8
    case.arrays[w] = case.random.integers(-127, 128, w.shape).astype(np.float32)
    if backends.select("cpu").machine.multiplier("int8").sums_pairs:
        case.arrays[w] = np.trunc(case.arrays[w] / 2)
    by_output = np.moveaxis(case.arrays[w], output_axis, 0)
    by_output[:, 0], by_output[:, 1] = 127, 0
    by_output *= 2.0 ** case.random.integers(-3, 3, (len(by_output),) + (1,) * (w.ndim - 1))
    origins = (Origin("layer", "forward"),)
    case.graph.nodes[:] = [node._replace(origins=origins) for node in case.graph.nodes]
    return Options("int8", calibration={"layer": (low / 8, high / 8)})


def kernel_names(case, output, options):
    backend, timings = backends.select("cpu"), []
    function = Function(list(case.arrays), case.graph.nodes, [output], [], frozenset(case.stable))
    views = [backend.empty(value.shape) for value in function.inputs]
    backend.compiler(options).compile(prune(function), views).run(views, timings=timings)
    return {timing.kernel for timing in timings}


@pytest.fixture
def bytes_always_win(monkeypatch):
    monkeypatch.setattr(select, "least_cost", lambda _, problem: "int8" not in problem.dtype)


BOUNDS = pytest.mark.parametrize("bounds", [(0, 255), (-127, 127)])
INT8_CONVOLUTIONS = [ops.CONVOLUTIONS[n] for n in (1, 5, 7, 9, 12, 15, 16, 24, 26)]
INT8_CONVOLUTIONS += [((1, 1500, 5, 9), 150, 1, 3, 2), ((1, 1472, 7, 7), 40, 1, 3, 1, 1)]
ON_OTHERS = {"amx": [0, 1, 4, 5, 9, 10], "avx512": [5], "avxvnni": [5], "dotprod": [5], "i8mm": [5]}


@BOUNDS
@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        *cases(INT8_CONVOLUTIONS, **ON_OTHERS),
        *((x, INT8_CONVOLUTIONS[5]) for x in ("avx2", "sse4")),
    ],
    ids=str,
)
def test_int8_convolution(use, bytes_always_win, processor, settings, bounds):
    use(processor, "int8")
    case, x, w, y = ops.convolution_case(*settings, stable=True)
    options = in_steps(case, x, w, *bounds)
    case.check("cpu", y, tolerance=1e-5, options=options)
    assert "direct int8" in kernel_names(case, y, options)


@BOUNDS
@pytest.mark.parametrize("processor", [None, "emulated amx"])
def test_int8_deconvolution(use, bytes_always_win, processor, bounds):
    use(processor, "int8")
    case = Case()
    x, w = case.input((2, 22, 7, 6), last=True), case.input((22, 19, 4, 3), stable=True)
    y = fn.deconvolution(x, w, ops.window_of(2, (4, 3), 2, 1), 1, (14, 11))
    options = in_steps(case, x, w, *bounds, output_axis=1)
    case.check("cpu", y, tolerance=1e-5, options=options)
    if processor:
        assert "direct int8" in kernel_names(case, y, options)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_bytes_do_not_saturate(use, sign):
    use("avx2", "int8")
    case, x, w, y = ops.convolution_case((1, 64, 6, 6), 16, 1, 1, stable=True)
    options = in_steps(case, x, w, 0, 255)
    case.arrays[x][...], case.arrays[w][...] = 255 / 8, sign
    # Each weight is rounded by up to half of one of 64 steps. Saturation would halve the sums.
    case.check("cpu", y, tolerance=1 / 127 + 1e-6, options=options)
    assert "direct int8" in kernel_names(case, y, options)


@BOUNDS
@pytest.mark.parametrize("rows", [1, 5, 19])
def test_int8_product_after_pooling_and_concatenation(use, rows, bounds):
    use(None, "int8")
    case = Case()
    x, w = case.input((rows, 7, 6, 6), last=True), case.input((45, 126), stable=True)
    pooled, _ = fn.max_pool(fn.concatenate([x, x], 1), ops.window_of(2, 3, 2, 1), (3, 3))
    y = pooled.reshape((rows, 126)) @ w.transpose()
    case.check("cpu", y, tolerance=1e-5, options=in_steps(case, x, w, *bounds))


@pytest.mark.parametrize(("name", "cause"), [("bf16", "BF16"), ("fp16", "GPUs")])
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
