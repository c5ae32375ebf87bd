"""Fixtures for the references that a checkout may lack: real Caffe, real models, real data."""

import importlib.util
import os
import sys

import pytest

from tests.support import devices, references
from tests.support.detectors import nano  # noqa: F401 (a fixture)
from tests.support.oracle import Oracle

os.environ["GLOG_logtostderr"] = "1"  # noqa: SIM112 (or every command leaves a log file behind)


def pytest_addoption(parser):
    parser.addoption(
        "--require-references",
        action="store_true",
        help="fail, rather than skip, a test whose reference is not installed",
    )
    parser.addoption("--device", action="append", help="test on this device alone; repeatable")


def pytest_generate_tests(metafunc):
    # A module may have a `device` of its own, with its own parameters.
    if "device" in metafunc.fixturenames and not hasattr(metafunc.module, "device"):
        metafunc.parametrize("device", devices.names(metafunc.config), indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    """The name of each device in turn, which is also the default while the test runs."""
    devices.open_or_skip(request.param, request.config)
    monkeypatch.setenv("RECAFFE_DEVICE", request.param)
    # An earlier test's set_mode_cpu would keep this one off a GPU.
    if process := sys.modules.get("caffe._process"):
        monkeypatch.setattr(process._Modes, "mode", process._Mode())
    return request.param


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty working directory, since Caffe's files name each other by relative paths."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def require(request):
    """`require(present, reason)` skips the test, or fails it under --require-references."""

    def check(present, reason):
        if not present:
            stop = pytest.fail if request.config.getoption("--require-references") else pytest.skip
            stop(reason)

    return check


@pytest.fixture(scope="session")
def oracle(require):
    """Real Caffe: see `tests.support.oracle`."""
    root = references.ORACLE
    require((root / "bin" / "caffe").exists(), f"no BVLC Caffe in {root}: run `make caffe`")
    caffe = Oracle(root)
    yield caffe
    caffe.close()


@pytest.fixture(scope="session")
def torch(require):
    """PyTorch, which some tests compare with."""
    require(importlib.util.find_spec("torch"), "no PyTorch: run `make pytorch`")
    return importlib.import_module("torch")


@pytest.fixture(scope="session")
def shared(require):
    """The folder of reference files that are not ours to distribute."""
    folder = references.SHARED
    if "RECAFFE_SHARED" not in os.environ and not folder.is_dir():
        pytest.skip("no public models: set RECAFFE_SHARED")
    require((folder / "corpus").is_dir(), f"no reference files in {folder}: set RECAFFE_SHARED")
    return folder


@pytest.fixture(scope="session")
def corpus(shared):
    """Definitions and trained models from public projects."""
    return shared / "corpus"


@pytest.fixture(scope="session")
def fashion_mnist(require):
    """The folder of Fashion-MNIST's four gzipped IDX files."""
    folder = references.FASHION_MNIST
    require(folder.is_dir(), "no Fashion-MNIST: install Debian's dataset-fashion-mnist")
    return folder
