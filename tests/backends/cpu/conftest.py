import functools

import pytest

from recaffe import backends
from recaffe.backends.cpu.compiler import CpuBackend
from recaffe.backends.host import HostMemory
from recaffe.codegen.target import host_target
from recaffe.errors import DeviceError
from tests.backends.cpu import emulation


@functools.cache
def _backend(limit, threads):
    backend = CpuBackend(emulation.TARGETS.get(limit) or host_target(limit), threads)
    # So that every host makes the same choices.
    backend.machine = backend.machine._replace(cache_bytes=1 << 20)
    return backend


@pytest.fixture
def use_cpu(monkeypatch):
    """Makes "cpu" mean a back end with this many threads, and either this limit on instructions
    or this one of `emulation.TARGETS`.
    """

    def use(limit=None, threads=2):
        if limit in emulation.TARGETS:
            emulation.install(monkeypatch)
        try:
            backend = _backend(limit, threads)
        except DeviceError as error:
            pytest.skip(str(error))
        select = backends.select
        monkeypatch.setattr(backends, "select", lambda n: backend if n == "cpu" else select(n))
        return backend

    return use


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Kernels read past their operands, and must let none of that reach a result."""
    allocate = HostMemory.__init__

    def with_nans(memory, size):
        allocate(memory, size)
        memory.bytes[:] = 0xFF

    return lambda: monkeypatch.setattr(HostMemory, "__init__", with_nans)
