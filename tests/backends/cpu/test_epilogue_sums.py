"""In training, convolutions and pooling add up their channels on the way."""

import numpy as np
import pytest

from recaffe.backends.base import Options
from recaffe.backends.cpu import compiler
from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.layers.normalization import standardize
from tests.backends.harness import Case
from tests.backends.test_ops import window_of

AXES = 0, 2, 3


@pytest.fixture
def steps(monkeypatch):
    """Each step that the CPU lowers."""
    seen, lower = [], compiler.lower
    monkeypatch.setattr(compiler, "lower", lambda m, step: seen.append(step) or lower(m, step))
    return seen


def summing(steps):
    return [step for step in steps if isinstance(step.op, ops.Fused) and step.op.sums]


def convolve(case, x, outputs, kernel, stride=1, groups=1):
    shape = outputs, x.shape[1] // groups, kernel, kernel
    weights = case.input(shape, case.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))
    size = tuple((n - 1) // stride + 1 for n in x.shape[2:])
    return fn.convolution(x, weights, window_of(2, kernel, stride, kernel // 2), groups, size)


@pytest.mark.parametrize("seed", range(12))
def test_batchnorm_takes_its_gradients_sums_in_the_next_layers(
    use_cpu, poisoned_memory, steps, seed
):
    use_cpu([None, "avx2"][seed % 2], threads=[2, 1, 5][seed % 3])
    poisoned_memory()
    case = Case(seed)
    channels = int(case.random.choice([6, 24, 40]))
    x = case.input((3, channels, *case.random.integers(5, 20, 2).tolist()), last=True)
    scale, shift = case.input((channels, 1, 1)), case.input((channels, 1, 1))
    y = fn.relu(standardize(x, AXES, 1e-5)[0] * scale + shift)
    kernel, stride, groups = [
        (1, 1, 1), (3, 1, 1), (3, 2, 2), (3, 1, channels), (3, 2, channels), (1, 2, 1)
    ][seed // 2]  # fmt: skip
    y = convolve(case, y, channels, kernel, stride, groups)
    case.check("cpu", case.with_gradients(y, x, scale, shift))
    (step,) = summing(steps)
    # It reads the gradient and x, and finds the ReLU's mask from x.
    assert sum(view.shape == x.shape for view in step.inputs[step.op.arity :]) == 1


@pytest.mark.parametrize("limit", [None, "emulated amx"])
def test_sums_in_bf16(use_cpu, steps, limit):
    use_cpu(limit)
    case = Case()
    y = fn.relu(convolve(case, case.input((2, 64, 9, 9), last=True), 40, 1))
    case.check("cpu", [y, y.sum(AXES)], tolerance=2e-2, options=Options(precision="bf16"))
    assert summing(steps)


def test_batchnorms_statistics_are_taken_by_a_large_pointwise_layer(use_cpu, steps):
    use_cpu(threads=1)
    case = Case()
    y = convolve(case, case.input((9, 8, 48, 48), last=True), 32, 1)
    # So large a mean would cancel, unless the sums were measured from near it.
    _, mean, variance = standardize(y + case.input((32, 1, 1), 300), AXES, 1e-5)
    case.check("cpu", [mean, variance])
    assert [step.op.sums for step in summing(steps)] == [2]


def test_a_long_sum_does_not_drift(use_cpu, steps):
    use_cpu(threads=1)
    case = Case()
    x = case.input((1, 4, 1000, 1000), 0.1, last=True)
    y = fn.convolution(x, case.input((4, 1, 1, 1), 1), window_of(2, 1), 4, (1000, 1000))

    case.check("cpu", y.sum(AXES), tolerance=1e-6)
    assert summing(steps)


def test_an_infinity_stays_one_and_no_samples_sum_to_zero(use_cpu):
    use_cpu()
    for batch in (2, 0):
        case = Case()
        values = np.ones((batch, 3, 40, 40))
        values[:, 1, 2, 2] = np.inf
        x = case.input(values.shape, values, last=True)
        case.check("cpu", fn.sum_pool(x, window_of(2, 2, 2), (20, 20)).sum(AXES))
