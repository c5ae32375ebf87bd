"""The CPU's choices in the shared pipeline."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.backends.base import Backend, Options
from recaffe.backends.cpu import algorithms, rules
from recaffe.backends.cpu.codegen.jit import Jit
from recaffe.backends.cpu.executable import CpuExecutable
from recaffe.backends.cpu.kernels.launch import Launch, Machine
from recaffe.backends.cpu.lower import lower
from recaffe.backends.cpu.select import select_kernels
from recaffe.backends.cpu.team import Team
from recaffe.backends.pipeline import Executable, PipelineCompiler
from recaffe.graph.passes.layout import Step
from recaffe.graph.tensor import Function, Node


class CpuCompiler(rules.CpuRules, PipelineCompiler[Sequence[Launch]]):
    def __init__(
        self, backend: Backend, options: Options, machine: Machine, jit: Jit, team: Team
    ) -> None:
        self._machine, self._jit, self._team = machine, jit, team
        super().__init__(backend, options)

    def device_description(self) -> str:
        return repr(self._machine)

    def select(self, function: Function) -> Function:
        return select_kernels(function, self._machine, "float32", self._choose)

    def _choose(self, problem: algorithms.Problem) -> algorithms.Algorithm:
        return algorithms.candidates(self._machine, problem)[0]

    def takes_epilogue(self, node: Node) -> bool:
        return rules.takes_epilogue(node)

    def lower(self, step: Step) -> Sequence[Launch]:
        return lower(self._machine, step)

    def link(self, steps: Sequence[Step], lowered: Sequence[Sequence[Launch]]) -> Executable:
        return CpuExecutable(self._jit, self._team, steps, lowered)
