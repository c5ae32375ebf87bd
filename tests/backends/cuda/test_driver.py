"""What is said when the driver or a library cannot serve."""

import importlib.util
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from recaffe import backends
from recaffe.backends import cuda, opencl
from recaffe.backends.cuda import driver, libraries
from recaffe.errors import DeviceError


@pytest.fixture
def fake_driver(require, tmp_path, monkeypatch):
    require(shutil.which("g++"), "a fake driver needs g++")

    def build(version=13000, status=0, toolkit=13, cards=(90, 90)):
        source = f"""extern "C" {{
            int cuInit(int) {{ return {status}; }}
            int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}
            int cuDeviceGetCount(int* count) {{ *count = 2; return 0; }}
        }}"""
        path = tmp_path / "driver.so"
        command = ["g++", "-shared", "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        monkeypatch.setattr(driver, "_FILE", str(path))
        cupy = mock.MagicMock(__spec__=mock.Mock())
        cupy.cuda.nvrtc.getVersion.return_value = toolkit, 0
        cupy.cuda.nvrtc.getSupportedArchs.return_value = (61, 75, 90)[toolkit - 12 :]
        cupy.cuda.runtime.getDeviceProperties = lambda index: dict(
            zip(("major", "minor"), divmod(cards[index], 10), strict=True), name=b"GeForce"
        )
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        monkeypatch.setitem(sys.modules, "cupy.cuda", cupy.cuda)
        monkeypatch.setattr(libraries, "find", lambda name: name)

    return build


def assert_refused(message):
    with pytest.raises(DeviceError, match=message):
        cuda.open_device(0)
    assert not cuda.gpu_indices()


def test_no_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "_FILE", str(tmp_path / "absent.so"))
    assert_refused("needs NVIDIA's driver.*Install driver 580")


def test_an_old_driver(fake_driver):
    fake_driver(version=12040)
    assert_refused(r"too old: it supports CUDA 12\.4.*580 or later.*cuda12")


def test_cuda_12_serves_older_drivers_and_cards(fake_driver):
    fake_driver(version=12040, toolkit=12, cards=(61, 90))
    assert cuda.gpu_indices() == [0, 1]


def test_a_card_that_cuda_cannot_compile_for_is_left_to_opencl(fake_driver, monkeypatch):
    fake_driver(cards=(61, 61))
    assert_refused(r"GeForce, whose compute capability is 6\.1.*cuda12")
    monkeypatch.setattr(opencl, "gpu_indices", lambda with_nvidia: [0, 1] * with_nvidia)
    assert backends.gpus_numbered("0") == ["opencl:0"]


def test_looking_for_gpus_says_why_cuda_has_none(fake_driver, monkeypatch, caplog):
    fake_driver(version=11080)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    assert not cuda.gpu_indices() and not cuda.gpu_indices()
    assert caplog.text.count("supports CUDA 11.8") == 1


def test_a_driver_without_a_gpu(fake_driver):
    fake_driver(status=100)
    assert_refused("offers no GPU.*CUDA_VISIBLE_DEVICES")


def test_no_cupy(fake_driver, monkeypatch):
    fake_driver()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert_refused(r"pip install \"recaffe\[cuda\]")


def test_a_number_beyond_the_last_gpu(fake_driver, monkeypatch):
    fake_driver()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    assert list(cuda.gpu_indices()) == [0, 1]
    with pytest.raises(DeviceError, match="no cuda:2; this machine has cuda:0, cuda:1"):
        cuda.open_device(2)


def test_a_missing_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with pytest.raises(DeviceError, match=r"cudnn library cannot be loaded.*recaffe\[cuda\]"):
        libraries.find.__wrapped__("cudnn")


def test_nothing_of_pytorch_or_opencl_is_needed():
    script = "import sys; sys.modules.update(torch=None, pyopencl=None)\n"
    subprocess.run(
        [sys.executable, "-c", script + "import recaffe.backends.cuda.backend"], check=True
    )
