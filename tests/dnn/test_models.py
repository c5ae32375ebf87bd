"""The model classes, beside OpenCV 4's."""

import cv2
import numpy as np
import pytest

from recaffe import dnn
from recaffe.errors import UsageError
from tests.dnn.side_by_side import as_buffer, both, caffemodel, layer, random
from tests.support.numbers import assert_close

FRAME = np.random.default_rng(0).integers(0, 256, (30, 44, 3), np.uint8)
INPUT = 'input: "x" input_shape { dim: [1, 3, 6, 8] }\n'
MAPS = INPUT + layer("Convolution", "x", "convolution_param { num_output: 5 kernel_size: 1 }")


@pytest.fixture(autouse=True)
def on_reference(monkeypatch):
    monkeypatch.setenv("RECAFFE_DEVICE", "reference")


def models(kind, text=MAPS):
    files = as_buffer(text), as_buffer(caffemodel({"y_layer": [random(5, 3, 1, 1), (5,)]}))
    for module in (dnn, cv2.dnn):
        model = getattr(module, kind)(network=module.readNetFromCaffe(*files))
        model.setInputScale((0.01, 0.02, 0.005)).setInputMean((120, 110, 130))
        yield model


def test_a_classifier_may_apply_a_softmax_to_a_chosen_output():
    text = MAPS + layer("TanH", "y", tops="z")
    ours, theirs = (
        model.setEnableSoftmaxPostProcessing(True) for model in models("ClassificationModel", text)
    )
    for model in (ours, theirs):
        model.setOutputNames(["y"]).setInputSize(size=(4, 3)).setInputCrop(True)
    assert ours.classify(FRAME) == pytest.approx(theirs.classify(FRAME), rel=1e-5)


def test_a_mask_is_opencvs():
    ours, theirs = (model.segment(FRAME) for model in models("SegmentationModel"))
    assert len(np.unique(theirs)) > 2
    np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("ending", ["", "reshape_param { shape { dim: [1, -1, 2] } }"])
def test_keypoints_are_opencvs(ending):
    text = MAPS + layer("Reshape", "y", ending, "z") * bool(ending)
    ours, theirs = (model.estimate(FRAME, 3) for model in models("KeypointsModel", text))
    assert ending or 0 < (theirs[:, 0] == -1).sum() < len(theirs)
    assert_close(ours, theirs)


@pytest.mark.parametrize("method", ["CTC-greedy", "CTC-prefix-beam-search"])
def test_text_is_read_as_opencv_reads_it(method):
    steps = (
        layer("Softmax", "y", tops="p")
        + layer("Log", "p", tops="log")
        + layer("Permute", "log", "permute_param { order: [0, 2, 3, 1] }", "last")
        + layer("Reshape", "last", "reshape_param { shape { dim: [-1, 1, 5] } }", "steps")
    )
    texts = []
    for model in models("TextRecognitionModel", MAPS + steps):
        model.setDecodeType(method).setVocabulary(["a", "b", "c", "文"])
        whole = model.recognize(FRAME)
        model.setDecodeOptsCTCPrefixBeamSearch(3, 2)
        texts.append((whole, model.recognize(FRAME[2:11, 3:23])))
        if isinstance(model, dnn.Model):
            # OpenCV's own Python cannot pass it rectangles.
            assert model.recognize(FRAME, [(3, 2, 20, 9)]) == texts[0][1:]
    assert len(texts[1][0]) > 5
    assert texts[0] == texts[1]


def test_a_faster_rcnn_is_told_its_size_and_gives_boxes_in_pixels():
    def mixed(top, count):
        return layer(
            "Convolution",
            "x",
            f"convolution_param {{ num_output: {count} kernel_size: 8 stride: 8 }}",
            top,
        )

    text = f"""{mixed("chances", 2)}{mixed("moves", 4)}
        {
        layer(
            "Proposal",
            "chances moves im_info",
            "proposal_param { ratio: 1 scale: 1 feat_stride: 8 post_nms_topn: 4 }",
            "rois scores",
        )
    }
        {layer("Slice", "rois", "slice_param { slice_point: 1 }", "image corners")}
        {layer("Reshape", "corners", "reshape_param { shape { dim: [1, 1, -1] } }", "priors")}
        {layer("Reshape", "scores", "reshape_param { shape { dim: [1, -1] } }", "flat")}
        {layer("Power", "priors", "power_param { scale: 0 }", "offsets")}
        {
        layer(
            "DetectionOutput",
            "offsets flat priors",
            '''detection_output_param { num_classes: 1
            share_location: true background_label_id: 1 code_type: CENTER_SIZE keep_top_k: 4
            variance_encoded_in_target: true normalized_bbox: false
            nms_param { nms_threshold: 0.9 } }''',
        )
    }"""
    weights = {"chances_layer": [(2, 3, 8, 8)], "moves_layer": [random(4, 3, 8, 8) / 50]}
    inputs = {"x": random(1, 3, 16, 24), "im_info": random(1, 3)}
    results = []
    for module, net in zip((dnn, cv2.dnn), both(text, inputs, weights), strict=True):
        net.setInputShape("x", (1, 3, 16, 24))
        net.setInputShape("im_info", (1, 3))
        model = module.DetectionModel(net)
        model.setInputParams(1 / 255, (24, 16))
        results.append(model.detect(FRAME))
    assert len(results[1][0]) == 4
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_a_model_whose_definition_has_no_size_asks_for_one():
    model = dnn.Model(dnn.readNetFromCaffe(as_buffer('input: "x"' + layer("ReLU"))))
    with pytest.raises(UsageError, match="call setInputSize"):
        model.predict(FRAME)
    assert model.setInputSize((5, 4)).predict(FRAME)[0].shape == (1, 3, 4, 5)


def test_a_script_may_derive_its_own_model():
    class Labeller(dnn.ClassificationModel):
        def __init__(self, names, extra):
            super().__init__(dnn.readNetFromCaffe(as_buffer(INPUT + layer("ReLU"))))

    assert Labeller(["cat"], extra=1).classify(FRAME)[1] > 200
