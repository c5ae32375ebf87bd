"""Steps that run band by band, and plans for a caller with one core, change no bit."""

import numpy as np
import pytest

from recaffe.backends.base import Options
from recaffe.backends.cpu import compiler
from recaffe.backends.cpu.chains import lowering, selection
from recaffe.backends.cpu.team import ThreadPool
from recaffe.graph import functions as fn
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function
from tests.backends.cpu.test_precision import kernel_names
from tests.backends.harness import Case
from tests.backends.test_ops import window_of


class Blocks:
    """A random net of the blocks that mobile, residual and dense nets are made of."""

    def __init__(self, seed):
        self.case = Case(seed)
        shape = self.pick(1, 1, 3), self.pick(3, 16, 20), self.pick(17, 30, 41), self.pick(9, 14)
        self.y = self.conv(self.case.input(shape, last=shape[1] > 3), 32, 3, self.pick(1, 2))
        for _ in range(3):
            blocks = self.inverted, self.residual, self.dense, self.shuffled, self.pooled
            self.y = self.pick(*blocks)(self.y)

    def pick(self, *choices):
        return choices[self.case.random.integers(len(choices))]

    def weight(self, *shape):
        values = self.case.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        return self.case.input(shape, values, stable=True)

    def conv(self, x, outputs, kernel=1, stride=1, groups=1, dilation=1):
        window = window_of(2, kernel, stride, kernel // 2 * dilation, dilation)
        weights = self.weight(outputs, x.shape[1] // groups, kernel, kernel)
        size = tuple((n - 1) // stride + 1 for n in x.shape[2:])
        return fn.relu(
            fn.convolution(x, weights, window, groups, size) + self.weight(outputs, 1, 1)
        )

    def inverted(self, x):
        y = self.conv(self.conv(x, 48), 48, 3, self.pick(1, 2), groups=48)
        y = self.conv(y, x.shape[1])
        return x + y if x.shape == y.shape else y

    def residual(self, x):
        gate = self.case.input((*x.shape[:2], 1, 1))
        y = self.conv(self.conv(x, 32), 32, 3, dilation=self.pick(1, 2))
        return self.conv(y, x.shape[1]) * gate + x

    def dense(self, x):
        y = self.conv(self.conv(fn.relu(x * self.weight(x.shape[1], 1, 1)), 32), 32, 3)
        return fn.concatenate([x, y], 1)

    def shuffled(self, x):
        half = x.shape[1] // 2
        y = self.conv(self.conv(x.slice(1, half, 2 * half), half), half, 3, groups=half)
        both = fn.concatenate([x.slice(1, 0, half), y], 1)
        return both.reshape((-1, 2, half, *x.shape[2:])).permute((0, 2, 1, 3, 4)).reshape(x.shape)

    def pooled(self, x):
        size = tuple(n // 2 + 1 for n in x.shape[2:])
        return fn.max_pool(self.conv(x, 32, 3), window_of(2, 3, 2, 1), size)[0]

    def run(self, options):
        case = self.case
        function = Function(
            list(case.arrays), case.graph.nodes, [self.y], [], frozenset(case.stable)
        )
        return case.run("cpu", prune(function), options)[0]


@pytest.mark.parametrize("seed", range(16))
def test_bands_change_no_bit(monkeypatch, use_cpu, poisoned_memory, seed):
    use_cpu("emulated amx" if seed == 0 else None, 7)
    poisoned_memory()
    net, options = Blocks(seed), Options("bf16" if seed == 0 else "float32")
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "chain_steps", lambda layout, _: layout)
        expected = net.run(options)
    assert np.isfinite(expected).all() and expected.any()

    def any_height(_, links):
        return links[-1].multiple * net.pick(1, 2, 3, 50)

    monkeypatch.setattr(selection, "_alone", lambda *_: 1e12)
    monkeypatch.setattr(lowering, "band_height", any_height)
    assert any("bands" in name for name in kernel_names(net.case, net.y, options))
    np.testing.assert_array_equal(net.run(options), expected)


@pytest.mark.parametrize("seed", range(4))
def test_a_caller_among_many_gets_the_same_bits(monkeypatch, use_cpu, poisoned_memory, seed):
    use_cpu(None, 16)
    poisoned_memory()
    net, teams, run = Blocks(seed), set(), ThreadPool.run
    expected = net.run(Options())
    monkeypatch.setattr(ThreadPool, "is_crowded", lambda _: True)
    monkeypatch.setattr(ThreadPool, "run", lambda *a: (teams.add(a[-1]), run(*a)))
    np.testing.assert_array_equal(net.run(Options()), expected)
    assert teams == {1}


def test_values_too_large_for_the_cache_are_chained(use_cpu):
    use_cpu(None, 1)
    net = Blocks(0)
    x = net.case.input((1, 16, 160, 160), last=True)
    y = net.conv(net.conv(net.conv(x, 96), 96, 3, groups=96), 16)
    (kernel,) = kernel_names(net.case, y, Options())
    assert kernel.startswith("bands") and "depthwise" in kernel
