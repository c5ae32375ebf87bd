"""Timing the plans for one op, on generated numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from recaffe.backends.base import Program
from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.convolution.trials import FAILED, Trial, Trials
from recaffe.backends.opencl.device import OpenClDevice
from recaffe.backends.opencl.plans import Plan
from recaffe.backends.opencl.programs import GroupTooLarge
from recaffe.backends.opencl.selection import planned
from recaffe.backends.pipeline import PipelineCompiler
from recaffe.graph.tensor import Tensor
from recaffe.graph.views import View


class Race:
    """Times a convolution's plans for the tuner.

    Nothing is allocated or compiled before the first call of `measure`.
    """

    def __init__(
        self,
        backend: OpenClDevice,
        new_compiler: Callable[[], PipelineCompiler[Any]],
        problem: ConvolutionProblem,
        plans: Sequence[Plan],
    ) -> None:
        self._backend, self._trials = backend, Trials(backend)
        self._new_compiler, self._problem, self._plans = new_compiler, problem, plans

    def measure(self, plan: Plan) -> Trial:
        try:
            return self._trials.time(self._programs[plan], self._inputs, self._spoil_scratch)
        except GroupTooLarge:
            return FAILED

    def _spoil_scratch(self) -> None:
        """Fill the arena with NaN, so that a rival's result cannot hide a skipped element."""
        for part in self._compiler.arena.parts:
            self._backend.spoil(part)

    @functools.cached_property
    def _compiler(self) -> PipelineCompiler[Any]:
        return self._new_compiler()

    @functools.cached_property
    def _programs(self) -> dict[Plan, Program]:
        """A program for each plan, compiled at once so that their kernels are built together."""
        return {plan: self._compile(plan) for plan in self._plans}

    @functools.cached_property
    def _inputs(self) -> list[View]:
        dtype = self._problem.dtype
        weights = "int8" if "int8" in dtype else "float32"
        second = dtype if self._problem.direction == "weights" else weights
        return self._trials.operands(self._problem, (dtype, second))

    def _compile(self, plan: Plan) -> Program:
        problem, hardware = self._problem, self._backend.hardware
        is_narrow = problem.dtype == "float16" and problem.direction != "weights"

        def write(*inputs: Tensor) -> Tensor:
            return planned(hardware, problem, plan, inputs, "float16" if is_narrow else "float32")

        return self._trials.compile(self._compiler, self._inputs, write, problem.stable)
