import pytest

from recaffe import backends
from recaffe.backends.opencl.compiler import OpenClCompiler
from tests.backends.opencl import profiles
from tests.support import devices


@pytest.fixture
def name(request):
    """opencl:0, or the OpenCL device that --device names."""
    asked = request.config.getoption("--device") or ["opencl:0"]
    names = [name for name in asked if name.startswith("opencl")]
    if not names:
        pytest.skip("--device names no OpenCL device")
    devices.open_or_skip(names[0], request.config)
    return names[0]


@pytest.fixture
def backend(name):
    return backends.select(name)


@pytest.fixture
def force(monkeypatch):
    """`force(plan)` overrules the heuristic."""
    return lambda plan: monkeypatch.setattr(OpenClCompiler, "choose", lambda self, problem: plan)


@pytest.fixture
def limited(backend, monkeypatch):
    """`limited(**hardware)` opens the device anew, claiming less, as "opencl:9"."""

    def reopen(**limits):
        other = profiles.pretending(backend.device, backend.hardware._replace(**limits))
        original = backends.select
        monkeypatch.setattr(
            backends, "select", lambda name=None: other if name == other.name else original(name)
        )
        return other

    return reopen
