"""`recaffe.dnn` beside OpenCV 4's `cv2.dnn`."""

import cv2
import numpy as np
import pytest

from benchmarks.detection_models import RFB, YUFACE
from recaffe import dnn
from recaffe.errors import UsageError
from tests.support.numbers import assert_close


def test_the_constants_are_opencvs():
    names = [name for name in dnn.__all__ if name.isupper() or name.startswith("Soft")]
    assert {name for name in dir(cv2.dnn) if name.isupper()} <= set(names)
    assert [getattr(dnn, name) for name in names] == [getattr(cv2.dnn, name) for name in names]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_blobs_have_opencvs_values(dtype):
    random = np.random.default_rng(0)
    for trial in range(150):
        channels = [(), (3,), (3,), (4,)][trial % 4]
        shapes = random.integers(1, 60, (2, 2)) * (2 if trial % 5 == 0 else 1)
        images = [random.integers(0, 256, (*shape, *channels)).astype(dtype) for shape in shapes]
        size = shapes[0, ::-1] // 2 if trial % 5 == 0 else random.integers(1, 70, 2)
        keywords = {
            "scalefactor": random.choice([1, 1 / 255]),
            "size": None if trial % 7 == 0 else tuple(size.tolist()),
            "mean": [None, 127.5, (104, 117, 123)][trial % 3],
            "swapRB": bool(channels and random.integers(2)),
            "crop": bool(random.integers(2)),
        }
        actual, expected = (m.blobFromImages(images, **keywords) for m in (dnn, cv2.dnn))
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, 1e-6 if dtype == np.uint8 else 1e-4, f"trial {trial}")


def test_a_photograph_is_resized_to_the_last_bit(nano):
    image = cv2.imread(str(nano.dog))[::-1, 5:]
    actual, expected = (
        m.blobFromImage(image, 1, (416, 320), ddepth=cv2.CV_8U) for m in (dnn, cv2.dnn)
    )
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 0, 2)])
def test_an_images_layout_in_memory_does_not_matter(order):
    image = np.random.default_rng(0).integers(0, 256, (9, 40, 3), np.uint8)
    moved = np.flip(np.flip(image).transpose(order).copy().transpose(np.argsort(order)))
    np.testing.assert_array_equal(
        dnn.blobFromImage(moved, 1, (37, 11)), cv2.dnn.blobFromImage(image, 1, (37, 11))
    )


def test_suppression_keeps_what_opencv_keeps():
    random = np.random.default_rng(0)
    for trial in range(200):
        boxes = random.integers(0, 30, (trial, 4)) * (1 if trial % 2 else 0.37)
        scores = (random.integers(0, 20, trial) / 20).tolist()
        arguments = boxes.tolist(), scores, 0.3, random.uniform(0.1, 0.9), random.choice([1, 0.9])
        actual, expected = (m.NMSBoxes(*arguments, trial % 3 * 20) for m in (dnn, cv2.dnn))
        assert type(actual) is type(expected)
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("model", [RFB, YUFACE], ids=lambda model: model.name)
def test_trained_detectors_give_opencvs_outputs(device, corpus, nano, model):
    files = [str(path) for path in model.files(corpus)]
    ours, theirs = (module.readNetFromCaffe(*files) for module in (dnn, cv2.dnn))
    assert ours.getLayerNames() == theirs.getLayerNames()
    names = theirs.getUnconnectedOutLayersNames()
    assert ours.getUnconnectedOutLayersNames() == names
    images = [cv2.imread(str(path)) for path in (nano.dog, nano.eagle)]
    for batch in (images[:1], images)[: 2 if model is YUFACE else 1]:
        for net in (ours, theirs):
            net.setInput(cv2.dnn.blobFromImages(batch, model.scale, model.size, model.mean))
        for actual, expected in zip(ours.forward(names), theirs.forward(names), strict=True):
            assert_close(actual, expected)


def test_every_layers_result_is_opencvs_though_later_ones_work_in_place(device, corpus):
    model = corpus / "kpzhang93+MTCNN_face_detection_alignment/code/codes/MTCNNv2/model/det1"
    files = model.with_suffix(".caffemodel"), model.with_suffix(".prototxt")
    ours, theirs = (module.readNet(*map(str, files)) for module in (dnn, cv2.dnn))
    buffered = dnn.readNetFromCaffe(*(np.fromfile(path, np.uint8) for path in files[::-1]))
    names = theirs.getLayerNames()

    def forward(net, blob, *wanted):
        # Each time, since OpenCV would scale its input again in a second forward.
        net.setInput(blob, "data", 1 / 128, (120, 125, 130))
        return net.forward(*wanted)

    for size in ((20, 31), (12, 12)):
        blob = np.random.default_rng(0).uniform(0, 255, (2, 3, *size)).astype(np.float32)
        assert_close(forward(ours, blob, "conv1"), forward(theirs, blob, "conv1"))
        assert_close(forward(buffered, blob), forward(theirs, blob))
        results = (forward(net, blob, names) for net in (ours, theirs))
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected)
    assert ours.getLayer(ours.getLayerId(names[-1])).type == "Softmax"


