"""Random nets, of which every layer's result is compared with OpenCV 4's."""

import re

import cv2

from recaffe import dnn
from tests.differential.generator import Sketch, draw
from tests.differential.recipes import RECIPES
from tests.dnn.side_by_side import as_buffer, caffemodel
from tests.support.numbers import assert_close

IN_OPENCV = """convolution pooling lrn mvn inner_product scale_or_bias neuron prelu dropout eltwise
    neuron_of_a_bounded_value softmax concat slices flatten reshape crop plumbing"""
# What docs/dnn.md lists as misread by OpenCV.
MISREAD = re.compile(
    r'round_mode|_dim|transpose: true|"Deconvolution".*dilation|"Scale"( bottom: \S+){2}.*bias_term'
)


def results(module, sketch):
    net = module.readNetFromCaffe(as_buffer(sketch.text), as_buffer(caffemodel(sketch.weights)))
    net.enableFusion(False)
    for name, values in sketch.inputs[0].items():
        net.setInput(values, name)
    return dict(zip(net.getLayerNames(), net.forward(net.getLayerNames()), strict=True))


def test_random_nets_agree_with_opencv(monkeypatch):
    monkeypatch.setenv("RECAFFE_DEVICE", "reference")
    recipes, compared = [each for each in RECIPES if each.__name__ in IN_OPENCV.split()], 0
    # The others end in losses, or are slow.
    for seed in (seed for seed in range(400) if Sketch(seed).forced and not Sketch(seed).large):
        sketch = draw(seed, recipes)
        if MISREAD.search(sketch.text) or any(len(s) > 4 for s in sketch.shapes.values()):
            continue
        try:
            expected = results(cv2.dnn, sketch)
        except cv2.error:
            continue
        actual, compared = results(dnn, sketch), compared + 1
        assert list(actual) == list(expected)
        for name, values in expected.items():
            assert_close(actual[name], values, 1e-4, f"{name} of net {seed}")
    assert compared > 30
