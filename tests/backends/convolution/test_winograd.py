import numpy as np
import pytest

from recaffe.backends.convolution.winograd import matrices

SIZES = [(outputs, taps) for taps in range(1, 8) for outputs in range(1, 10 - taps)]


@pytest.mark.parametrize(("outputs", "taps"), SIZES)
def test_the_matrices_convolve_and_give_the_weights_gradient(outputs, taps):
    random = np.random.default_rng(0)
    x, w, dy = (random.standard_normal(n) for n in (outputs + taps - 1, taps, outputs))
    b, g, a = map(np.array, matrices(outputs, taps))
    np.testing.assert_allclose(a @ (g @ w * (b @ x)), np.correlate(x, w), atol=1e-12)
    np.testing.assert_allclose(g.T @ (a.T @ dy * (b @ x)), np.correlate(x, dy), atol=1e-12)
