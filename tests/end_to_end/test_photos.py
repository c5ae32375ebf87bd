"""From a folder of JPEGs to a prediction, with real Caffe reading each file on the way."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from recaffe.formats.caffe.blobs import read_blob
from tests.support import training as t
from tests.support.commands import run
from tests.support.datasets import picture
from tests.support.numbers import assert_close
from tests.support.pycaffe import conv, fc, given, in_place, layer, pool

COLOURS = ("red", "green", "blue")
BODY = (
    conv("conv", "data")
    + in_place("ReLU", "relu", "conv")
    + pool("pool", "conv")
    + fc("out", "pool")
)


def write_photos(split, count, first_seed):
    """Generated pictures of several sizes, each tinted with the colour that is its class."""
    lines = []
    for index in range(count):
        label = index * len(COLOURS) // count
        name = f"{COLOURS[label]}/照片 {split} {index}.jpg"
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.asarray(picture(30 + index, 50, first_seed + index)) // 3
        pixels[..., label] += 150
        Image.fromarray(pixels).save(Path("photos", name))
        lines.append(f"{name} {label}\n")
    Path(f"{split}.txt").write_text("".join(lines), "utf-8")


def figures(result, pattern):
    return [float(value) for value in re.findall(pattern, result.stdout + result.stderr, re.M)]


def test_from_photos_to_a_prediction(oracle, workdir):
    size = "--resize_height=20", "--resize_width=20"
    for split, count, seed, flags in (("train", 36, 0, ["--encoded"]), ("test", 12, 100, [])):
        write_photos(split, count, seed)
        flags += [*size, "--shuffle", "--seed=1"]
        run("convert_imageset", *flags, "photos/", f"{split}.txt", f"{split}_db")

    run("compute_image_mean", "train_db", "mean.binaryproto")
    oracle.tool("compute_image_mean", "train_db", "real_mean.binaryproto")
    assert_close(read_blob("mean.binaryproto"), read_blob("real_mean.binaryproto"), 0.01)

    transform = 'mean_file: "mean.binaryproto" crop_size: 16'
    t.write_net(
        t.data("train_db", 6, t.TRAIN, f"{transform} mirror: true"),
        t.data("test_db", 6, t.TEST, transform),
        BODY,
        t.scores("out"),
    )
    fields = {"base_lr": 0.01, "test_iter": 2, "test_interval": 10}
    t.train(max_iter=20, **fields)
    resume = "-snapshot", "run_iter_20.solverstate"
    t.train(*resume, max_iter=40, **fields)
    solver = t.write_solver(max_iter=40, snapshot_prefix="real", **fields)
    theirs = oracle.tool("caffe", "train", "-solver", solver, *resume)
    assert figures(theirs, r"accuracy = (\S+)")[-1] == 1

    words = "test", "-model=net.prototxt", "-weights=run_iter_40.caffemodel", "-iterations=2"
    ours, theirs = (figures(x("caffe", *words), r"\] \w+ = (\S+)") for x in (run, oracle.tool))
    assert ours[0] == 1 and ours == pytest.approx(theirs, rel=1e-3)

    scale = in_place("Power", "scale", "data", "power_param { scale: 0.00390625 }")
    prob = layer("Softmax", "prob", "out")
    t.write_net(given("data", 1, 3, 16, 16), scale, BODY, prob, name="deploy.prototxt")
    Path("labels.txt").write_text("\n".join(COLOURS))
    files = "deploy.prototxt", "run_iter_40.caffemodel", "mean.binaryproto", "labels.txt"
    for colour in COLOURS:
        photo = min(Path("photos", colour).glob("* test *"))
        ours, theirs = (x("classification", *files, photo) for x in (run, oracle.tool))
        assert ours.stdout.splitlines()[1].endswith(f'"{colour}"')
        ours, theirs = (figures(result, r'^(\S+) - "') for result in (ours, theirs))
        assert len(ours) == 3 and ours == pytest.approx(theirs, abs=2e-3)
