"""The layers of YOLO's forks and SegNet's unpooling, against loops written from their formulas."""

import math

import numpy as np
import pytest

from recaffe.errors import DataError, DefinitionError
from tests.support.layers import Case, run_layer, spread
from tests.support.numbers import assert_close

BIASES = [1.1, 1.3, 2.5, 1.9, 3.2, 4.1, 0.7, 2.2]


def test_mish(device):
    x = np.float32([-1e4, -90, -20, -3, -1e-3, 0, 0.5, 19, 21, 90, 1e4])
    expected = x * np.tanh(np.logaddexp(0, np.float64(x)))
    np.testing.assert_allclose(run_layer("Mish", "", [x]), expected, 1e-5, 1e-30)


@pytest.mark.parametrize(
    ("settings", "rows", "columns"),
    [
        ("", [0, 1], [0, 1, 2]),
        ("scale: 2", [0, 0, 1, 1], [0, 0, 1, 1, 2, 2]),
        ("scale: 2 pad_out_w: true", [0, 0, 1, 1], [0, 0, 1, 1, 2]),
        ("scale_h: 3 scale_w: 1", [0, 0, 0, 1, 1, 1], [0, 1, 2]),
        ("upsample_h: 3 upsample_w: 4", [0, 0, 1], [0, 0, 1, 2]),
    ],
)
def test_upsample_repeats_its_one_bottom(device, settings, rows, columns):
    x = spread(2, 3, 2, 3)
    y = run_layer("Upsample", f"upsample_param {{ {settings} }}", [x])
    np.testing.assert_array_equal(y, x[:, :, rows][..., columns])


@pytest.mark.parametrize(
    ("size", "kernel", "settings"),
    [
        ((6, 8), 2, ""),
        ((5, 8), 2, "scale: 2 pad_out_h: true"),
        ((7, 9), 3, "upsample_h: 7 upsample_w: 9"),
    ],
)
def test_upsample_returns_values_to_their_maxima(device, size, kernel, settings):
    pooling = f"pooling_param {{ kernel_size: {kernel} stride: 2 }}"
    _, mask = run_layer("Pooling", pooling, [(2, 3, *size)], tops=2)
    x, gradient = spread(*mask.shape, seed=3), spread(2, 3, math.prod(size))
    expected, expected_diff = np.zeros_like(gradient), np.zeros_like(x)
    for place in np.ndindex(x.shape):
        expected[(*place[:2], int(mask[place]))] = x[place]
        expected_diff[place] = gradient[(*place[:2], int(mask[place]))]
    assert (np.count_nonzero(expected) < x.size) == (kernel == 3), "only overlaps share maxima"
    one = Case("Upsample", f"upsample_param {{ {settings} }}", [x, mask]).build()
    np.testing.assert_array_equal(one.forward()[0], expected.reshape(2, 3, *size))
    np.testing.assert_array_equal(one.backward(gradient.reshape(2, 3, *size))[0], expected_diff)


@pytest.mark.parametrize(
    ("mask", "message"), [([0, 2, 12], "holds 12, which is outside a 2x6"), ([1, 2, 1], "distant")]
)
def test_a_mask_that_cannot_be_followed_is_reported(device, mask, message):
    with pytest.raises(DataError, match=message):
        run_layer("Upsample", "", [(1, 1, 1, 3), [[[mask]]]])


