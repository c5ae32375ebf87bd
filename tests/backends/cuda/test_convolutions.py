"""Every method of convolving, and every epilogue that a library takes, against the reference."""

import numpy as np
import pytest

from recaffe.backends.base import Options
from recaffe.backends.cuda import calls, methods, selection
from recaffe.graph import functions as fn
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function
from tests.backends.harness import Case
from tests.backends.test_ops import CONVOLUTIONS, PRODUCTS, convolution_case

TOLERANCES = {"float32": 1e-4, "tf32": 3e-3, "fp16": 3e-3, "bf16": 2e-2}
# The method, then the input's shape, outputs, groups, kernel, stride, pad and dilation.
EXAMPLES = [
    ("product", (4, 8, 16, 16), 12, 2, 1),
    ("product", (2, 6, 13, 17), 9, 3, (2, 3), (3, 2), (1, 4), (2, 3)),
    ("product", (2, 8, 6, 4, 6), 8, 1, 2, 2),
    ("blocks", (2, 3, 23, 21), 8, 1, 7, 2, 3),
    ("winograd", (3, 32, 13, 14), 34, 2, 3, 1, 1),
    ("winograd", (2, 16, 15, 14), 17, 1, (5, 3), 1, (0, 3)),
    ("depthwise", (2, 8, 9, 10), 8, 8, 3, 2, 1),
    ("cudnn", (2, 8, 9, 10), 16, 1, 3, 1, 1),
]


def prefer(monkeypatch, wanted):
    """Put the methods that `wanted` likes first. Returns a list of those that were."""
    found = []

    def reordered(*arguments):
        usual = methods.methods(*arguments)
        found.extend(liked := list(filter(wanted, usual)))
        return liked + usual

    monkeypatch.setattr(selection, "methods", reordered)
    return found


def check_all_three(settings, precision):
    case, x, w, y = convolution_case(*settings)
    y, dx, dw = case.with_gradients(y, x, w)
    outputs = [y, fn.where(x > 0, dx, 0), dw]
    case.check("cuda:0", outputs, tolerance=TOLERANCES[precision], options=Options(precision))


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_each_method(cuda, monkeypatch, example):
    used = prefer(monkeypatch, lambda method: method.name == example[0])
    check_all_three(example[1:], "float32")
    assert used


@pytest.mark.parametrize(("precision", "number"), [("fp16", 1), ("bf16", 3), ("bf16", 7)])
def test_methods_in_half_precision(cuda, monkeypatch, precision, number):
    used = prefer(monkeypatch, lambda method: method.name == EXAMPLES[number][0])
    check_all_three(EXAMPLES[number][1:], precision)
    assert used


@pytest.mark.gpu
def test_winograds_points_are_not_rounded_in_tf32(real):
    case, x, w, y = convolution_case((64, 192, 13, 13), 256, 2, 3, 1, 1)
    outputs = case.with_gradients(y, x, w)
    case.check("cuda:0", outputs, tolerance=TOLERANCES["tf32"], options=Options("tf32"))


@pytest.mark.gpu
@pytest.mark.parametrize("settings", CONVOLUTIONS, ids=str)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_all_that_the_tuner_can_choose(real, monkeypatch, settings, precision):
    for method in set(_methods_of(monkeypatch, settings, precision)):
        prefer(monkeypatch, method.__eq__)
        check_all_three(settings, precision)


def _methods_of(monkeypatch, settings, precision):
    offered = prefer(monkeypatch, lambda method: True)
    check_all_three(settings, precision)
    return offered


def kernels_of(backend, case, output, precision):
    function = Function(list(case.arrays), case.graph.nodes, [output], [], frozenset(case.stable))
    views, timings = [case._upload(backend, value) for value in function.inputs], []
    backend.compiler(Options(precision)).compile(prune(function), views).run(views, 0, timings)
    return [timing.kernel for timing in timings]


@pytest.mark.parametrize(("kernel", "precision"), [(1, "float32"), (1, "fp16"), (3, "fp16")])
def test_a_library_applies_the_bias_the_residual_and_relu(cuda, kernel, precision):
    case, _, _, y = convolution_case((2, 16, 8, 8), 16, 1, kernel, 1, kernel // 2, stable=True)
    _, w = case.arrays
    again = fn.convolution(y, w, case.graph.nodes[-1].op.window, 1, (8, 8))
    output = fn.relu(y + (again + case.input((16, 1, 1), stable=True) * 9))
    case.check("cuda:0", output, tolerance=TOLERANCES[precision], options=Options(precision))
    last = kernels_of(cuda, case, output, precision)[-1]
    assert last.startswith("cuBLAS" if kernel == 1 else "cuDNN") and "+" not in last


def check_nan_passes_relu(shape, kernel, precision):
    case, x, _, y = convolution_case(shape, 32, 1, kernel, 1, kernel // 2, stable=True)
    case.arrays[x][0, 0, 3, 3] = np.nan
    output = fn.relu(y + case.input((32, 1, 1), stable=True))
    function = Function(list(case.arrays), case.graph.nodes, [output], [], frozenset(case.stable))
    assert np.isnan(case.run("cuda:0", function, Options(precision))[0][0, :, 3, 3]).all()


def test_a_kernel_whose_relu_hides_nan_is_passed_over(emulated, monkeypatch):
    monkeypatch.setattr(emulated.runtime.cublas, "maximum", np.fmax)
    check_nan_passes_relu((2, 16, 8, 8), 1, "float32")


@pytest.mark.gpu
@pytest.mark.parametrize(("method", "kernel"), [("product", 1), ("cudnn", 3)])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_no_fused_relu_hides_nan(real, monkeypatch, method, kernel, precision):
    prefer(monkeypatch, lambda each: each.name == method)
    for rank in list(calls._RANKS):
        monkeypatch.setattr(calls, "_RANKS", [rank, 0])
        for shape in [(2, 16, 8, 8), (8, 128, 28, 28), (1, 3, 32, 32)]:
            check_nan_passes_relu(shape, kernel, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", PRODUCTS, ids=str)
@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_products_in_reduced_precision(real, sizes, precision):
    (rows, inner, columns), case = sizes, Case()
    x, w = case.input((rows, inner)), case.input((columns, inner), stable=True)
    y = x @ w.transpose() + case.input((columns,), stable=True)
    outputs = [fn.relu(y), *case.with_gradients(y, x, w)]
    case.check("cuda:0", outputs, tolerance=TOLERANCES[precision], options=Options(precision))


def test_tuning_is_right_and_is_kept(cuda, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("RECAFFE_CACHE", str(tmp_path))
    case, _, _, y = convolution_case((2, 16, 8, 8), 16, 1, 1, stable=True)
    output = fn.relu(y + case.input((16, 1, 1), stable=True))
    with caplog.at_level("DEBUG", "recaffe.backends.tuning"):
        case.check("cuda:0", output, options=Options(tune=True))
    assert "Method(" in caplog.text and "gives another result" not in "".join(
        line for line in caplog.messages if line.startswith("Method(")
    )
    assert any((tmp_path / "tuning").iterdir())
    case.check("cuda:0", output)
