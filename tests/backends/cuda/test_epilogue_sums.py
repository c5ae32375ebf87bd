"""In training, our products and depthwise kernels add up their channels on the way."""

import pytest

from recaffe.backends.base import Options
from recaffe.backends.cuda import compiler
from recaffe.backends.cuda.tensor_cores import product
from recaffe.graph import functions as fn
from recaffe.layers.normalization import standardize
from tests.backends.cpu.test_epilogue_sums import AXES, convolve, summing
from tests.backends.cuda.test_convolutions import TOLERANCES, prefer
from tests.backends.cuda.test_tensor_cores import force, on_a_gpu  # noqa: F401 (a fixture)
from tests.backends.harness import Case

# The input's shape, then the outputs, the kernel, the stride and the groups.
LAYERS = [
    ((3, 8, 9, 8), 72, 1, 1, 1),
    ((2, 8, 7, 9), 12, 3, 1, 1),
    ((3, 24, 11, 9), 24, 3, 2, 24),
    ((3, 6, 9, 10), 6, 3, 1, 6),
    ((33, 72, 30, 31), 328, 1, 1, 1),
    ((33, 64, 30, 31), 64, 3, 1, 1),
    ((33, 136, 30, 31), 136, 3, 1, 136),
]


@pytest.fixture
def steps(monkeypatch):
    """Each step that is lowered."""
    seen, lower = [], compiler.CudaCompiler.lower
    monkeypatch.setattr(compiler.CudaCompiler, "lower", lambda c, s: seen.append(s) or lower(c, s))
    return seen


def check_sums(monkeypatch, precision, shape, *settings):
    prefer(monkeypatch, lambda method: method.name == "implicit")
    case = Case()
    y = convolve(case, case.input(shape, last=True), *settings)
    y = fn.relu(y + case.input((y.shape[1], 1, 1)))
    outputs = [y, y.sum(AXES), (y * case.input(y.shape, last=True)).sum(AXES)]
    case.check("cuda:0", outputs, tolerance=TOLERANCES[precision], options=Options(precision))


@pytest.mark.parametrize(
    ("cuda", "precision", "number", "layer"),
    [
        *[("emulated", p, 0, LAYERS[n]) for n, p in enumerate(["fp16", "float32"] * 2)],
        *on_a_gpu(
            *[
                (precision, number + shift, layer)
                for shift, precision in enumerate(["float32", "fp16", "bf16"])
                for number, layer in enumerate(LAYERS)
            ]
        ),
    ],
    indirect=["cuda"],
    ids=str,
)
def test_sums_are_taken_in_the_kernel(force, steps, monkeypatch, precision, number, layer):  # noqa: F811
    force(number)
    check_sums(monkeypatch, precision, *layer)
    assert [step.op.sums for step in summing(steps)] == [2]


def test_a_product_that_is_left_to_cublas_still_gives_its_sums(force, steps, monkeypatch):  # noqa: F811
    monkeypatch.setattr(product.Product, "is_supported", False)
    case = Case()
    y = convolve(case, case.input((3, 8, 9, 8), last=True), 12, 1)
    case.check("cuda:0", [y, y.sum(AXES)])
    assert summing(steps)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_batchnorm_of_narrow_values_takes_its_statistics_in_the_layer_before(
    cuda, steps, precision
):
    case = Case()
    y = convolve(case, case.input((9, 8, 12, 12), last=True), 8, 3, groups=8)
    outputs = standardize(y + case.input((8, 1, 1), 5), AXES, 1e-5)[1:]
    case.check("cuda:0", outputs, tolerance=1e-3, options=Options(precision))
    assert [step.op.sums for step in summing(steps)] == [2]
