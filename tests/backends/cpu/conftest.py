import functools

import pytest

from recaffe import backends
from recaffe.backends.cpu.compiler import CpuBackend
from recaffe.codegen.target import host_target
from recaffe.errors import DeviceError


@functools.cache
def _backend(limit, threads):
    return CpuBackend(host_target(limit), threads)


@pytest.fixture
def use_cpu(monkeypatch):
    """Makes "cpu" mean a back end with this limit on instructions and this many threads."""

    def use(limit=None, threads=2):
        try:
            backend = _backend(limit, threads)
        except DeviceError as error:
            pytest.skip(str(error))
        select = backends.select
        monkeypatch.setattr(backends, "select", lambda n: backend if n == "cpu" else select(n))
        return backend

    return use
