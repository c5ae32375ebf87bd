"""The MNIST, siamese and CIFAR converters, and compute_image_mean."""

import gzip
import os

import numpy as np
import pytest

from recaffe.formats.caffe.blobs import read_blob
from recaffe.formats.databases import open_database
from recaffe.workflows.databases import classic_sets
from tests.support.commands import run
from tests.support.datasets import (
    BACKENDS,
    idx_bytes,
    noise,
    read_database,
    write_database,
)
from tests.support.numbers import assert_close

IMAGES, LABELS = noise(30, 5, 4), noise(30) % 3
CIFAR_FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").write_bytes(idx_bytes(IMAGES))
    (tmp_path / "labels").write_bytes(idx_bytes(LABELS))
    return tmp_path


@pytest.mark.parametrize("backend", BACKENDS)
def test_mnist_records_and_log_are_caffes(oracle, folder, backend):
    theirs = oracle.tool("convert_mnist_data", "images", "labels", "real", f"--backend={backend}")
    (folder / "images").write_bytes(gzip.compress(idx_bytes(IMAGES)))
    ours = run("convert_mnist_data", "images", "labels", "db", f"--backend={backend}")
    assert list(open_database("db").items()) == list(open_database("real").items())
    assert ours.messages == theirs.messages[1:]


def test_a_truncated_idx_file_leaves_no_database(folder):
    os.truncate("images", 300)
    failure = run("convert_mnist_data", "images", "labels", "db", status=1).stderr
    assert "30 images take 616 bytes, and it holds 300" in failure
    assert sorted(os.listdir()) == ["images", "labels"]


def test_siamese_pairs(oracle):
    oracle.tool("convert_mnist_siamese_data", "images", "labels", "real")
    run("convert_mnist_siamese_data", "images", "labels", "db", "--seed=1")
    classes = {image.tobytes(): label for image, label in zip(IMAGES, LABELS, strict=True)}
    for name in ("db", "real"):
        keys, pairs, labels = read_database(name)
        assert keys == [f"{index:08d}" for index in range(30)]
        assert labels == [classes[a.tobytes()] == classes[b.tobytes()] for a, b in pairs]
    assert set(read_database("db")[2]) == {0, 1}
    assert (
        "Processed 30 files."
        in oracle.tool("compute_image_mean", "-backend=leveldb", "db").messages
    )


def test_cifar_records_are_caffes(oracle, folder):
    random = np.random.default_rng(0)
    for name in CIFAR_FILES:
        with open(name, "wb") as file:  # Sparse but for its first and last records.
            for record in (0, 9999):
                file.seek(record * 3073)
                file.write(bytes([random.integers(10)]) + random.bytes(3072))
    (folder / "real").mkdir()
    oracle.tool("convert_cifar_data", ".", "real", "leveldb")
    run("convert_cifar_data", ".", "out", "leveldb")
    for name, count in (("cifar10_train_leveldb", 50_000), ("cifar10_test_leveldb", 10_000)):
        ours, real = open_database(f"out/{name}"), open_database(f"real/{name}")
        assert len(ours) == len(real) == count
        for index in (*range(0, count, 10_000), *range(9999, count, 10_000)):
            assert (ours.key(index), ours.value(index)) == (real.key(index), real.value(index))


def test_a_truncated_cifar_file_is_refused_before_anything_is_written(folder, monkeypatch):
    monkeypatch.setattr(classic_sets, "RECORDS_PER_FILE", 2)
    for name in CIFAR_FILES:
        (folder / name).write_bytes(bytes(4000 if name == "test_batch.bin" else 2 * 3073))
    failure = run("convert_cifar_data", ".", "out", "lmdb", status=1).stderr
    assert "test_batch.bin is truncated: 2 images take 6,146 bytes, and it holds 4,000" in failure
    assert not (folder / "out").exists()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_the_mean_is_caffes(oracle, folder, dtype):
    write_database("db", noise(1100, 3, 4, 5).astype(dtype))
    theirs = oracle.tool("compute_image_mean", "db", "real.binaryproto")
    ours = run("compute_image_mean", "db", "mean.binaryproto", "--backend=leveldb")
    assert_close(read_blob("mean.binaryproto"), read_blob("real.binaryproto"), 1e-6)
    assert os.path.getsize("mean.binaryproto") == os.path.getsize("real.binaryproto")
    assert "Processed 1100 files." in ours.messages
    for mine, real in zip(ours.messages[-4:], theirs.messages[-4:], strict=True):
        assert mine.split(": ")[0] == real.split(": ")[0]
        assert float(mine.split()[-1]) == pytest.approx(float(real.split()[-1]), 1e-4)


def test_the_mean_of_an_empty_database():
    write_database("db", [])
    assert "db has no records" in run("compute_image_mean", "db", status=1).stderr
