"""Runs one small graph on a back end and on the reference, and compares everything."""

import numpy as np

from recaffe import backends
from recaffe.backends.base import Options
from recaffe.graph.autodiff import gradients
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function, Graph, Tensor
from recaffe.graph.views import channels_last
from tests.support.numbers import assert_close


class Case:
    """Write a graph with `input`, then `check` it."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.graph = Graph()
        self.arrays = {}
        self.channels_last = set()
        self.stable = set()

    def input(self, shape, values=None, dtype="float32", last=False, stable=False):
        """With `last`, the input lies channels-last, as an earlier program might leave it."""
        value = self.graph.input(shape, dtype)
        values = self.random.standard_normal(shape) if values is None else values
        self.arrays[value] = np.broadcast_to(np.asarray(values, dtype), shape).copy()
        if last:
            self.channels_last.add(value)
        if stable:
            self.stable.add(value)
        return value

    def with_gradients(self, output, *targets):
        seeds = [(output, self.input(output.shape, last=True))]
        return [output, *gradients(list(self.graph.nodes), seeds, targets)]

    def check(self, device, outputs, updates=(), tolerance=1e-4, options=None):
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        function = Function(list(self.arrays), self.graph.nodes, outputs, list(updates))
        function.stable = frozenset(self.stable)
        function = prune(function)
        expected = self.run("reference", function)
        for actual, wanted in zip(self.run(device, function, options), expected, strict=True):
            finite = np.isfinite(wanted)
            np.testing.assert_array_equal(actual[~finite], wanted[~finite])
            assert_close(np.where(finite, actual, 0), np.where(finite, wanted, 0), tolerance)

    def run(self, device, function, options=None):
        """The outputs and then every input, after the second of two runs."""
        backend = backends.select(device)
        views = [self._upload(backend, value) for value in function.inputs]
        program = backend.compiler(options or Options()).compile(function, views)
        program.run(views)
        results = []
        for view in [*program.run(views), *views]:
            results.append(np.empty(view.shape, np.float32))
            backend.download(view, results[-1])
        return results

    def _upload(self, backend, value):
        order = channels_last(value.ndim) if value in self.channels_last else range(value.ndim)
        array = self.arrays[value].transpose(order).copy(order="C")
        view = backend.empty(array.shape, value.dtype)
        backend.upload(view, array)
        return view.permute(np.argsort(order).tolist())
