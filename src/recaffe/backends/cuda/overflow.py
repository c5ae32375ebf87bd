"""Naming the layer that overflows FP16, after the fact.

NVIDIA's kernels raise no alarm, and checking what they write would read every image again. So a
pass is repeated with such checks only when NaN or infinity reaches the host.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Program, Timing
from recaffe.backends.gpu.overflow import Overflow
from recaffe.graph.views import View

# Compiles the same function with checks, and without its updates.
Checked = Callable[[Sequence[View]], tuple[Program, Overflow]]


class _Snapshot:
    """The runs that came before one download."""

    def __init__(self, runs: dict[Repeatable, Sequence[View]]) -> None:
        self.runs = runs


class RecentRuns:
    """The last inputs of each of a device's FP16 programs. `clone` copies an allocation."""

    def __init__(self, clone: Callable[[Any], Any]) -> None:
        self._clone, self._lock = clone, threading.Lock()
        self._inputs: WeakKeyDictionary[Repeatable, Sequence[View]] = WeakKeyDictionary()
        self._pending: WeakSet[_Snapshot] = WeakSet()

    def note(self, program: Repeatable, inputs: Sequence[View]) -> None:
        with self._lock:
            self._inputs[program] = inputs

    def start_check(self) -> Callable[[NDArray[Any]], None]:
        """Returns a function that raises an overflow's error, if one has spoiled a result.

        It is for a result of the runs so far, whatever runs before that arrives.
        """
        if not self._inputs:
            return lambda result: None
        with self._lock:
            self._pending.add(snapshot := _Snapshot(dict(self._inputs)))
        return functools.partial(self._check, snapshot)

    def preserve(self, memory: Any) -> None:
        """Copy an allocation that is about to be overwritten, if a pending check may need it."""
        if not self._pending:
            return
        with self._lock:
            pending, copy = list(self._pending), None
        for snapshot in pending:
            for program, inputs in snapshot.runs.items():
                if any(view.memory is memory for view in inputs):
                    copy = copy or self._clone(memory)
                    snapshot.runs[program] = [
                        view._replace(memory=copy) if view.memory is memory else view
                        for view in inputs
                    ]

    def _check(self, snapshot: _Snapshot, result: NDArray[Any]) -> None:
        with self._lock:
            self._pending.discard(snapshot)
        if _is_spoiled(result):
            with self._lock:
                self._inputs.clear()
            for program, inputs in snapshot.runs.items():
                program.repeat(inputs)


class Repeatable(Program):
    """An FP16 program that can be run again with checks."""

    def __init__(self, program: Program, checked: Checked, recent: RecentRuns) -> None:
        self._program, self._checked, self._recent = program, checked, recent
        self.held_bytes = program.held_bytes
        self._twin: tuple[Program, Overflow] | None = None
        self._next_version = functools.partial(next, itertools.count())

    def run(
        self, inputs: Sequence[View], stable_version: int = 0, timings: list[Timing] | None = None
    ) -> Sequence[View]:
        self._recent.note(self, inputs)
        return self._program.run(inputs, stable_version, timings)

    def repeat(self, inputs: Sequence[View]) -> None:
        self._twin = program, overflow = self._twin or self._checked(inputs)
        # Weights can overflow too, so they are prepared again.
        program.run(inputs, self._next_version())
        overflow.check()


def _is_spoiled(result: NDArray[Any]) -> bool:
    # A lone minus infinity is how a net says that none of its checks has failed.
    lowest = result.min(initial=0) if result.size > 1 else 0
    return not (-np.inf < lowest and result.max(initial=0) < np.inf)
