"""Timing candidates on generated data, for the tuner."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Program, Timing
from recaffe.backends.cuda.launch import Launch
from recaffe.backends.gpu.kernel import ceil_div
from recaffe.graph.ops import Shape
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View

if TYPE_CHECKING:
    from recaffe.backends.cuda.backend import CudaBackend

Result = tuple[float, NDArray[Any]]
# What the tuner takes for a wrong answer.
FAILED: Result = math.inf, np.array(np.nan)

# A prime, so that no two rows of an array are likely to be equal.
_PERIOD = 65521
_SAMPLES = 1 << 14
_RUNS = 3


class Trials:
    def __init__(self, backend: CudaBackend) -> None:
        self._backend = backend
        self._pattern: View | None = None

    def noise(self, shape: Shape, strides: Shape, dtype: str, offset: int = 0) -> View:
        """The same normal numbers every time."""
        backend, view = self._backend, View(None, offset, shape, strides, dtype)
        if self._pattern is None:
            self._pattern = backend.empty((_PERIOD,))
            backend.upload(self._pattern, np.random.default_rng(0).standard_normal(_PERIOD))
        filled = backend.empty((ceil_div(offset + view.span, _PERIOD), _PERIOD), dtype)
        backend.copy(self._pattern._replace(shape=filled.shape, strides=(0, 1)), filled)
        return view._replace(memory=filled.memory)

    def of_program(self, program: Program, inputs: Sequence[View]) -> Result:
        seconds = []
        for _ in range(_RUNS):
            timings: list[Timing] = []
            (output,) = program.run(inputs, 0, timings)
            seconds.append(sum(timing.seconds for timing in timings))
        return min(seconds), self._sample(output)

    def of_launches(self, step: Step, launches: Sequence[Launch]) -> Result:
        """The step's inputs and output are device memory, and its scratch has no place yet."""
        runtime = self._backend.runtime
        scratch = {buffer: runtime.allocate(buffer.nbytes) for buffer in step.scratch}

        def address(view: View) -> int:
            memory = scratch.get(view.memory, view.memory)
            return int(memory.address + view.offset * view.item_size)

        runtime.load(launches)
        seconds = runtime.record_timed([launches] * _RUNS, address)()
        return min(seconds), self._sample(step.outputs[0])

    def _sample(self, view: View) -> NDArray[np.float32]:
        """Elements from all over, by their place in the shape and not in memory."""
        steps = [1] * len(view.shape)
        while math.prod(shape := tuple(map(ceil_div, view.shape, steps))) > _SAMPLES:
            steps[shape.index(max(shape))] += 2
        strides = tuple([stride * step for stride, step in zip(view.strides, steps, strict=True)])
        sample = np.empty(shape, np.float32)
        self._backend.download(view._replace(shape=shape, strides=strides), sample)
        return sample
