import pytest

from tests.backends import pocl
from tests.support import devices

# One entry for each back end that the harness compares with the reference.
TUNED_DEVICES = ["cpu", "opencl:0", devices.CUDA]


def pytest_generate_tests(metafunc):
    if "tuned_device" in metafunc.fixturenames:
        metafunc.parametrize("tuned_device", metafunc.config.getoption("--device") or TUNED_DEVICES)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--device"):
        pocl.hurry()
        dropped = pocl.left_out(items)
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def _skip_without_the_device(request):
    if "tuned_device" in request.fixturenames:
        devices.open_or_skip(request.getfixturevalue("tuned_device"), request.config)
