"""The losses and measures of the R-FCN, YOLO, face, text and edge forks, against references."""

import logging
import math

import numpy as np
import pytest

from recaffe.errors import DataError, DefinitionError, ShapeError
from recaffe.formats.caffe.schema import pb
from recaffe.solver.scores import Score
from tests.layers.gradient_cases import fork_training
from tests.support.layers import Case, run_layer, spread
from tests.support.numbers import assert_close

LABELS = np.array([2, 0, 2, 1, 2])


def tensors(torch, *arrays):
    return [torch.tensor(np.float64(array), requires_grad=True) for array in arrays]


def test_ctc_loss_is_pytorchs(torch):
    random = np.random.default_rng(0)
    scores, labels = random.normal(0, 4, (40, 6, 7)), random.integers(0, 7, (6, 12))
    labels[0], labels[1] = 3, 5
    settings = "ctc_loss_param { alphabet_size: 7 time_step: 40 blank_label: 3 }"
    one = Case("CtcLoss", settings, [scores, labels]).build()
    (x,) = tensors(torch, scores)
    spelt, lengths = torch.tensor(labels[labels != 3]), (labels != 3).sum(1).tolist()
    loss = torch.nn.functional.ctc_loss(x.log_softmax(2), spelt, [40] * 6, lengths, 3, "sum")
    loss.backward()
    assert_close(one.forward()[0], loss.item() / 6, 1e-5)
    assert_close(one.backward(1)[0], x.grad.numpy(), 1e-5)


def test_labels_that_cannot_be_spelt_are_skipped_with_a_warning(caplog):
    settings = "ctc_loss_param { alphabet_size: 2 time_step: 2 }"
    one = Case("CtcLoss", settings, [np.zeros((2, 2, 2)), [[1, 1], [0, 0]]]).build()
    with caplog.at_level(logging.WARNING):
        assert_close(one.forward()[0], math.log(4) / 2, 1e-6)
    assert not one.backward(1)[0][:, 0].any()
    assert "too long for 2 steps" in caplog.text
    one.bottoms[1].data[0] = 2
    with pytest.raises(DataError, match="label 2 is outside"):
        one.forward()


def test_a_sequence_is_right_only_if_all_of_it_is():
    read = [[1, 1, 0, 1, 2], [1, 1, 1, 2, 2], [0, 0, 0, 0, 0], [2, 0, 1, 0, 1], [0, 2, 2, 0, 0]]
    labels = [[1, 1, 2], [1, 1, 2], [0, 0, 0], [2, 1, 0], [0, 2, 0]]
    assert_close(run_layer("LabelsequenceAccuracy", "", [np.eye(3)[read], labels]), 3 / 5, 1e-6)


def test_center_loss_moves_each_centre_toward_its_samples():
    x, centres = spread(5, 3), spread(4, 3, seed=1)
    settings = "center_loss_param { num_output: 4 }"
    one = Case("CenterLoss", settings, [x, LABELS], weights=[centres]).build()
    assert_close(one.forward()[0], ((x - centres[LABELS]) ** 2).sum() / 10, 1e-6)
    moves = [(c - x[k == LABELS]).sum(0) / (1 + sum(k == LABELS)) for k, c in enumerate(centres)]
    assert_close(one.backward(0.01)[2], np.array(moves), 1e-6)


