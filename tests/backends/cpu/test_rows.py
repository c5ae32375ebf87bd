"""AMX multiplies windows where they lie, with spare rows to space them evenly."""

import numpy as np
import pytest

from recaffe.backends.base import Options
from recaffe.backends.cpu import algorithms
from recaffe.backends.cpu.kernels import contraction, rows
from recaffe.graph.views import View, dense_strides
from tests.backends import test_ops as ops


def offsets(view):
    return np.tensordot(view.strides, np.indices(view.shape), 1)


@pytest.mark.parametrize("seed", range(4))
def test_spare_rows_are_evenly_spaced_and_lie_among_the_wanted_ones(seed):
    random, found = np.random.default_rng(seed), 0
    for _ in range(100):
        shape = (
            *random.integers(1, 4, random.integers(1, 4)).tolist(),
            int(random.integers(1, 50)),
        )
        steps = random.integers(1, 3, len(shape))
        whole = dense_strides(tuple((shape * steps + random.integers(0, 3, len(shape))).tolist()))
        starts = View(None, 0, shape, tuple((whole * steps).tolist()))
        wanted = offsets(starts).reshape(-1, *shape[-2:])
        for choice in rows._even(starts):
            read, found = offsets(choice.starts).ravel()[: choice.rows], found + 1
            assert read.max() == wanted.max()
            gaps = [np.diff(read[first : first + 16]) for first in range(0, len(read), 16)]
            assert len({*np.concatenate(gaps)}) <= 1
            grid = choice.grid or shape[-2:]
            images = np.resize(read, (len(wanted), *grid))
            assert np.array_equal(images[:, : shape[-2], : shape[-1]], wanted)
    assert found > 50


@pytest.mark.parametrize("processor", [None, "emulated amx"])
@pytest.mark.parametrize(
    ("settings", "words", "has_spare_rows"),
    [
        (((2, 16, 5, 14), 40, 1, 3, 1, 1), 12, True),
        (((2, 40, 4, 9), 24, 1, 1), 10, False),
        (((2, 32, 7, 55), 32, 1, 3, 2, 1), 16, True),
        (((1, 48, 6, 64), 48, 2, 3, 2, 1), 12, False),
        (((1, 8, 3, 4, 30), 16, 1, 3, 1, 1), 12, True),
        (((1, 34, 6, 6), 130, 1, 1), 0, False),
        # Its sums are carried from call to call.
        (((1, 704, 6, 7), 170, 1, 3, 1, 1), 16, True),
    ],
    ids=str,
)
def test_bf16_is_read_in_place_where_that_pays(
    use_cpu, poisoned_memory, monkeypatch, processor, settings, words, has_spare_rows
):
    if not isinstance(
        use_cpu(processor).machine.instructions.multipliers[1], rows.MatrixMultiplier
    ):
        pytest.skip("this processor has no AMX")
    poisoned_memory()
    chosen = []
    monkeypatch.setattr(algorithms, "_winograd_sizes", lambda *_: [])
    monkeypatch.setattr(
        contraction, "spacing", lambda *a: chosen.append(rows.spacing(*a)) or chosen[-1]
    )
    case, x, _, y = ops.convolution_case(*settings)
    outputs = case.with_gradients(y, x)
    for value in case.arrays:
        case.arrays[value] = np.round(case.arrays[value] * 4)
    case.check("cpu", outputs, tolerance=2.0**-8, options=Options("bf16"))
    assert (chosen[0].words, chosen[0].grid is not None) == (words, has_spare_rows)