def test_an_absent_gpu_falls_back_to_the_cpu_with_a_warning(monkeypatch, caplog, nano):
    monkeypatch.setattr("recaffe.backends.gpu_names", list)
    net = dnn.readNet(*nano.darknet)
    net.setPreferableBackend(dnn.DNN_BACKEND_CUDA)
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA)
    assert "using the CPU" in caplog.text


def test_mistakes_are_named(nano):
    net = dnn.readNet(*nano.darknet)
    with pytest.raises(UsageError, match="call setInput before forward"):
        net.forward()
    net.setInput(np.zeros((1, 3, 32, 32)))
    with pytest.raises(UsageError, match="no layer 'yolo_82'"):
        net.forward(["yolo_82"])
    with pytest.raises(UsageError, match="the image is None"):
        dnn.blobFromImage(None)


@pytest.mark.parametrize("kind", ["yolo", "across classes", "ssd"])
def test_detection_models_give_opencvs_boxes(corpus, nano, kind):
    image, results = cv2.imread(str(nano.dog)), []
    for module in (dnn, cv2.dnn):
        if kind == "ssd":
            model = module.DetectionModel(*map(str, YUFACE.files(corpus)))
            model.setInputSize(160, 120)
            model.setInputMean(YUFACE.mean)
        else:
            model = module.DetectionModel(module.readNet(*map(str, nano.darknet)))
            model.setInputParams(size=(320, 320), scale=1 / 255, swapRB=True)
            model.setNmsAcrossClasses(kind == "across classes")
        results.append(model.detect(image, 0.05, 0.1))
        assert model.detect(image, confThreshold=1.5) == ((), (), ())
    assert len(results[1][0]) > 1
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)


def test_weights_set_by_hand_and_repeated_names_are_as_in_opencv():
    """Colorization's script fills in its last layers, and HED calls five layers "crop"."""
    text = b"""input: "data" input_shape { dim: [1, 3, 4, 4] }
        layer { name: "a" type: "TanH" bottom: "data" top: "a" }
        layer { name: "a" type: "Sigmoid" bottom: "a" top: "b" }
        layer { name: "scale" type: "Scale" bottom: "b" top: "c" }
        layer { name: "mix" type: "Convolution" bottom: "c" top: "d"
                convolution_param { num_output: 2 kernel_size: 1 } }
        layer { name: "end" type: "Silence" bottom: "d" }"""
    random = np.random.default_rng(0)
    image, filters = random.random((4, 4, 3), np.float32), random.random((2, 3, 1, 1), np.float32)
    ours, theirs = nets = [m.readNetFromCaffe(np.frombuffer(text, "u1")) for m in (dnn, cv2.dnn)]
    for net in nets:
        net.getLayer(net.getLayerId("d")).blobs = [filters]
        net.getLayer(net.getLayerId("scale")).blobs = [np.full((1, 3), 2.6, np.float32)]
        net.setInput(cv2.dnn.blobFromImage(image))
        assert [net.getLayer(0).outputNameToIndex(name) for name in ("data", "im_info")] == [0, -1]
    assert ours.getLayerNames() == theirs.getLayerNames()
    assert ours.getUnconnectedOutLayersNames() == theirs.getUnconnectedOutLayersNames()
    assert_close(ours.forward(), theirs.forward())
    assert_close(ours.forward("a_1"), theirs.forward("a_1"))
    assert_close(ours.getParam("d"), theirs.getParam("d"))
    best, score = dnn.ClassificationModel(ours).classify(image)
    assert (best, score) == pytest.approx(cv2.dnn.ClassificationModel(theirs).classify(image))

    ours.setParam("d", 1, [10, 10])
    assert ours.forward().max() == pytest.approx(score + 10)
    with pytest.raises(UsageError, match=r"'d' has weights of \[\(2, 3, 1, 1\), \(2,\)\]"):
        ours.setParam("d", 0, np.ones(5))
    with pytest.raises(UsageError, match="a DetectionModel ends in"):
        dnn.DetectionModel(ours)