@pytest.mark.parametrize(("m", "kind"), [(2, "DOUBLE"), (3, "TRIPLE"), (4, "QUADRUPLE")])
def test_sphereface_widens_the_labels_angle(torch, m, kind):
    random = np.random.default_rng(m)
    features, stored, g = (random.normal(size=s) for s in ((24, 2), (3, 2), (24, 3)))
    labels = random.integers(3, size=24)
    settings = f"num_output: 3 type: {kind} base: 12 gamma: 1 iteration: 1 lambda_min: 3.5"
    case = Case("MarginInnerProduct", f"margin_inner_product_param {{ {settings} }}")
    case.bottoms, case.tops, case.weights = [features, labels], 2, [stored]
    one = case.build()
    assert_close(one.forward()[1], [4], 1e-6)
    scores, blend = one.forward()
    assert_close(blend, [3.5], 1e-6)

    rows = stored / np.linalg.norm(stored, axis=1, keepdims=True)
    own, expected = (range(24), labels), features @ rows.T
    length, along = tensors(torch, np.linalg.norm(features, axis=1), expected[own])
    angle = torch.acos(along / length)
    turns = torch.floor(angle * m / math.pi)
    assert set(turns.tolist()) == set(range(m))
    widened = length * ((-1) ** turns * torch.cos(m * angle) - 2 * turns)
    expected[own] = (widened.detach().numpy() + 3.5 * expected[own]) / 4.5
    assert_close(scores, expected, 1e-5)
    assert_close(one.weights[0].data, rows, 1e-6)

    # The widened score's gradient is a * row + b * x. The fork scales (a, b) to length 1.
    widened.sum().backward()
    a, b = along.grad.numpy(), length.grad.numpy() / length.detach().numpy()
    rescaled = (a[:, None] * rows[labels] + b[:, None] * features) / np.hypot(a, b)[:, None]
    gradient = g @ rows + (rescaled - rows[labels]) * g[own][:, None] / 4.5
    found, _, found_for_weights = one.backward(g)
    assert_close(found, gradient, 1e-4)
    assert_close(found_for_weights, g.T @ features, 1e-5)


def test_am_softmax_lowers_the_labels_score_only_in_training():
    bottoms, settings = (
        [[[0.9, 0.5], [0.2, 0.3]], [0, 1]],
        "label_specific_add_param { bias: -0.35 }",
    )
    assert_close(run_layer("LabelSpecificAdd", settings, bottoms), [[0.55, 0.5], [0.2, 0.3]], 1e-6)
    assert_close(run_layer("LabelSpecificAdd", settings, bottoms, phase=pb.TEST), bottoms[0], 1e-6)
    rising = "bias_base: -0.1 bias_gamma: 1 bias_power: -1 bias_min: -0.7"
    one = Case("LabelSpecificAdd", f"label_specific_add_param {{ {rising} }}", bottoms, 2).build()
    assert_close([one.forward()[1][0] for _ in range(3)], [-0.1, -0.6, -0.7], 1e-6)


def test_the_face_forks_normalize_has_no_weights():
    one = Case("Normalize", "normalize_param {}", [[[3, 4], [0, -2]]], 2).build()
    unit, norm = one.forward()
    assert not one.weights
    assert_close(unit, np.reshape([0.6, 0.8, 0, -1], (2, 2, 1, 1)), 1e-6)
    assert_close(norm, np.reshape([5, 2], (2, 1, 1, 1)), 1e-6)


def test_each_regions_own_losses_are_pytorchs(torch):
    losses, labels = torch.nn.functional, np.where(LABELS == 1, -1, LABELS)
    a, b, weights = spread(5, 4), spread(5, 4, seed=1), spread(5, 4, seed=2) > 0
    each = losses.cross_entropy(
        torch.tensor(a), torch.tensor(labels), ignore_index=-1, reduction="none"
    )
    loss, _, found = run_layer(
        "SoftmaxWithLossOHEM", "loss_param { ignore_label: -1 }", [a, labels], 3
    )
    assert_close(found, each.numpy(), 1e-6)
    assert_close(loss, each.sum().item() / 4, 1e-6)
    each = losses.smooth_l1_loss(*map(torch.tensor, (a * weights, b * weights)), reduction="none")
    loss, found = run_layer("SmoothL1LossOHEM", "", [a, b, weights], 2)
    assert_close(found, each.sum(1).numpy().reshape(5, 1, 1, 1), 1e-6)
    assert_close(loss, each.sum().item() / 5, 1e-6)


def test_each_image_keeps_its_hardest_regions():
    regions = np.zeros((6, 5))
    regions[:, 0] = 0, 1, 0, 0, 1, 1
    bottoms = [regions, [1, 5, 3, 2, 5, 5], [1, 2, 3, 4, 5, 6], np.full((6, 2), 7)]
    settings = "box_annotator_ohem_param { roi_per_img: 2 }"
    labels, weights = run_layer("BoxAnnotatorOHEM", settings, bottoms, 2)
    assert labels.ravel().tolist() == [-1, 2, 3, 4, 5, -1]
    assert weights[:, 1, 0, 0].tolist() == [0, 7, 7, 7, 7, 0]


