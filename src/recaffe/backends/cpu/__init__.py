"""The tuned CPU back end: kernels generated for this processor, on a team of threads."""

from __future__ import annotations

from recaffe.backends.base import Compiler, Options
from recaffe.backends.cpu.codegen.jit import Jit
from recaffe.backends.cpu.codegen.target import Target, host_target
from recaffe.backends.cpu.compiler import CpuCompiler
from recaffe.backends.cpu.kernels.launch import Machine
from recaffe.backends.cpu.team import Team, thread_count
from recaffe.backends.host import HostBackend


class CpuBackend(HostBackend):
    name = "cpu"

    def __init__(self, target: Target, threads: int) -> None:
        self.machine = Machine(target, threads)
        self._jit = Jit(target)
        self._team = Team(self._jit, threads)

    def compiler(self, options: Options) -> Compiler:
        return CpuCompiler(self, options, self.machine, self._jit, self._team)


def open_device(index: int) -> CpuBackend:
    return CpuBackend(host_target(), thread_count())
