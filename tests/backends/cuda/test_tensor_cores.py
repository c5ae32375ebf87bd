"""Our own products on the tensor cores: split float32, halves and bytes."""

import numpy as np
import pytest

from recaffe.backends.base import Options
from recaffe.backends.cuda import compiler
from recaffe.backends.cuda.tensor_cores import instructions, tiling
from recaffe.graph import functions as fn
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function
from tests.backends.cuda.test_convolutions import TOLERANCES, kernels_of, prefer
from tests.backends.harness import Case
from tests.backends.test_ops import convolution_case, window_of
from tests.support.numbers import relative_error

_TILINGS = tiling.tilings


def on_a_gpu(*cases):
    return [pytest.param("real", *case, marks=pytest.mark.gpu) for case in cases]


@pytest.fixture
def force(cuda, monkeypatch):
    """`force(n, parts)` makes every product take the nth tiling that it has."""
    if not instructions.has_warpgroups(cuda.runtime.capability):
        pytest.skip("this card multiplies floats through the libraries")
    monkeypatch.setattr(tiling, "is_worth_splitting", lambda sizes: True)
    # Then some steps run backwards.
    monkeypatch.setattr(compiler, "LARGE_STEP_BYTES", 0)

    def force(number, parts=1):
        def tilings(*arguments):
            every = sorted({each._replace(parts=parts) for each in _TILINGS(*arguments)})
            return [every[number % len(every)]]

        monkeypatch.setattr(tiling, "tilings", tilings)

    return force


def product_of(case, a, b, transposed):
    x, w = (
        case.input(m.T.shape, m.T).transpose() if turned else case.input(m.shape, m)
        for m, turned in zip((a, b), transposed, strict=True)
    )
    return x @ w


def run(case, output, options=None):
    function = Function(list(case.arrays), case.graph.nodes, [output], [], frozenset(case.stable))
    return case.run("cuda:0", prune(function), options)[0]


@pytest.mark.parametrize(
    ("cuda", "number", "parts", "sizes"),
    [
        ("emulated", 0, 2, (72, 100, 36)),
        *on_a_gpu(*[(n, 1 + n % 2, (3004, 4100, 1100)) for n in range(6)]),
    ],
    indirect=["cuda"],
)
@pytest.mark.parametrize("transposed", [(False, True), (False, False), (True, False)], ids=str)
def test_split_products_are_as_accurate_as_float32(cuda, force, number, parts, sizes, transposed):
    force(number, parts)
    case, (rows, terms, columns) = Case(), sizes
    # Positive terms show truncated sums, and the scales a narrow exponent.
    a = (case.random.random((rows, terms)) * 1e-25).astype(np.float32)
    b = (case.random.random((terms, columns)) * 1e20).astype(np.float32)
    output = product_of(case, a, b, transposed)
    assert relative_error(run(case, output), a.astype(float) @ b.astype(float)) < 1e-6
    assert kernels_of(cuda, case, output, "float32")[-1].startswith("product")


def test_an_inner_product_takes_bytes(cuda):
    case = Case()
    x = case.input((3, 48), case.random.integers(-128, 128, (3, 48)), "int8")
    w = case.input((20, 48), case.random.integers(-127, 128, (20, 48)), "int8", stable=True)
    y = (x @ w.transpose()) * case.input((20,))
    case.check("cuda:0", y, tolerance=1e-6, options=Options("int8"))


def test_nan_passes_a_split_product(cuda, force):
    force(0)
    case, a = Case(), np.ones((8, 8), np.float32)
    a.view(np.uint32)[3, 5] = 0x7FFFFFFF
    result = run(case, fn.relu(product_of(case, a, np.ones((8, 8)), (False, True))))
    assert np.isnan(result[3]).all() and (np.delete(result, 3, 0) == 8).all()


WINDOWS = [
    ((2, 16, 7, 9), 48, 2, 3, 1, 1),
    ((3, 8, 9, 8), 12, 1, (3, 2), (2, 1), (0, 2), (1, 2)),
    ((1, 8, 4, 5, 6), 8, 1, 2, 1, 1),
    ((9, 136, 30, 31), 264, 1, 1),
    ((9, 72, 30, 31), 136, 1, 3, 1, 1),
]


