"""The devices that tests repeat on. A test asks for the `device` fixture, and runs on each.

`pytest --device cuda:0` chooses others. A new back end adds its name to DEVICES.
"""

import pytest

from recaffe import backends
from recaffe.errors import DeviceError

CUDA = pytest.param("cuda:0", marks=pytest.mark.gpu)
DEVICES = ("reference", "cpu", CUDA)


def names(config):
    return config.getoption("--device") or DEVICES


def open_or_skip(name, config):
    """Only a GPU may be absent, and only one that was not asked for."""
    try:
        backends.select(name)
    except DeviceError as error:
        # Any machine can have an OpenCL driver, since PoCL runs on the CPU.
        is_required = name.startswith("opencl") and config.getoption("--require-references")
        if ":" not in name or config.getoption("--device") or is_required:
            raise
        pytest.skip(str(error))
