"""The CPU as a device, and its choices in the shared pipeline."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from recaffe.backends.base import Compiler, Options
from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.convolution.trials import Trial
from recaffe.backends.cpu import algorithms, precision, rules
from recaffe.backends.cpu.algorithms import Algorithm
from recaffe.backends.cpu.chains.bands import Chain
from recaffe.backends.cpu.chains.lowering import chain_launch
from recaffe.backends.cpu.chains.selection import chain_steps
from recaffe.backends.cpu.executable import CpuExecutable
from recaffe.backends.cpu.kernels.launch import Launch, Machine
from recaffe.backends.cpu.lower import lower
from recaffe.backends.cpu.pooling import split_pools
from recaffe.backends.cpu.rewrites import fill_vectors, sum_inputs_first
from recaffe.backends.cpu.schedule import Schedule
from recaffe.backends.cpu.select import select_kernels, suits_int8
from recaffe.backends.cpu.team import ThreadPool
from recaffe.backends.cpu.transfers import Transfers
from recaffe.backends.cpu.trial import time_convolution
from recaffe.backends.host import HostBackend
from recaffe.backends.pipeline import Executable, PipelineCompiler
from recaffe.codegen.jit import Jit
from recaffe.codegen.target import Target
from recaffe.graph.passes.fold import merge_affine
from recaffe.graph.passes.layout import Layout, Step
from recaffe.graph.passes.precision import heads, narrow
from recaffe.graph.passes.quantize import quantize
from recaffe.graph.tensor import Function, Node
from recaffe.graph.views import View


class CpuBackend(HostBackend):
    name = "cpu"

    def __init__(self, target: Target, threads: int) -> None:
        self.machine = Machine.here(target, threads)
        self.jit = Jit(target)
        self.pool = ThreadPool(self.jit, threads)
        self.most_callers = threads
        self._transfers = Transfers(self.machine, self.jit, self.pool)

    def upload(self, target: View, source: NDArray[Any]) -> None:
        if not self._transfers.upload(target, source):
            super().upload(target, source)

    def download(self, source: View, target: NDArray[Any]) -> None:
        if not self._transfers.download(source, target):
            super().download(source, target)

    def compiler(self, options: Options) -> Compiler:
        return _CpuCompiler(self, options)


class _CpuCompiler(rules.CpuRules, PipelineCompiler[Sequence[Launch]]):
    def __init__(self, backend: CpuBackend, options: Options) -> None:
        threads = min(options.threads or backend.machine.threads, backend.machine.threads)
        self._cpu, self._machine = backend, backend.machine._replace(threads=threads)
        self._precision = precision.usable(self._machine.instructions, options.precision)
        super().__init__(backend, options)

    def device_description(self) -> str:
        return repr(self._machine)

    def select(self, function: Function) -> Function:
        machine, dtype = self._machine, "float32"
        if self._precision != "float32" and machine.instructions.multiplies("bfloat16"):
            dtype = "bfloat16"
        function = fill_vectors(sum_inputs_first(function, machine), machine, dtype)
        if self._precision == "int8":
            suits = functools.partial(suits_int8, machine, dtype)
            sums_pairs = machine.multiplier("int8").sums_pairs
            function = quantize(function, self.options.ranges(function), suits, True, sums_pairs)
        if dtype != "float32":
            function = narrow(function, dtype, heads(function) if function.stable else ())
        function = select_kernels(function, machine, dtype, self._choose)
        return split_pools(merge_affine(function) if self._precision == "int8" else function)

    def _choose(self, problem: ConvolutionProblem) -> Algorithm:
        candidates = algorithms.candidates(self._machine, problem)
        return self.tuner.choose(str(problem), candidates, functools.partial(self._time, problem))

    def _time(self, problem: ConvolutionProblem, algorithm: Algorithm) -> Trial:
        compiler = _CpuCompiler(self._cpu, Options(threads=self.options.threads))
        return time_convolution(self._cpu, compiler, self._machine, problem, algorithm)

    def takes_epilogue(self, node: Node) -> bool:
        return rules.takes_epilogue(node)

    def takes_sums(self, node: Node) -> bool:
        return rules.takes_sums(node)

    def join_steps(self, layout: Layout) -> Layout:
        return chain_steps(layout, self._machine)

    def lower(self, step: Step) -> Sequence[Launch]:
        return _lower(self._machine, step)

    def link(self, steps: Sequence[Step], lowered: Sequence[Sequence[Launch]]) -> Executable:
        alone = functools.partial(_lower_alone, self._machine._replace(threads=1))
        schedule = Schedule(self._cpu.jit, self._machine, steps, lowered, alone)
        return CpuExecutable(self._cpu.pool, schedule)


def _lower(machine: Machine, step: Step) -> Sequence[Launch]:
    if isinstance(step.op, Chain):
        return [chain_launch(machine, step.op.links)]
    return lower(machine, step)


def _lower_alone(machine: Machine, step: Step) -> Sequence[Launch] | None:
    """Lower a step again for one thread, in the scratch that it has; None if bits could change."""
    if not isinstance(step.op, Chain) and not rules.is_by_pixel(step.op):
        return None
    again = dataclasses.replace(step, scratch=[])
    launches = _lower(machine, again)
    if len(again.scratch) > len(step.scratch):
        return None
    for new, old in zip(again.scratch, step.scratch, strict=False):
        if new.nbytes > old.nbytes:
            return None
        new.slot, new.offset = old.slot, old.offset
    return launches
