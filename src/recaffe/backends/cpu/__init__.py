"""The tuned CPU back end: kernels generated for this processor, on a team of threads."""

from __future__ import annotations

from recaffe.backends.cpu.compiler import CpuBackend
from recaffe.codegen.target import host_target
from recaffe.cores import thread_count


def open_device(index: int) -> CpuBackend:
    return CpuBackend(host_target(), thread_count())
