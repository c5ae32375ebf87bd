"""The examples, run as their README says, on the default device."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
from PIL import Image

from recaffe.demo.datasets import FILES, SAMPLE
from recaffe.formats.datasets import idx
from tests.support.commands import run
from tests.support.references import CHECKOUT

needs_sh = pytest.mark.skipif(not shutil.which("sh"), reason="there is no POSIX shell")
CLASSES = {1: "trousers", 7: "运动鞋", 8: "hand bags"}


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return shutil.copytree(CHECKOUT / "examples", tmp_path_factory.mktemp("own") / "examples")


def start(folder, *words):
    """What the command prints, and then what it logs."""
    words = [sys.executable if word == "python" else word for word in words]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONUTF8": "1"}
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def numbers(name, text):
    return [float(number) for number in re.findall(rf"{name}(?: =|:)? ([-\d.e+]+)", text)]


@pytest.fixture(scope="module")
def lenet(examples, fashion_mnist):
    folder = examples / "lenet"
    log = start(folder, "sh", "run.sh", fashion_mnist)
    return folder / "deploy.prototxt", folder / "lenet_iter_2000.caffemodel", log


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Fashion-MNIST's images as JPEG files of several sizes: 50 of each class, and 20 unseen."""
    root = tmp_path_factory.mktemp("my photos")
    images, labels = idx.read_pair(*(SAMPLE / f"{name}.gz" for name in FILES[:2]))
    for label, name in CLASSES.items():
        for index, image in enumerate(images[labels == label][:70]):
            path = root / ("seen" if index < 50 else "unseen") / name / f"{index}.JPG"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).resize((40 + index, 50)).save(path)
    return root


def share_right(output, photos):
    """Runs the command that the example printed."""
    command = shlex.split(re.search(r"(recaffe classify.*) PHOTO_OR_FOLDER", output)[1])
    rows = [*map(json.loads, run(*command, photos / "unseen", "--json").stdout.splitlines())]
    assert len(rows) == 60
    return np.mean([row["top"][0]["label"] in row["file"] for row in rows])


@needs_sh
def test_lenet(lenet):
    assert numbers("accuracy", lenet[2])[-1] > 0.86


@needs_sh
def test_cifar10_on_generated_images(examples, tmp_path):
    random = np.random.default_rng(0)
    labels = random.integers(10, size=(10_000, 1), dtype=np.uint8)
    tints = random.integers(128, size=(10, 3), dtype=np.uint8).repeat(1024, axis=1)
    images = tints[labels[:, 0]] + random.integers(128, size=(10_000, 3072), dtype=np.uint8)
    np.hstack([labels, images]).tofile(tmp_path / "test_batch.bin")
    for number in range(1, 6):
        os.link(tmp_path / "test_batch.bin", tmp_path / f"data_batch_{number}.bin")
    solver = examples / "cifar10/solver.prototxt"
    brief = r"(test_interval|max_iter): \d+", r"\1: 30"
    solver.write_text(re.sub(*brief, solver.read_text()).replace("test_iter: 100", "test_iter: 2"))
    log = start(solver.parent, "sh", "run.sh", tmp_path)
    shutil.rmtree(solver.parent)
    assert numbers("accuracy", log)[-1] > 0.8


def test_own_photos(examples, photos, tmp_path):
    flags = "--size=24", "--iterations=80"
    output = start(examples / "photos", "python", "train.py", photos / "seen", tmp_path, *flags)
    assert share_right(output, photos) > 0.85


@needs_sh
def test_fine_tuning(examples, lenet, photos, tmp_path):
    arguments = *lenet[:2], photos / "seen", tmp_path, "--scale=0.00390625", "--iterations=20"
    output = start(examples / "photos", "python", "fine_tune.py", *arguments)
    assert "has no weights for 'ip2_new', which" in output
    assert share_right(output, photos) > 0.9


@needs_sh
def test_net_surgery(examples, lenet, tmp_path):
    output = start(examples, "python", "net_surgery.py", *lenet[:2], tmp_path / "scanner")
    assert numbers("at the old size", output)[0] < 1e-4
    assert "(1, 1, 56, 56) gives (1, 10, 8, 8)" in output


def test_backpropagation(examples):
    output = start(examples, "python", "backpropagation.py")
    by_hand, computed = (re.findall(f"{source}: (.*)", output) for source in ("by hand", "the net"))
    assert by_hand == computed
    assert by_hand[2:4] == ["0.6317", "0.4683 -0.4683"]


def test_custom_layers(examples):
    log = start(
        examples / "custom_layer", "python", "-m", "recaffe", "train", "-solver=solver.prototxt"
    )
    first, *_, last = numbers(", loss", log)
    assert last < min(first / 100, 1e-3)