@pytest.mark.parametrize(
    ("cuda", "precision", "number", "settings"),
    [
        ("emulated", "fp16", 0, WINDOWS[0]),
        ("emulated", "float32", 2, WINDOWS[1]),
        *on_a_gpu(
            *[
                (precision, number + shift, settings)
                for shift, precision in enumerate(["float32", "fp16", "bf16"])
                for number, settings in enumerate(WINDOWS)
            ]
        ),
    ],
    indirect=["cuda"],
    ids=str,
)
def test_implicit_convolutions_and_their_epilogues(force, monkeypatch, precision, number, settings):
    force(number)
    used = prefer(monkeypatch, lambda method: method.name == "implicit")
    case, x, _, y = convolution_case(*settings)
    y, dx = case.with_gradients(y, x)
    outputs = [fn.relu(y + case.input(y.shape, last=True)), fn.where(x > 0, dx, 0)]
    case.check("cuda:0", outputs, tolerance=TOLERANCES[precision], options=Options(precision))
    assert used


@pytest.mark.parametrize(
    ("cuda", "number", "shape", "outputs", "kernel"),
    [
        # The emulator's few groups take many tiles each. Some then keep their weights.
        *[("emulated", n, (2, 64, 13, 14), 200, 1) for n in (2, 6, 8)],
        *on_a_gpu(*[(n, (14, 64, 56, 57), 328, kernel) for n in range(10) for kernel in (1, 2)]),
    ],
    indirect=["cuda"],
    ids=str,
)
def test_every_tile_of_halves(force, monkeypatch, number, shape, outputs, kernel):
    force(number)
    used = prefer(monkeypatch, lambda method: method.name == "implicit")
    case, _, _, y = convolution_case(shape, outputs, 1, kernel)
    y = fn.relu(y + case.input((outputs, 1, 1)) + case.input(y.shape, last=True))
    case.check("cuda:0", y, tolerance=TOLERANCES["fp16"], options=Options("fp16"))
    assert used


def test_tiles_fit_the_shared_memory_of_their_cards():
    sizes = tiling.Sizes(1, 1 << 16, 256, 512, 1)
    for is_hopper, most in ((False, 99 << 10), (True, 227 << 10)):
        for each in tiling.tilings(sizes, 100, is_hopper):
            assert each.stages * (each.rows + each.columns) * tiling.BLOCK_BYTES <= most


@pytest.mark.parametrize(
    ("cuda", "capability", "dtype", "shape"),
    [
        ("emulated", 90, "uint8", (1, 32, 5, 6)),
        *on_a_gpu(*[(c, t, (5, 288, 30, 31)) for c in (80, 90) for t in ("uint8", "int8")]),
    ],
    indirect=["cuda"],
)
def test_bytes_multiply_exactly(cuda, monkeypatch, capability, dtype, shape):
    """A newer card runs the instructions of capability 8.0 too."""
    usual, capability = instructions.definitions, min(capability, cuda.runtime.capability)
    if "int8" not in cuda.precisions or capability == 90 != cuda.runtime.capability:
        pytest.skip("this card lacks the instructions")
    monkeypatch.setattr(instructions, "definitions", lambda t, n, _: usual(t, n, capability))
    # Kernels are known by a name that does not depend on the definitions.
    monkeypatch.setattr(cuda.runtime, "_kernels", {})
    monkeypatch.setattr(cuda.runtime, "launches", {}, raising=False)
    case, limits = Case(), np.iinfo(dtype)
    x = case.input(shape, case.random.integers(limits.min, limits.max + 1, shape), dtype, last=True)
    size = (shape[1] // 2, shape[1] // 2, 3, 3)
    w = case.input(size, case.random.integers(-127, 128, size), "int8", stable=True)
    scale = case.input((size[0], 1, 1), 2.0**-13)
    y = fn.convolution(x, w, window_of(2, 3, 1, 1), 2, shape[2:]) * scale
    case.check("cuda:0", (y + 100).astype("uint8"), tolerance=0, options=Options("int8"))
