"""The layers that train R-FCN, YOLO, faces, text and edges."""

import numpy as np

from tests.layers.forks.objectives import ctc_objective, region_objective, yolov3_objective
from tests.support.layers import Case, spread

# Two objects of the first image share a cell and an anchor.
OBJECTS = [
    [[0, 0.2, 0.3, 0.3, 0.5], [1, 0.25, 0.4, 0.35, 0.45], [1, 0.8, 0.7, 0.7, 0.9]],
    [[1, 0.5, 0.8, 0.05, 0.1]],
]
ANCHORS = [(1, 1), (2, 1.5), (0.25, 0.25)]
HEAD = (2, 2 * 7, 2, 3)
PADDED = np.array([rows + [[0] * 5] * (4 - len(rows)) for rows in OBJECTS])
ANNOTATED = [
    [image, label + 1, 0, x - w / 2, y - h / 2, x + w / 2, y + h / 2, 0]
    for image, rows in enumerate(OBJECTS)
    for label, x, y, w, h in rows
]
LABELS = {"mobilenet": PADDED[:, None], "yolov2": PADDED.reshape(2, 20), "intel": [[ANNOTATED]]}
SCALES = "num_class: 2 num: 2 thresh: 0.3 class_scale: 2 coord_scale: 1.5"
CLASSES = [1, 0, 1]
TARGETS = [[1, 0, 0, 0.4], [0, 1, 1, 1]]


def region(fork, rescore=1):
    text = f"{SCALES} object_scale: 5 rescore: {rescore} biases: [1, 1, 2, 1.5]"
    objective = region_objective(OBJECTS, ANCHORS[:2], fork, rescore=rescore)
    bottoms = [HEAD, LABELS[fork]]
    return Case("RegionLoss", f"region_loss_param {{ {text} }}", bottoms, objective=objective)


def yolov3(*mask):
    text = f"{SCALES} anchors_scale: 8 biases: [8, 8, 16, 12, 2, 2] mask: {list(mask)}"
    objective = yolov3_objective(OBJECTS, ANCHORS, mask)
    bottoms = [HEAD, LABELS["mobilenet"]]
    return Case("Yolov3", f"yolov3_param {{ {text} }}", bottoms, objective=objective)


CASES = [
    Case("AutoCrop", "crop_param { offset: 1 }", [(1, 2, 4, 4), (1, 1, 2, 3)]),
    Case(
        "BatchNorm",
        "batch_norm_param { stats_batch_size: 2 }",
        [(4, 2, 3)],
        fixed_weights=(0, 1, 2),
    ),
    Case("CenterLoss", "center_loss_param { num_output: 3 }", [(3, 4), CLASSES], fixed_weights=[0]),
    Case("Concat", "concat_param { per_fla_fuse: true }", [(2, 3, 2, 2), (2, 2, 1, 3)]),
    Case("CReLU", "crelu_param { negative_slope: 0.1 }"),
    Case("CropCenter", "crop_center_param { crop_size: [0, 1, 0, 1] }"),
    Case(
        "CtcLoss",
        "ctc_loss_param { alphabet_size: 3 time_step: 4 blank_label: 2 }",
        [(4, 3, 3), [[0, 0, 2], [1, 2, 0], [2, 2, 2]]],
        objective=ctc_objective(2),
    ),
    Case("Flip", "flip_param { flip_height: true }"),
    Case(
        "InnerProduct", "inner_product_param { num_output: 2 normalize: true }", fixed_weights=[0]
    ),
    Case("LabelSpecificAdd", "label_specific_add_param { bias: -0.35 }", [(3, 4), CLASSES]),
    Case(
        "MarginInnerProduct",
        "margin_inner_product_param { num_output: 3 }",
        [(3, 4), CLASSES],
        fixed_weights=[0],
    ),
    Case("Normalize", "normalize_param { bp_norm: true }", tops=2),
    Case("Normalize", 'normalize_param { normalize_type: "L1" }'),
    region("mobilenet"),
    region("mobilenet", rescore=0),
    region("yolov2"),
    region("intel"),
    Case("SigmoidCrossEntropyLoss", "dialect: RCF", [(2, 4), TARGETS]),
    Case(
        "SmoothL1LossOHEM",
        "loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 3 }",
        [(2, 4), spread(2, 4, seed=3) / 3, np.round(TARGETS)],
    ),
    Case("SoftmaxWithLossOHEM", "", [(3, 4), CLASSES], tops=3, differentiable_tops=1),
    yolov3(0, 1),
    yolov3(1, 2),
]
