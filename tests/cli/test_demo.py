"""`recaffe demo` on other data. tests/end_to_end runs it as it is installed."""

import gzip
import hashlib
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from recaffe.demo import datasets
from recaffe.demo.make_sample import make_sample
from tests.support.commands import run
from tests.support.datasets import idx_bytes, noise

pytestmark = pytest.mark.usefixtures("workdir")


def write_set(folder, side=16, spell=lambda name: name):
    """Two classes, of dark and of bright images."""
    Path(folder).mkdir()
    arrays = []
    for count in (64, 14):
        labels = np.arange(count, dtype=np.uint8) % 2
        arrays += [noise(count, side, side) // 8 + 200 * labels[:, None, None], labels]
    for name, array in zip(datasets.FILES, arrays, strict=True):
        path = Path(folder, spell(name))
        contents = idx_bytes(array)
        path.write_bytes(gzip.compress(contents) if path.suffix == ".gz" else contents)
    return folder


def demo(*flags, status=0):
    return run("recaffe", "demo", "--iterations", 2, *flags, status=status)


@pytest.fixture
def mirror(workdir, monkeypatch):
    """A folder that stands in for MNIST's server."""
    folder = workdir / write_set("mirror", spell=lambda name: f"{name}.gz")
    checksums = tuple(hashlib.md5(path.read_bytes()).hexdigest() for path in datasets.find(folder))
    monkeypatch.setitem(datasets.DOWNLOADS, "mnist", datasets.Download(folder.as_uri(), checksums))
    return folder


def test_a_folder_of_idx_files_is_learned_quietly():
    folder = write_set("数据", spell=lambda name: name.replace("-idx", ".idx"))
    result = demo("--data", folder, "--iterations", 30)
    assert re.fullmatch(
        r"Test accuracy 1.000 on 14 unseen images, in [\d.]+ s.", result.stdout.splitlines()[-1]
    )
    assert result.stderr == "" and [path.name for path in Path().iterdir()] == [folder]


def test_unfit_folders_are_refused():
    assert "train-images-idx3-ubyte: not found" in demo("--data", ".", status=1).stderr
    assert "at least 16 by 16" in demo("--data", write_set("tiny", 15), status=1).stderr
    Path(write_set("cut"), datasets.FILES[2]).write_bytes(idx_bytes(noise(14, 16, 16))[:-1])
    assert datasets.FILES[2] in demo("--data", "cut", status=1).stderr


def test_a_download_happens_once(mirror):
    assert demo("--download=mnist", "--data=copy").stdout.count("Fetching") == 4
    shutil.rmtree(mirror)
    assert "Fetching" not in demo("--download=mnist", "--data=copy").stdout


def test_a_bad_download_keeps_and_replaces_nothing(mirror):
    def refusal():
        return demo("--download=mnist", "--data=copy", status=1).stderr

    first = f"{datasets.FILES[0]}.gz"
    (mirror / first).write_text("<html>")
    assert "its checksum is" in refusal()
    (mirror / first).unlink()
    assert "cannot download" in refusal() and not list(Path().glob("copy/*"))
    Path("copy").mkdir(exist_ok=True)
    Path("copy", first).write_text("mine")
    assert "is not the file at" in refusal() and Path("copy", first).read_text() == "mine"


def test_the_sample_is_the_start_of_fashion_mnist(fashion_mnist, workdir):
    make_sample(fashion_mnist, workdir)
    for made, shipped in zip(datasets.find(workdir), datasets.find(datasets.SAMPLE), strict=True):
        assert gzip.decompress(made.read_bytes()) == gzip.decompress(shipped.read_bytes())
    assert "Zalando" in (datasets.SAMPLE / "LICENSE.txt").read_text("utf-8")
