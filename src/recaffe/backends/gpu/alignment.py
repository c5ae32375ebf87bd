"""Kernels load whole vectors, so inputs that start between them are copied first."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from recaffe.backends.base import Backend, Program, Timing
from recaffe.backends.gpu.kernel import ALIGNMENT
from recaffe.graph.tensor import Function
from recaffe.graph.views import View


class Realigned(Program):
    """A program that first copies any misaligned input.

    Such inputs are rare: the part of an earlier program's output that a Slice names, say.
    """

    def __init__(
        self,
        backend: Backend,
        compile_: Callable[[Function, Sequence[View]], Program],
        function: Function,
        inputs: Sequence[View],
    ) -> None:
        self._backend, self._program = backend, compile_(function, inputs)
        self.held_bytes = self._program.held_bytes
        targets = {target for target, _ in function.updates}
        self._updated = {n for n, value in enumerate(function.inputs) if value in targets}
        self._copies: dict[int, View] = {}

    def run(
        self, inputs: Sequence[View], stable_version: int = 0, timings: list[Timing] | None = None
    ) -> Sequence[View]:
        askew = [n for n, view in enumerate(inputs) if view.offset % ALIGNMENT]
        if not askew:
            return self._program.run(inputs, stable_version, timings)
        backend, aligned = self._backend, list(inputs)
        for n in askew:
            view = inputs[n]
            if n not in self._copies:
                self._copies[n] = backend.empty((view.span,), view.dtype)
            backend.copy(_spanned(view), self._copies[n])
            aligned[n] = view._replace(memory=self._copies[n].memory, offset=0)
        outputs = self._program.run(aligned, stable_version, timings)
        for n in self._updated.intersection(askew):
            backend.copy(aligned[n], inputs[n])
        return outputs


def _spanned(view: View) -> View:
    return view._replace(shape=(view.span,), strides=(1,))
