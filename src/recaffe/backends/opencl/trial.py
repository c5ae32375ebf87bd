"""Timing the plans for one op, on generated numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Program, Timing
from recaffe.backends.opencl.device import OpenClDevice
from recaffe.backends.opencl.hardware import Engine
from recaffe.backends.opencl.plans import Plan
from recaffe.backends.opencl.selection import HeavyOp, planned
from recaffe.backends.pipeline import Arena
from recaffe.graph import ops
from recaffe.graph.tensor import Function, Graph, Origin
from recaffe.graph.views import View, channels_last, dense_strides


class TrialCompiler(Protocol):
    """What a trial needs of a compiler of its own."""

    backend: OpenClDevice
    arena: Arena
    engine: Engine

    def compile(self, function: Function, inputs: Sequence[View]) -> Program: ...


_TIMED = (Origin("trial", "update"),)
_RUNS = 2
# Larger results are summed down to this, in which one wrong element still shows.
_MOST_COMPARED = 1 << 16


class Trial:
    """Nothing is allocated or compiled before the first call of `measure`."""

    def __init__(
        self, new_compiler: Callable[[], TrialCompiler], problem: HeavyOp, plans: Sequence[Plan]
    ) -> None:
        self._new_compiler, self._problem, self._plans = new_compiler, problem, plans

    def measure(self, plan: Plan) -> tuple[float, NDArray[Any]]:
        program, backend = self._programs[plan], self._compiler.backend
        best = math.inf
        for _ in range(_RUNS):
            # A kernel that skips an element must not be saved by its rival's result.
            for part in self._compiler.arena.parts:
                backend.spoil(part)
            timings: list[Timing] = []
            (output,) = program.run(self._inputs, 0, timings)
            best = min(best, sum(t.seconds for t in timings if t.origins == _TIMED))
        result = np.empty(output.shape, np.float32)
        backend.download(output, result)
        return best, result

    @functools.cached_property
    def _compiler(self) -> TrialCompiler:
        return self._new_compiler()

    @functools.cached_property
    def _programs(self) -> dict[Plan, Program]:
        """All at once, so that their kernels are built together."""
        return {plan: self._compile(plan) for plan in self._plans}

    @functools.cached_property
    def _inputs(self) -> list[View]:
        problem, backend, graph = self._problem, self._compiler.backend, Graph()
        key, key_view = graph.input((2,), "int32"), backend.empty((2,), "int32")
        backend.upload(key_view, np.zeros(2, np.int32))
        noise = [
            (graph.apply(ops.Random(salt), [key], (math.prod(shape),)) - 0.5).astype(dtype)
            for salt, (shape, dtype) in enumerate(zip(problem.shapes, problem.dtypes, strict=True))
        ]
        program = self._compiler.compile(Function([key], graph.nodes, noise), [key_view])
        views = []
        for position, flat in enumerate(program.run([key_view])):
            shape = problem.shapes[position]
            is_image = position == 0 or isinstance(problem.op, ops.ConvolutionWeightGradient)
            order = channels_last(len(shape)) if is_image else None
            order = (1, 0) if problem.transposed[position] else order
            views.append(flat._replace(shape=shape, strides=dense_strides(shape, order)))
        return views

    def _compile(self, plan: Plan) -> Program:
        graph = Graph()
        inputs = [graph.input(view.shape, view.dtype) for view in self._inputs]
        graph.origins = _TIMED
        result = planned(self._problem, plan, inputs, self._compiler.engine)
        graph.origins = ()
        summed: list[int] = []
        for axis in channels_last(result.ndim)[:-1]:
            if math.prod(n for a, n in enumerate(result.shape) if a not in summed) > _MOST_COMPARED:
                summed.append(axis)
        stable = frozenset(inputs[1:] if self._problem.has_stable_weights else ())
        function = Function(inputs, graph.nodes, [result.sum(summed)], stable=stable)
        return self._compiler.compile(function, self._inputs)
