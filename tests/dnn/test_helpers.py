"""The functions for blobs and boxes, beside OpenCV 4's."""

import cv2
import numpy as np
import pytest

from recaffe import dnn
from tests.dnn.side_by_side import as_buffer, caffemodel, layer, random
from tests.support.numbers import assert_close


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_blobs_with_params_and_their_boxes_are_opencvs(dtype):
    chance = np.random.default_rng(0)
    for trial in range(72):
        shape = (*chance.integers(8, 40, 2), *[(), (3,), (3,), (4,)][trial % 4])
        image = chance.integers(0, 256, shape).astype(dtype)
        settings = {
            "scalefactor": [(0.5, 2, 3, 4), 0.25][trial % 5 == 0],
            "size": tuple(chance.integers(8, 40, 2).tolist()),
            "mean": (10, 20, 30),
            "swapRB": bool(shape[2:] == (3,) and chance.integers(2)),
            "datalayout": [dnn.DNN_LAYOUT_NCHW, dnn.DNN_LAYOUT_NHWC][chance.integers(2)],
            "mode": trial % 3,
            "borderValue": (114.4, 50, 300),
        }
        ours, theirs = (module.Image2BlobParams(**settings) for module in (dnn, cv2.dnn))
        assert (ours.scalefactor, ours.mean) == (theirs.scalefactor, theirs.mean)
        actual = dnn.blobFromImageWithParams(image, ours)
        assert_close(actual, cv2.dnn.blobFromImageWithParams(image, theirs), 1e-5, f"trial {trial}")
        assert_equal(dnn.blobFromImagesWithParams([image], param=theirs), actual)
        boxes, size = chance.integers(0, 30, (4, 4)).tolist(), shape[1::-1]
        assert_equal(*(each.blobRectsToImageRects(boxes, size) for each in (ours, theirs)))
        assert ours.blobRectToImageRect(boxes[0], size) == theirs.blobRectToImageRect(
            boxes[0], size
        )


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_images_from_a_blob_are_opencvs(channels):
    blob = random(2, channels, 4, 5)
    assert_equal(dnn.imagesFromBlob(blob), cv2.dnn.imagesFromBlob(blob))


def trials(count):
    chance = np.random.default_rng(0)
    for trial in range(count):
        boxes = chance.integers(trial % 2, 20, (trial, 4)).tolist()
        yield chance, boxes, chance.random(trial).tolist(), 0.2, chance.uniform(0.1, 0.9)


def test_suppression_by_class_keeps_what_opencv_keeps():
    for chance, boxes, scores, *thresholds in trials(60):
        classes, eta = chance.integers(0, 3, len(boxes)).tolist(), chance.choice([1, 0.9])
        arguments = boxes, scores, classes, *thresholds, eta, len(boxes) % 3 * 10
        assert_equal(*(module.NMSBoxesBatched(*arguments) for module in (dnn, cv2.dnn)))


def test_suppression_of_turned_boxes_keeps_what_opencv_keeps():
    for chance, _, scores, *thresholds in trials(30):
        numbers = chance.uniform(1, [20, 20, 15, 15, 360], (len(scores), 5)).tolist()
        boxes = [((x, y), (width, height), angle) for x, y, width, height, angle in numbers]
        arguments = scores, *thresholds, chance.choice([1, 0.9]), len(boxes) % 3 * 10
        expected = cv2.dnn.NMSBoxesRotated(boxes, *arguments)
        assert_equal(dnn.NMSBoxesRotated(boxes, *arguments), expected)
        assert_equal(
            dnn.NMSBoxesRotated([cv2.RotatedRect(*b) for b in boxes], *arguments), expected
        )


def test_soft_suppression_gives_opencvs_scores():
    for chance, *arguments in trials(60):
        arguments += [len(arguments[0]) % 3 * 4, chance.uniform(0.2, 1), int(chance.integers(1, 3))]
        (scores, kept), (wanted, expected) = (m.softNMSBoxes(*arguments) for m in (dnn, cv2.dnn))
        assert_equal(kept, expected)
        np.testing.assert_allclose(scores, wanted, 1e-5)


def test_a_shrunk_model_has_opencvs_weights_in_both(tmp_path):
    text = 'input: "x"' + layer("InnerProduct", "x", "inner_product_param { num_output: 20 }")
    whole = caffemodel({"y_layer": [(20, 30), (20,)]}, "InnerProduct")
    (tmp_path / "whole").write_bytes(whole)
    weights = []
    for writer in (dnn, cv2.dnn):
        writer.shrinkCaffeModel(str(tmp_path / "whole"), str(tmp_path / "half"))
        half = (tmp_path / "half").read_bytes()
        assert len(half) < 0.6 * len(whole)
        nets = (m.readNetFromCaffe(as_buffer(text), as_buffer(half)) for m in (dnn, cv2.dnn))
        weights += [net.getParam("y_layer") for net in nets]
    for other in weights[1:]:
        assert_equal(weights[0], other)