@pytest.mark.parametrize(("dialect", "stress"), [("HED", 1), ("RCF", 1.1)])
def test_the_edge_forks_balance_their_classes(torch, dialect, stress):
    x, targets = spread(2, 4), np.float32([[1, 0, 0, 0.4], [0, 1, 1, 1]])
    weights = np.float32([[2 / 3, stress / 3, stress / 3, 0], [stress * 3 / 4, *[1 / 4] * 3]])
    arguments = map(torch.tensor, (x, targets, weights))
    loss = torch.nn.functional.binary_cross_entropy_with_logits(*arguments, reduction="sum")
    found = run_layer("SigmoidCrossEntropyLoss", f"dialect: {dialect}", [x, targets])
    assert_close(found, loss.item() / 2, 1e-6)


def test_seg_accuracy_counts_pixels():
    taken, labels = [0, 0, 1, 1, 1, 2], [0, 1, 1, 1, 255, 0]
    scores = np.eye(4)[taken].T.reshape(1, 4, 2, 3)
    settings = "seg_accuracy_param { ignore_label: 255 reset: false }"
    one = Case("SegAccuracy", settings, [scores, np.reshape(labels, (1, 1, 2, 3))]).build()
    expected = [3 / 5, (1 / 2 + 2 / 3) / 2, (1 / 3 + 2 / 3 + 0 + 1) / 4]
    assert_close(one.forward()[0].ravel(), expected, 1e-6)
    one.bottoms[1].data.flat = taken
    assert_close(one.forward()[0].flat[0], 9 / 11, 1e-6)


@pytest.mark.parametrize("fork", ["mobilenet", "yolov2", "intel", "v3"])
def test_a_yolo_loss_reports_its_squared_pulls(fork):
    one = (fork_training.yolov3(0, 1) if fork == "v3" else fork_training.region(fork)).build()
    (loss,), pulls = one.forward(), one.backward(1)[0] * 2
    assert_close(loss, (pulls**2).sum() / (2 if fork in ("mobilenet", "v3") else 1), 1e-5)


def test_the_yolo_losses_refuse_what_they_cannot_train_on():
    one = fork_training.region("mobilenet").build()
    one.bottoms[1].data[0, 0, 0, 0] = 2
    with pytest.raises(DataError, match=r"class 2 .* classes are 0 to 1"):
        one.forward()
    case = fork_training.yolov3(0, 1)
    case.bottoms = [(2, 13, 2, 3), case.bottoms[1]]
    with pytest.raises(ShapeError, match=r"need a bottom of \(N, 14, H, W\)"):
        case.build()
    with pytest.raises(DefinitionError, match=r"yolov3_param\.iou_loss"):
        Case("Yolov3", "yolov3_param { iou_loss: GIOU }", case.bottoms).build()


def test_eval_detection_judges_each_box():
    # One anchor of one cell's size, on a row of four. Class 1 has no object.
    head = np.zeros((1, 7, 1, 4))
    head[0, 4], head[0, 5] = [[3, 2, 1, -20]], [[9, 9, -9, 9]]
    objects = [[0, 0.125, 0.5, 0.25, 1, 0, 0.875, 0.5, 0.25, 1]]
    settings = "eval_detection_param { num_class: 2 num_object: 1 nms: 0.45 biases: [1, 1] }"
    one = Case("EvalDetection", settings, [head, objects]).build()
    (row,) = one.forward()[0]
    scores = 1 / (1 + np.exp([-3, -2, -1]))
    judged = np.column_stack([[0, 0, 1], scores, [1, 0, 0], [0, 0, 1]])
    assert_close(row, np.r_[2, 0, judged.ravel(), np.zeros(4)], 1e-3)
    assert Score.of_next_batch(one.net).precisions == {"y0": {0: 0.5, 1: 0}}
