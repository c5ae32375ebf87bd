"""Trying a step's launches on generated data."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from recaffe.backends.base import Backend
from recaffe.backends.convolution.trials import FAILED, PERIOD, Trial, Trials
from recaffe.backends.cuda.launch import Addresses, Launch, Unsupported, without_place
from recaffe.backends.tuning import Tuner
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View

if TYPE_CHECKING:
    from recaffe.backends.cuda.runtime import Runtime

# One way to compute a step. It may raise Unsupported.
Way = Callable[[Step], Sequence[Launch]]

_RUNS = 3


def describe(step: Step) -> str:
    return f"{step.op} {[without_place(view)[1:] for view in step.inputs + step.outputs]}"


class StepTrials(Trials):
    def __init__(self, backend: Backend, runtime: Runtime) -> None:
        super().__init__(backend)
        self._runtime = runtime
        self._keeps_nan: dict[str, bool] = {}

    def fastest(self, tuner: Tuner, step: Step, ways: Sequence[Way]) -> list[Launch]:
        """The launches of the tuner's choice, or else of the first way that can serve."""
        stand_in = functools.cache(lambda: self._stand_in(step))

        def measure(way: int) -> Trial:
            trial = replace(stand_in(), scratch=[])
            try:
                launches = ways[way](trial)
            except Unsupported:
                return FAILED
            run = self._runtime.record_timed([launches] * _RUNS, self._prepare(trial, launches))
            return Trial(min(run()), self.sample(trial.outputs[0]))

        chosen = tuner.choose(f"{describe(step)} of {len(ways)}", range(len(ways)), measure)
        for way in (ways[chosen], *ways):
            with contextlib.suppress(Unsupported):
                return [*way(step)]
        raise Unsupported

    def keeps_nan(self, key: str, step: Step, way: Way) -> bool:
        if key not in self._keeps_nan:
            trial = self._stand_in(step, self._nan)
            launches = way(trial)
            self._runtime.start(launches, self._prepare(trial, launches))
            self._keeps_nan[key] = bool(np.isnan(self.sample(trial.outputs[0])).all())
        return self._keeps_nan[key]

    @functools.cached_property
    def _nan(self) -> View:
        return self.pattern(np.full(PERIOD, np.nan))

    def _stand_in(self, step: Step, inputs: View | None = None) -> Step:
        """The step on memory of its own, filled with noise or with the pattern `inputs`."""
        read = [self.filled(without_place(view), inputs) for view in step.inputs]
        return Step(step.op, read, [self.filled(without_place(view)) for view in step.outputs], ())

    def _prepare(self, step: Step, launches: Sequence[Launch]) -> Addresses:
        runtime = self._runtime
        runtime.load(launches)
        scratch = {buffer: runtime.allocate(buffer.nbytes) for buffer in step.scratch}

        def address(view: View) -> int:
            memory = scratch.get(view.memory, view.memory)
            return int(memory.address + view.offset * view.item_size)

        return address
