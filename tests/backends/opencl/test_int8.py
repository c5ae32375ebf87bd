"""int8 is exact on numbers that it can hold, so it faces the float32 tolerance."""

import pytest

from recaffe.backends.opencl import plans
from recaffe.backends.opencl.kernels.gemm import Multiplier
from recaffe.backends.opencl.plans import Plan
from recaffe.graph import functions as fn
from recaffe.graph import ops
from tests.backends.cpu.test_precision import in_steps
from tests.backends.harness import Case
from tests.backends.test_ops import convolution_case, window_of

UNSIGNED, SIGNED = (0, 255), (-127, 127)


@pytest.fixture
def check(backend, limited, monkeypatch):
    """`check(case, y, options, **hardware)` also demands that bytes were multiplied."""
    types, launch = set(), Multiplier._launch

    def noting(self, a, b, *rest):
        types.add((a.view.item_size, b.view.item_size))
        return launch(self, a, b, *rest)

    def run(case, y, options, **hardware):
        hardware = {"int8_engine": backend.hardware.int8_engine or "dot", **hardware}
        case.check(limited(**hardware).name, y, tolerance=1e-5, options=options)
        assert types == {(1, 1)}

    monkeypatch.setattr(Multiplier, "_launch", noting)
    return run


@pytest.mark.parametrize(
    ("settings", "bounds"),
    [
        (((2, 32, 9, 8), 40, 1, 3, 1, 1), UNSIGNED),
        (((3, 18, 7, 9), 14, 2, (2, 3), 2, (0, 2)), SIGNED),
        (((1, 24, 5, 5), 16, 1, 1), SIGNED),
    ],
    ids=str,
)
@pytest.mark.parametrize("lanes", [0, 8])
def test_int8_convolution(backend, check, settings, bounds, lanes):
    if lanes and backend.hardware.int8_engine == "byte tensor":
        pytest.skip("NVIDIA's products use no sub-groups")
    case, x, w, y = convolution_case(*settings, stable=True)
    check(case, y, in_steps(case, x, w, *bounds), lanes=lanes)


@pytest.mark.parametrize(
    ("engine", "tile"),
    [(engine, tile) for engine in ("dot", "byte tensor") for tile in plans._LOCAL_TILES[engine]],
    ids=str,
)
def test_every_tile_of_bytes(backend, check, force, engine, tile):
    if engine not in ("dot", backend.hardware.int8_engine):
        pytest.skip(f"{backend.name} has no tensor cores")
    force(Plan(tile, 2))
    case, x, w, y = convolution_case((2, 48, 9, 8), 136, 1, 3, 1, 1, stable=True)
    check(case, y, in_steps(case, x, w, *UNSIGNED), int8_engine=engine)


def test_product_after_pooling_and_concatenation(check):
    case = Case()
    x, w = case.input((5, 7, 6, 6), last=True), case.input((45, 126), stable=True)
    pooled, _ = fn.max_pool(fn.concatenate([x, x], 1), window_of(2, 3, 2, 1), (3, 3))
    y = pooled.reshape((5, 126)) @ w.transpose()
    check(case, y, in_steps(case, x, w, *UNSIGNED))


def test_deconvolution(check):
    case = Case()
    x, w = case.input((1, 16, 4, 5), last=True), case.input((16, 8, 4, 4), stable=True)
    op = ops.ConvolutionDataGradient(window_of(2, 4, 2, 1), 1)
    y = case.graph.apply(op, [x, w], (1, 8, 8, 10))
    check(case, y, in_steps(case, x, w, *SIGNED, output_axis=1))
