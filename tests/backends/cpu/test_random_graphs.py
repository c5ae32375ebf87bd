"""Random chains of heavy ops, so that layouts, gaps and fusions meet in unplanned ways."""

import math

import pytest

from recaffe.graph import functions as fn
from tests.backends.harness import Case
from tests.backends.test_ops import window_of

MACHINES = [(None, 1), (None, 2), (None, 7), ("avx2", 3), (None, 16)]


class Chain:
    def __init__(self, seed):
        self.case, self.weights = Case(seed), []
        self.stable, self.rank = self.pick(False, True), self.pick(1, 2, 2, 2, 3)
        size = [self.pick(1, 2, 5, 9, 14, 20 if self.rank > 2 else 41) for _ in range(self.rank)]
        shape = (self.pick(1, 2, 9), self.pick(1, 3, 4, 6, 16, 30), *size)
        self.values = [self.case.input(shape, last=self.pick(False, True))]
        while len(self.values) < 5:
            step = self.pick(self.windowed, self.windowed, self.plain)
            if (y := step(self.pick(self.values[-1], self.values[-1], *self.values))) is not None:
                self.values.append(y)

    def pick(self, *choices):
        return choices[self.case.random.integers(len(choices))]

    def weight(self, *shape):
        values = self.case.random.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))
        self.weights.append(self.case.input(shape, values, stable=self.stable))
        return self.weights[-1]

    def windowed(self, x):
        kind, channels = self.pick("plain", "plain", "transposed", "pool"), x.shape[1]
        kernel, stride, pad = self.pick(1, 2, 3, 3, 5), self.pick(1, 1, 2, 3), self.pick(0, 1, 2)
        dilation = 1 if kind == "pool" else self.pick(1, 1, 2)
        window = window_of(self.rank, kernel, stride, pad, dilation)
        span = dilation * (kernel - 1) + 1 - 2 * pad
        size = tuple((n - span) // stride + 1 for n in x.shape[2:])
        if kind == "transposed":
            size = tuple((n - 1) * stride + span for n in x.shape[2:])
        if min(size) < 1 or math.prod(size) > 2000:
            return None
        if kind == "pool":
            return fn.sum_pool(x, window, size) / kernel**self.rank
        groups = self.pick(*[n for n in (1, 1, 2, 3, channels) if channels % n == 0])
        outputs = 1 if groups == channels > 3 else self.pick(1, 3, 16, 21, 70)
        if kind == "transposed":
            weights = self.weight(channels, outputs, *window.kernel)
            return fn.deconvolution(x, weights, window, groups, size)
        weights = self.weight(groups * outputs, channels // groups, *window.kernel)
        bias = self.weight(groups * outputs, *[1] * self.rank)
        return fn.convolution(x, weights, window, groups, size) + bias

    def plain(self, x):
        other = self.pick(*[value for value in self.values if value.shape[2:] == x.shape[2:]])
        if other.shape == x.shape and self.pick(False, True):
            return fn.tanh(x + other * 0.7)
        both = fn.concatenate([x, other], 1)
        return both.slice(1, self.pick(0, 1), both.shape[1])


@pytest.mark.parametrize("seed", range(50))
def test_a_random_chain(use_cpu, poisoned_memory, seed):
    use_cpu(*MACHINES[seed % len(MACHINES)])
    poisoned_memory()
    chain = Chain(seed)
    x, *between, y = chain.values
    outputs, updates = [y, chain.pick(*between)], []
    if not chain.stable:
        _, dx, *gradients = chain.case.with_gradients(y, x, *chain.weights)
        outputs.append(dx)
        pairs = zip(chain.weights, gradients, strict=True)
        updates = [(w, w - g * 0.01) for w, g in pairs if g is not None]
    chain.case.check("cpu", outputs, updates)
