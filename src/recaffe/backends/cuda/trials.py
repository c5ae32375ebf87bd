"""Trying kernels on generated data."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Backend, Program, Timing
from recaffe.backends.cuda.launch import Addresses, Launch, without_place
from recaffe.backends.gpu.kernel import ceil_div
from recaffe.graph.ops import Shape
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View

if TYPE_CHECKING:
    from recaffe.backends.cuda.runtime import Runtime

Result = tuple[float, NDArray[Any]]
# What the tuner takes for a wrong answer.
FAILED: Result = math.inf, np.array(np.nan)

# A prime, so that no two rows of an array are likely to be equal.
_PERIOD = 65521
_SAMPLES = 1 << 14
_RUNS = 3


class Trials:
    def __init__(self, backend: Backend, runtime: Runtime) -> None:
        self._runtime = runtime
        self._backend = backend
        self._keeps_nan: dict[str, bool] = {}

    def noise(self, shape: Shape, strides: Shape, dtype: str) -> View:
        """The same normal numbers every time."""
        return self._filled(View(None, 0, shape, strides, dtype), self._normal)

    def stand_in(self, step: Step, inputs: View | None = None) -> Step:
        """The step on memory of its own, filled with noise or with the pattern `inputs`."""
        read = [self._filled(view, inputs or self._normal) for view in step.inputs]
        return Step(step.op, read, [self._filled(view, self._normal) for view in step.outputs], ())

    def keeps_nan(self, key: str, step: Step, lower: Callable[[Step], Sequence[Launch]]) -> bool:
        if key not in self._keeps_nan:
            trial = self.stand_in(step, self._nan)
            launches = lower(trial)
            self._runtime.start(launches, self._prepare(trial, launches))
            self._keeps_nan[key] = bool(np.isnan(self._sample(trial.outputs[0])).all())
        return self._keeps_nan[key]

    def of_program(self, program: Program, inputs: Sequence[View]) -> Result:
        seconds = []
        for _ in range(_RUNS):
            timings: list[Timing] = []
            (output,) = program.run(inputs, 0, timings)
            seconds.append(sum(timing.seconds for timing in timings))
        return min(seconds), self._sample(output)

    def of_launches(self, step: Step, launches: Sequence[Launch]) -> Result:
        """`step` is a stand-in."""
        address = self._prepare(step, launches)
        seconds = self._runtime.record_timed([launches] * _RUNS, address)()
        return min(seconds), self._sample(step.outputs[0])

    @functools.cached_property
    def _normal(self) -> View:
        return self._pattern(np.random.default_rng(0).standard_normal(_PERIOD))

    @functools.cached_property
    def _nan(self) -> View:
        return self._pattern(np.full(_PERIOD, np.nan))

    def _pattern(self, values: NDArray[Any]) -> View:
        view = self._backend.empty(values.shape)
        self._backend.upload(view, values)
        return view

    def _filled(self, like: View, pattern: View) -> View:
        view = without_place(like)
        rows = self._backend.empty(
            (ceil_div(view.offset + view.span, _PERIOD), _PERIOD), view.dtype
        )
        self._backend.copy(pattern._replace(shape=rows.shape, strides=(0, 1)), rows)
        return view._replace(memory=rows.memory)

    def _prepare(self, step: Step, launches: Sequence[Launch]) -> Addresses:
        runtime = self._runtime
        runtime.load(launches)
        scratch = {buffer: runtime.allocate(buffer.nbytes) for buffer in step.scratch}

        def address(view: View) -> int:
            memory = scratch.get(view.memory, view.memory)
            return int(memory.address + view.offset * view.item_size)

        return address

    def _sample(self, view: View) -> NDArray[np.float32]:
        """Elements from all over, by their place in the shape and not in memory."""
        steps = [1] * len(view.shape)
        while math.prod(shape := tuple(map(ceil_div, view.shape, steps))) > _SAMPLES:
            steps[shape.index(max(shape))] += 2
        strides = tuple([stride * step for stride, step in zip(view.strides, steps, strict=True)])
        sample = np.empty(shape, np.float32)
        self._backend.download(view._replace(shape=shape, strides=strides), sample)
        return sample
