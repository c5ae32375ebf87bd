"""Where Winograd's rounding could show: bright flat images, and black backgrounds."""

import numpy as np
import pytest

from recaffe.backends.cpu import algorithms
from recaffe.errors import UsageError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Window
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function
from tests.backends.harness import Case


@pytest.fixture(params=[6, 8])
def side(request, monkeypatch):
    """Makes tiles of this side the only choice."""
    every = algorithms.candidates

    def only(machine, problem):
        outputs = request.param + 1 - problem.window.kernel[-1]
        return [each for each in every(machine, problem) if each.outputs == outputs]

    monkeypatch.setattr(algorithms, "candidates", only)


def convolved(case, image, weights, pad):
    rank, kernel = image.ndim - 2, weights.shape[2:]
    size = tuple(n + 2 * pad - k + 1 for n, k in zip(image.shape[2:], kernel, strict=True))
    window = Window(kernel, (1,) * rank, (pad,) * rank, (1,) * rank)
    x, w = case.input(image.shape, image, last=True), case.input(weights.shape, weights)
    return fn.convolution(x, w, window, 1, size)


def outputs_on(device, case, y):
    return case.run(device, prune(Function(list(case.arrays), case.graph.nodes, [y])))[0]


def test_edge_filters_on_a_bright_flat_image(side):
    case = Case()
    weights = case.random.standard_normal((32, 32, 3, 3))
    weights -= weights.mean((2, 3), keepdims=True)
    case.check("cpu", convolved(case, case.random.uniform(253, 255, (1, 32, 28, 28)), weights, 0))


@pytest.mark.parametrize(("size", "kernel"), [((15, 17), 3), ((15, 17), 5), ((4, 9, 8), 3)])
def test_a_window_of_zeros_leaves_a_relu_shut(side, size, kernel):
    case = Case()
    image = case.random.random((2, 20, *size)) * (case.random.random((2, 20, *size)) < 0.002)
    weights = case.random.uniform(0.5, 1, (18, 20, *[kernel] * len(size)))
    y = fn.relu(convolved(case, image, weights, kernel // 2))
    case.check("cpu", y)
    expected = outputs_on("reference", case, y) > 0
    assert 0.1 < expected.mean() < 0.9
    assert np.array_equal(outputs_on("cpu", case, y) > 0, expected)


def test_direct_convolution_by_name(monkeypatch):
    case = Case()
    image, weights = (case.random.integers(-9, 9, s) for s in [(2, 32, 24, 24), (32, 32, 3, 3)])
    y = convolved(case, image, weights, 1)
    exact = outputs_on("reference", case, y)
    assert not np.array_equal(outputs_on("cpu", case, y), exact)
    monkeypatch.setenv("RECAFFE_CONVOLUTION", "direct")
    assert np.array_equal(outputs_on("cpu", case, y), exact)
    monkeypatch.setenv("RECAFFE_CONVOLUTION", "plain")
    with pytest.raises(UsageError, match="Choose direct or fastest"):
        outputs_on("cpu", case, y)
