"""The package installs with no compiler into a clean environment, and its demo runs there."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.references import CHECKOUT

PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"


def call(*words):
    hidden = ("PYTHON", "RECAFFE_DEVICE", "VIRTUAL_ENV")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    environment["RECAFFE_CACHE"] = os.path.abspath("cache")
    done = subprocess.run(words, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def wheel():
    call(*PIP, "wheel", "--no-deps", "--wheel-dir=dist", CHECKOUT)
    (built,) = Path("dist").glob("recaffe-*-py3-none-any.whl")
    return built


def git_url():
    """What is committed, so a file that git ignores or was never given is missed."""
    if not (shutil.which("git") and (CHECKOUT / ".git").exists()):
        pytest.skip("this is not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_clean_install_runs_the_demo(require, workdir, source):
    probe = subprocess.run(
        [*PIP, "index", "versions", "--retries=0", "hatchling"], capture_output=True
    )
    require(probe.returncode == 0, "pip cannot reach its index")
    venv.create("clean", symlinks=os.name != "nt")
    scripts = workdir / "clean" / ("Scripts" if os.name == "nt" else "bin")
    python = shutil.which("python", path=scripts)
    call(*PIP, "--python", python, "install", "--no-compile", "--only-binary=:all:", source())

    last = call(shutil.which("recaffe", path=scripts), "demo").splitlines()[-1]
    assert (
        float(re.fullmatch(r"Test accuracy (\S+) on 1,000 unseen images, in \S+ s.", last)[1])
        >= 0.75
    )
    assert "train" in call(shutil.which("caffe", path=scripts), "--help")
    assert "IDX" in call(shutil.which("convert_mnist_data.bin", path=scripts), "--help")
    package = Path(call(python, "-c", "import caffe; print(*caffe.__path__)").strip())
    assert package.is_relative_to(workdir) and (package / "py.typed").exists()
