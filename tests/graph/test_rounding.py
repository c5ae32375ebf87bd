"""Rounding weights with feedback, bias correction and equalisation."""

import numpy as np
import pytest

from recaffe.convert.quantize.operands import rounded
from recaffe.graph import ops
from recaffe.graph.passes.rounding import Refinement


def convolution(groups=1):
    return ops.Convolution(ops.Window((), (), (), ()), groups)


def errors(weights, refinement, groups=1):
    levels, steps, offsets = rounded(convolution(groups), weights, refinement)
    return levels * steps.reshape(-1, *(1,) * (weights.ndim - 1)) - weights, offsets


@pytest.mark.parametrize("kernel", [(3, 3), (7, 7), (5,), (3, 3, 3), (1, 3)])
def test_feedback_lessens_the_error_on_a_smooth_input(kernel):
    weights = np.random.default_rng(0).standard_normal((16, 32, *kernel), np.float32)
    places = np.indices(kernel).reshape(len(kernel), -1)
    covariance = 0.8 ** np.abs(places[:, :, None] - places[:, None]).sum(0)

    def expected_square(refinement):
        error = errors(weights, refinement)[0].reshape(-1, places.shape[1])
        return np.einsum("ni,ij,nj", error, covariance, error)

    assert expected_square(Refinement(correlation=0.8)) < 0.7 * expected_square(Refinement())


@pytest.mark.parametrize("seed", range(5))
def test_feedback_never_overflows_a_byte(seed):
    random = np.random.default_rng(seed)
    weights = np.float32(
        random.choice([-1, 1], (8, 64, 1, 1)) * random.uniform(0.99, 1, (8, 64, 3, 3))
    )
    assert np.abs(errors(weights, Refinement(correlation=0.9))[0]).max() < 1.81 / 124


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_the_mean_input_gets_the_exact_result(groups):
    random = np.random.default_rng(groups)
    weights = random.standard_normal((12, 6 // groups, 3, 3), np.float32)
    means, shares = random.uniform(1, 5, 6), random.uniform(0.1, 1, 6)
    refinement = Refinement(tuple(means), tuple(shares), 0.6)
    levels, steps, offsets = rounded(convolution(groups), weights, refinement)

    def result(kernels, x):
        return (
            kernels.sum((2, 3)).reshape(groups, 12 // groups, -1) @ x.reshape(groups, -1, 1)
        ).ravel()

    exact, uncorrected = result(weights, means), result(np.float32(levels), means / shares) * steps
    assert np.abs(uncorrected - exact).max() > 1e-3
    assert np.abs(uncorrected + offsets - exact).max() < 1e-4
