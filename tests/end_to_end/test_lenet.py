"""BVLC's LeNet example, unmodified, on the whole of Fashion-MNIST."""

import re
import shutil

import pytest

from recaffe import backends
from recaffe.net import seeds
from tests.support.commands import run


def last_scores(result):
    return [
        float(re.findall(rf"{name} = (\S+)", result.stderr)[-1]) for name in ("accuracy", "loss")
    ]


def test_lenet_reaches_caffes_accuracy(oracle, corpus, fashion_mnist, workdir, monkeypatch):
    monkeypatch.delenv("RECAFFE_DEVICE", raising=False)
    shutil.copytree(corpus / "BVLC+caffe/examples/mnist", "examples/mnist")
    for prefix, split in (("train", "train"), ("t10k", "test")):
        files = (fashion_mnist / f"{prefix}-{x}-ubyte.gz" for x in ("images-idx3", "labels-idx1"))
        run("convert_mnist_data", *files, f"examples/mnist/mnist_{split}_lmdb", "--backend=lmdb")

    seeds.set_seed(1)  # The solver has none.
    trained = run("caffe", "train", "--solver=examples/mnist/lenet_solver.prototxt")
    if not backends.gpu_names():
        (notice,) = trained.warnings.splitlines()
        assert notice.endswith("no GPU was found; using the CPU.")
    words = ["test", "-model", "examples/mnist/lenet_train_test.prototxt", "-iterations", "100"]
    words += ["-weights", "examples/mnist/lenet_iter_10000.caffemodel"]
    scores = last_scores(run("caffe", *words))
    assert scores[0] >= 0.89
    # An image or two may lie within rounding of a tie.
    assert last_scores(trained) == pytest.approx(scores, abs=2.5e-4)
    assert last_scores(oracle.tool("caffe", *words)) == pytest.approx(scores, abs=2.5e-4)