@pytest.mark.parametrize("reverse", [False, True])
def test_reorg_moves_values_as_darknet_does(device, reverse):
    x, s = spread(2, 18, 3, 6), 3
    (n, c, h, w), expected = x.shape, np.empty(x.size, np.float32)
    for deep, (image, channel, row, column) in enumerate(np.ndindex(x.shape)):
        phase, plane = divmod(channel, c // s**2)
        place = image, plane, row * s + phase // s, column * s + phase % s
        wide = np.ravel_multi_index(place, (n, c // s**2, h * s, w * s))
        expected[wide if reverse else deep] = x.flat[deep if reverse else wide]
    y = run_layer("Reorg", f"reorg_param {{ stride: 3 reverse: {str(reverse).lower()} }}", [x])
    np.testing.assert_array_equal(y, expected.reshape((2, 2, 9, 18) if reverse else (2, 162, 1, 2)))


def sigmoid(x):
    return 1 / (1 + np.exp(-np.float64(x)))


def overlap(a, b):
    starts = [max(box[i] - box[i + 2] / 2 for box in (a, b)) for i in (0, 1)]
    ends = [min(box[i] + box[i + 2] / 2 for box in (a, b)) for i in (0, 1)]
    shared = np.maximum(np.subtract(ends, starts), 0).prod()
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


def expected_rows(heads, score, anchors, corners=True):
    """`score(values)` gives a cell's four box values and its (label, score) pairs."""
    rows = []
    for image in range(len(heads[0])):
        found, kept = [], []
        for head, sides in zip(heads, anchors, strict=True):
            _, _, height, width = head.shape
            for y, x, a in np.ndindex(height, width, len(sides)):
                (tx, ty, tw, th), pairs = score(head[image, :, y, x].reshape(len(sides), -1)[a])
                box = (x + sigmoid(tx)) / width, (y + sigmoid(ty)) / height
                box += np.exp(tw) * sides[a][0] / width, np.exp(th) * sides[a][1] / height
                found += [(value, label, box) for label, value in pairs if value > 0.4]
        for value, label, box in sorted(found, reverse=True):
            if all(overlap(box, other) < 0.3 for other in kept):
                kept.append(box)
                centre, half = np.array(box[:2]), np.array(box[2:]) / 2
                place = [*centre - half, *centre + half] if corners else box
                rows.append([image, label + corners, value, *place])
        assert 1 < len(kept) < len(found)
    return [[rows]]


def settings_text(field, extra=""):
    common = "num_classes: 3 num_box: 2 confidence_threshold: 0.4 nms_threshold: 0.3"
    return f"{field}_detection_output_param {{ {common} biases: {BIASES} {extra} }}"


@pytest.mark.parametrize(
    ("second", "extra", "corners"),
    [
        (None, "", True),
        ((2, 16, 6, 8), "", True),
        ((2, 3, 9, 9), "", False),
        ((2, 3, 9, 9), "ssd_format: true", True),
        (None, "visualize: false", False),
    ],
)
def test_yolo_detection_output_in_both_forks_forms(device, second, extra, corners):
    def score(values):
        shares = np.exp(values[5:]) / np.exp(values[5:]).sum()
        return values[:4], [(shares.argmax(), shares.max() * sigmoid(values[4]))]

    bottoms = [spread(*shape) for shape in ((2, 16, 5, 7), second) if shape]
    heads = [bottom for bottom in bottoms if bottom.shape[1] == 16]
    expected = expected_rows(heads, score, [[BIASES[:2], BIASES[2:4]]] * len(heads), corners)
    assert_close(run_layer("YoloDetectionOutput", settings_text("yolo", extra), bottoms), expected)


@pytest.mark.parametrize("gaussian", [False, True])
def test_yolov3_detection_output(device, gaussian):
    def score(values):
        if not gaussian:
            return values[:4], enumerate(sigmoid(values[5:]) * sigmoid(values[4]))
        certainty = 1 - sigmoid(values[1:8:2]).mean()
        return values[0:8:2], enumerate(sigmoid(values[9:]) * sigmoid(values[8]) * certainty)

    heads = [spread(2, 24 if gaussian else 16, *grid) * 2 for grid in ((3, 4), (6, 8))]
    pairs = np.reshape(BIASES, (4, 2))
    extra = f"mask: [2, 3, 1, 0] anchors_scale: [2, 1] gaussian_box: {str(gaussian).lower()}"
    actual = run_layer("Yolov3DetectionOutput", settings_text("yolov3", extra), heads)
    assert_close(actual, expected_rows(heads, score, [pairs[[2, 3]] / 2, pairs[[1, 0]]]))


def test_no_detections_are_written_as_each_fork_writes_them(device):
    head = np.full((2, 16, 2, 2), -9)
    marked = run_layer("YoloDetectionOutput", settings_text("yolo"), [head])
    assert marked.tolist() == [[[[image] + [-1] * 6 for image in (0, 1)]]]
    empty = run_layer("YoloDetectionOutput", settings_text("yolo"), [head, (2, 3, 4, 4)])
    assert empty.shape == (1, 1, 0, 7)


@pytest.mark.parametrize(
    ("type", "settings", "shape", "message"),
    [
        ("YoloDetectionOutput", settings_text("yolo"), (1, 50, 2, 2), "20 classes would fit"),
        ("YoloDetectionOutput", "", (1, 125, 2, 2), "needs 10 biases"),
        ("Yolov3DetectionOutput", settings_text("yolov3"), (1, 16, 2, 2), "mask_group_num is 2"),
        ("Reorg", "reorg_param { stride: 2 }", (1, 4, 3, 2), "height and width that 2 divides"),
        ("Reorg", "", (1, 4, 2, 2), "stride must be given"),
        ("Upsample", "upsample_param { scale_h: 2 }", (1, 1, 2, 2), "both scale_h and scale_w"),
        ("Upsample", "upsample_param { scale: 0 }", (1, 1, 2, 2), "scale must be 1 or more"),
    ],
)
def test_mistakes_are_named(device, type, settings, shape, message):
    with pytest.raises(DefinitionError, match=message):
        run_layer(type, settings, [shape])
