"""YOLOv3's post-processing, against the plain NumPy version that the benchmark times."""

import numpy as np
import pytest

from benchmarks.yolo_heads import generated_heads, plain_decode, quantized, trained_heads
from recaffe import backends
from recaffe.detection import activation, decode_yolo, dequantize_sigmoid
from recaffe.detection.yolo import COCO_ANCHORS
from recaffe.errors import RecaffeError
from tests.support.numbers import assert_close


def assert_same(found, expected):
    assert found.labels.tolist() == expected[:, 5].tolist()
    assert_close(found.scores, expected[:, 4], 1e-5)
    assert_close(found.boxes, expected[:, :4], 1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "float32"])
def test_everything_is_dequantised_and_squashed(device, dtype):
    heads, pairs = quantized(generated_heads(), dtype)
    heads[1] = heads[1].transpose(1, 2, 0)
    results = dequantize_sigmoid(heads, pairs)
    for result, head, (scale, zero) in zip(results, heads, pairs, strict=True):
        assert_close(result, 1 / (1 + np.exp((zero - np.float64(head)) * scale)), 1e-6)


def test_three_heads_take_one_kernel():
    program = activation._program(backends.select("cpu"), (12, 48, 192), "int8", ((1, 2),) * 3)
    timings = []
    program.compiled.run([program._input], timings=timings)
    assert len(timings) == 1


@pytest.mark.parametrize("dtype", ["uint8", "int8", "float32"])
@pytest.mark.parametrize("image_size", [(576, 768), (999, 301)])
def test_full_size_heads_give_the_plain_versions_boxes(dtype, image_size):
    heads, pairs = quantized(generated_heads(seed=image_size[0]), dtype)
    expected = plain_decode(heads, image_size, pairs, COCO_ANCHORS)
    assert len(expected) > 30
    assert_same(decode_yolo(heads, image_size, pairs), expected)
    # Finest first, channels last, and a batch axis.
    last = [head.transpose(1, 2, 0).copy()[None] for head in heads[::-1]]
    assert_same(decode_yolo(last, image_size, pairs[::-1]), expected)


@pytest.mark.parametrize("confidence", [0, 0.01, 0.5, 0.9, 1])
def test_crowded_heads_at_any_threshold(confidence):
    random, anchors = np.random.default_rng(1), [20, 30, 50, 40, 90, 70, 60, 120]
    heads = [random.integers(0, 256, (22, *grid), np.uint8) for grid in ((4, 6), (8, 12))]
    pairs = [(0.03, 120), (0.025, 140)]
    expected = plain_decode(heads, (90, 160), pairs, anchors, confidence, 0.3)
    assert (len(expected) > 0) == (confidence < 1)
    found = decode_yolo(
        heads, (90, 160), pairs, anchors=anchors, classes=6, confidence=confidence, nms=0.3
    )
    assert_same(found, expected)


def test_the_trained_models_quantised_heads_show_the_dog_and_the_car(corpus, nano):
    heads, pairs = quantized(trained_heads(corpus), "uint8")
    found = decode_yolo(heads, (576, 768), pairs, anchors=nano.anchors, classes=20)
    assert_same(found, plain_decode(heads, (576, 768), pairs, nano.anchors))
    names = nano.names.read_text().split()
    assert {names[label] for label in found.labels[:2]} == {"dog", "car"}


def test_a_box_worked_by_hand():
    head = np.full((6, 2, 4), -9, np.float32)
    head[:, 1, 2] = np.log(3), 0, np.log(2), 0, 9, 9
    settings = {"anchors": [10, 8], "classes": 1, "input_size": (32, 64), "scale_xy": [1.2]}
    # The centre is at 2.8 and 1.5 cells of 16 pixels.
    stretched = decode_yolo([head], (64, 64), letterbox=False, **settings)
    assert_close(stretched.boxes, [[34.8, 40, 54.8, 56]])
    assert_close(decode_yolo([head], (64, 64), **settings).boxes, [[37.6, 40, 64, 56]])
    assert not decode_yolo([head * np.nan], (64, 64), **settings)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((75, 2, 2), {}, "need 3 . .5 . 80. = 255 channels, but the head has 75; 20 classes would"),
        ((2, 255, 2, 2), {}, "batch axis of 1"),
        ((18, 18, 18), {"classes": 1}, "give channels_last"),
        ((255, 2, 2), {"quantization": None}, "uint8 heads need quantization"),
        ((255, 2, 2), {"quantization": [(128, 0.1)] * 3}, "a whole zero point"),
        ((255, 2, 2), {"quantization": [(1, 0)]}, "for each of 3 heads"),
        ((255, 2, 2), {"anchors": [1, 2]}, "equally many for each of 3"),
        ((255, 2, 2), {"confidence": 25}, "confidence must be from 0 to 1"),
        ((255, 2, 2), {"image_size": (9, 9, 3)}, "a height and a width"),
    ],
)
def test_mistakes_are_named(shape, settings, message):
    usual = {"image_size": (9, 9), "quantization": [(0.1, 128)] * 3}
    with pytest.raises(RecaffeError, match=message):
        decode_yolo([np.zeros(shape, np.uint8)] * 3, **usual | settings)
