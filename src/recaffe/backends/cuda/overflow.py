"""Naming the layer that overflows FP16, after the fact.

NVIDIA's kernels raise no alarm, and checking what they write would read every image again. So a
pass is repeated with such checks only when NaN or infinity reaches the host.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Program, Timing
from recaffe.backends.gpu.overflow import Overflow
from recaffe.graph.views import View

# Compiles the same function with checks, and without its updates.
Checked = Callable[[Sequence[View]], tuple[Program, Overflow]]


class Suspects:
    """A device's FP16 programs that have run since the last inquiry, with their last inputs."""

    def __init__(self) -> None:
        self.inputs: WeakKeyDictionary[Suspect, Sequence[View]] = WeakKeyDictionary()

    def examine(self, result: NDArray[Any]) -> None:
        """Raise the error of an overflow, if one has spoiled this array."""
        if self.inputs and not result.max(initial=0) < np.inf:
            runs = list(self.inputs.items())
            self.inputs.clear()
            for program, inputs in runs:
                program.repeat(inputs)


class Suspect(Program):
    def __init__(self, program: Program, checked: Checked, suspects: Suspects) -> None:
        self._program, self._checked, self._suspects = program, checked, suspects
        self.held_bytes = program.held_bytes
        self._twin: tuple[Program, Overflow] | None = None
        self._next_version = functools.partial(next, itertools.count())

    def run(
        self, inputs: Sequence[View], stable_version: int = 0, timings: list[Timing] | None = None
    ) -> Sequence[View]:
        self._suspects.inputs[self] = inputs
        return self._program.run(inputs, stable_version, timings)

    def repeat(self, inputs: Sequence[View]) -> None:
        self._twin = program, overflow = self._twin or self._checked(inputs)
        # Weights can overflow too, so they are prepared again.
        program.run(inputs, self._next_version())
        overflow.check()
