"""The detection layers through ONNX: the same rows, in the same order."""

import numpy as np
import pytest

from recaffe.convert.to_onnx import to_onnx
from recaffe.errors import DefinitionError
from tests.convert.nets import with_weights
from tests.convert.runtimes import assert_same_outputs, forward, free_axes, onnx_runtime
from tests.support.layers import input_text, layer_text

PRIORS = "prior_box_param { min_size: 9 aspect_ratio: 2 flip: true variance: [0.1, 0.1, 0.2, 0.2] }"
PRIOR_COUNT = 4 * 5 * 3


def draw(net, batch=None, seed=0, **given):
    random = np.random.default_rng(seed)
    shapes = {name: net.blobs[name].shape for name in net.inputs}
    shapes = {name: (batch or shape[0], *shape[1:]) for name, shape in shapes.items()}
    drawn = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return drawn | {name: np.float32(values) for name, values in given.items()}


def rows(net, inputs):
    return forward(net, inputs)["out"][0, 0]


def ssd(settings, sets=1, **more):
    shapes = {
        "offsets": (1, PRIOR_COUNT * sets * 4),
        "scores": (1, PRIOR_COUNT * 3),
        "map": (1, 1, 4, 5),
        "image": (1, 1, 20, 25),
    }
    settings = f"detection_output_param {{ num_classes: 3 {settings} }}"
    return with_weights(
        input_text(shapes | more)
        + layer_text("PriorBox", ["map", "image"], ["priors"], PRIORS, "priors")
        + layer_text("DetectionOutput", ["offsets", "scores", "priors", *more], ["out"], settings)
    )


def test_refinedet():
    first_stage = {"objectness": (1, PRIOR_COUNT * 2), "moves": (1, PRIOR_COUNT * 4)}
    net = ssd("code_type: CENTER_SIZE confidence_threshold: 0.2", **first_stage)
    assert len(rows(net, draw(net))) > 3
    assert_same_outputs(net, to_onnx(net), [draw(net, 1), draw(net, 3, seed=1)])


@pytest.mark.parametrize(
    ("settings", "sets"),
    [
        ("code_type: CENTER_SIZE confidence_threshold: 0.2 nms_param { top_k: 20 }", 1),
        ("code_type: CORNER_SIZE keep_top_k: 7 background_label_id: -1", 1),
        ("variance_encoded_in_target: true clip: true nms_param { nms_threshold: 0.1 }", 1),
        ("code_type: CENTER_SIZE share_location: false background_label_id: 1 keep_top_k: 30", 3),
    ],
)
def test_ssd(settings, sets):
    net = ssd(settings, sets)
    batches = [draw(net, 1), draw(net, 3, seed=1)]
    assert 3 < len(rows(net, batches[0])) < 2 * PRIOR_COUNT
    model = to_onnx(net)
    assert (free_axes(model.graph.input[0]), free_axes(model.graph.output[0])) == ([0], [2])
    assert_same_outputs(net, model, batches)
    # OpenVINO's TopK does not keep equal scores in order.
    tied = batches[1] | {"scores": np.round(batches[1]["scores"])}
    assert_same_outputs(net, model, [tied], [onnx_runtime])


def test_ssd_marks_a_batch_with_nothing_in_it():
    net = ssd("confidence_threshold: 5 keep_top_k: 9")
    nothing, one = draw(net, 2), draw(net, 2)
    one["scores"][1, 4] = 6
    assert (rows(net, nothing)[:, 1].tolist(), rows(net, one)[:, 0].tolist()) == ([-1, -1], [1])
    assert_same_outputs(net, to_onnx(net), [nothing, one])


def test_an_adaptive_threshold_is_refused():
    with pytest.raises(DefinitionError, match=r"layer 'layer'.*remove eta"):
        to_onnx(ssd("nms_param { nms_threshold: 0.7 eta: 0.9 }"))


V2 = "yolo_detection_output_param { num_classes: 3 num_box: 2 biases: [1, 2, 3, 2] %s }"
V3 = (
    "yolov3_detection_output_param { num_classes: 3 num_box: 2 mask: [2, 3, 0, 1] "
    "biases: [9, 12, 20, 14, 30, 40, 50, 30] anchors_scale: [16, 8] %s }"
)


@pytest.mark.parametrize(
    ("kind", "settings", "shapes"),
    [
        ("YoloDetectionOutput", V2, [(1, 16, 4, 5)]),
        ("YoloDetectionOutput", V2 % "ssd_format: false %s", [(1, 16, 4, 5)]),
        ("Yolov3DetectionOutput", V3, [(1, 16, 3, 4), (1, 16, 6, 8)]),
        ("Yolov3DetectionOutput", V3 % "gaussian_box: true %s", [(1, 24, 3, 4), (1, 24, 6, 8)]),
    ],
)
def test_yolo(kind, settings, shapes):
    heads = {f"head{index}": shape for index, shape in enumerate(shapes)}
    output = layer_text(kind, heads, ["out"], settings % "confidence_threshold: 0.2")
    net = with_weights(input_text(heads) + output)
    batches = [draw(net, 1), draw(net, 3, seed=1)]
    batches.append({name: x - 20 for name, x in batches[-1].items()})
    assert len(rows(net, batches[0])) > 3
    assert_same_outputs(net, to_onnx(net), batches)


PROPOSALS = {
    "Proposal": "proposal_param { scale: [1, 2] pre_nms_topn: 200 post_nms_topn: 30 min_size: 8 }",
    "SimplerNMS": "simpler_nms_param { scale: [1, 2] feat_stride: 16 min_bbox_size: 8 }",
}
POOLINGS = {
    "ROIPooling": "roi_pooling_param { pooled_h: 3 pooled_w: 2 spatial_scale: 0.0625 }",
    "PSROIPooling": "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.0625 }",
}


@pytest.mark.parametrize(("proposal", "pooling"), [*zip(PROPOSALS, POOLINGS, strict=True)])
def test_a_two_stage_detector(proposal, pooling):
    shapes = {"map": (1, 8, 7, 9), "chances": (1, 12, 7, 9), "shifts": (1, 24, 7, 9)}
    output = "faster_rcnn_detection_output_param { num_classes: 3 confidence_threshold: 0.3 }"
    net = with_weights(
        input_text(shapes | {"info": (1, 3)})
        + layer_text(proposal, ["chances", "shifts", "info"], ["rois"], PROPOSALS[proposal], "rpn")
        + layer_text(pooling, ["map", "rois"], ["x"], POOLINGS[pooling], "pool")
        + layer_text("InnerProduct", ["x"], ["s0"], "inner_product_param { num_output: 3 }", "s0")
        # Regions that round to the same bins would otherwise tie.
        + layer_text(
            "InnerProduct", ["rois"], ["s1"], "inner_product_param { num_output: 3 }", "s1"
        )
        + layer_text("Eltwise", ["s0", "s1"], ["s"], "eltwise_param { coeff: [1, 0.01] }", "s")
        + layer_text("InnerProduct", ["x"], ["b"], "inner_product_param { num_output: 12 }", "b")
        + layer_text("Power", ["b"], ["b"], "power_param { scale: 0.05 }", "shrink")
        + layer_text("FasterRcnnDetectionOutput", ["b", "s", "rois", "info"], ["out"], output)
        + layer_text("Power", ["rois"], ["regions"], name="regions")
    )
    batches = [draw(net, seed=seed, info=[[110, 140, 1.6]]) for seed in range(2)]
    assert len(rows(net, batches[0])) > 3
    assert_same_outputs(net, to_onnx(net), batches)
