import shutil

import pytest

from recaffe import backends
from recaffe.backends.cuda.backend import CudaBackend
from tests.backends.cuda.emulator import Emulator
from tests.support import devices


@pytest.fixture(scope="session")
def _emulator(require, tmp_path_factory):
    require(shutil.which("g++"), "the emulated GPU needs g++")
    return Emulator(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def install(monkeypatch):
    """`install(runtime)` makes it the device called cuda:0."""

    def install(runtime):
        backend, open_ = CudaBackend(runtime), backends._open
        monkeypatch.setattr(
            backends, "_open", lambda kind, n: backend if kind == "cuda" else open_(kind, n)
        )
        return backend

    return install


@pytest.fixture
def emulated(_emulator, install):
    return install(_emulator)


@pytest.fixture
def real(request):
    devices.open_or_skip("cuda:0", request.config)
    return backends.select("cuda:0")


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    """The back end called cuda:0: first over the emulator, and then over a GPU."""
    return request.getfixturevalue(request.param)
