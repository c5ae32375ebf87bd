"""A net that keeps meeting new sizes shares programs among them, and nothing shows it."""

import random

import numpy as np
import pytest

from recaffe.net.plans import canvas
from tests.support.numbers import assert_close
from tests.support.pycaffe import build, conv, fc, given, in_place, layer, noise, pool

FILLER = 'weight_filler { type: "xavier" }'


def window(kind, name, bottom, settings):
    return layer(kind, name, bottom, None, f"convolution_param {{ {settings} {FILLER} }}")


START = given("data", 1, 3, 16, 16), conv("c", "data", 16)
FITTING = {
    "proposals": (
        in_place("PReLU", "r", "c"),
        pool("p", "c"),
        window("Convolution", "v", "p", "num_output: 16 kernel_size: 3"),
        conv("scores", "v", 2, 1),
        conv("boxes", "v", 4, 1),
        layer("Softmax", "prob", "scores"),
    ),
    "skips": (
        window(
            "Convolution", "down", "c", "num_output: 8 kernel_size: 3 pad: 2 dilation: 2 stride: 2"
        ),
        window("Deconvolution", "up", "down", "num_output: 16 kernel_size: 4 stride: 2"),
        layer("Crop", "cut", "up c", None, "crop_param { offset: 1 }"),
        layer("Eltwise", "sum", "cut c"),
        layer("Concat", "joined", "sum data"),
        pool("p", "joined", "pool: MAX kernel_size: 3 stride: 2 pad: 1"),
    ),
    # Around the image these give NaN and infinity, which no window may see.
    "poisoned surround": (
        layer("AbsVal", "size", "data"),
        layer("Log", "log", "size"),
        conv("d", "log", 16, 1),
        conv("e", "d", 16),
        pool("mean", "e", "pool: AVE kernel_size: 3"),
        pool("top", "data", "pool: MAX kernel_size: 3 stride: 3"),
        layer("Eltwise", "sum", "c d"),
    ),
}
UNFIT = {
    "global pooling": (pool("p", "c", "pool: AVE global_pooling: true"), fc("f", "p")),
    "softmax along a row": (layer("Softmax", "prob", "c", None, "softmax_param { axis: 3 }"),),
    "joined side by side": (layer("Concat", "wide", "c c", None, "concat_param { axis: 3 }"),),
    "flattened": (layer("Flatten", "flat", "c"), layer("TanH", "t", "flat")),
}


@pytest.fixture
def canvases(monkeypatch):
    """The canvases made so far, which nets now use from their second size on."""
    made = []

    class Counted(canvas._Canvas):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

    monkeypatch.setattr(canvas, "EXACT_SIZES", 1)
    monkeypatch.setattr(canvas, "_Canvas", Counted)
    return made


def assert_agree(net, expected, shape, seed=0):
    for each in (net, expected):
        each.blobs["data"].reshape(*shape)
        each.forward(data=noise(shape, seed))
    for name in net.outputs:
        assert_close(net.blobs[name].data, expected.blobs[name].data, what=f"{name} for {shape}")


def pair(folder, parts):
    return build(folder, *START, *parts), build(folder, *START, *parts, device="reference")


@pytest.mark.parametrize("name", [*FITTING, *UNFIT])
def test_every_size_gives_the_references_numbers(tmp_path, device, canvases, name):
    net, expected = pair(tmp_path, (FITTING | UNFIT)[name])
    sizes = random.Random(name).sample([(h, w) for h in range(5, 17) for w in range(9, 17)], 14)
    for seed, size in enumerate(sizes):
        assert_agree(net, expected, (2, 3, *size), seed)
    assert bool(canvases) == (name in FITTING and device != "reference")
    assert len(canvases) <= 4


def test_blobs_weights_and_backward_keep_their_promises(tmp_path, device, canvases):
    net, expected = pair(tmp_path, (*FITTING["proposals"], "force_backward: true"))
    for height in (20, 19, 18):
        for each in (net, expected):
            each.params["v"][0].data[...] *= 1.5
        assert_agree(net, expected, (1, 3, height, 21))
    assert_close(net.blobs["p"].data, expected.blobs["p"].data)
    for height in (17, 21, 22):
        assert_agree(net, expected, (1, 3, height, 21))
    for each in (net, expected):
        each.blobs["boxes"].diff[...] = 1
        each.forward(start="v")
        each.backward()
    assert_close(net.blobs["data"].diff, expected.blobs["data"].diff)


def test_a_size_that_recurs_leaves_its_canvas(tmp_path, canvases):
    net = build(tmp_path, *START, *FITTING["proposals"], device="cpu")
    expected = build(tmp_path, *START, *FITTING["proposals"], device="reference")
    net.forward()
    for seed in range(canvas.RUNS_BEFORE_EXACT):
        assert_agree(net, expected, (1, 3, 13, 14), seed)
    canvases[0].run = None
    assert_agree(net, expected, (1, 3, 13, 14), 9)


def test_the_canvases_are_bounded(tmp_path, canvases, monkeypatch):
    monkeypatch.setattr(canvas, "_MOST_CANVASES", 3)
    net = build(tmp_path, *START, device="cpu")
    for width in range(9, 70, 8):
        net.blobs["data"].reshape(1, 3, 9, width)
        assert np.isfinite(net.forward()["c"]).all()
    assert (len(canvases), len(net._net.planner.canvases._known)) == (7, 3)
