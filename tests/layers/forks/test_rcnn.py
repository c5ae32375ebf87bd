"""The R-CNN family, against OpenCV 4 and against their definitions written as plain loops."""

import itertools
import math
import sys

import numpy as np
import pytest

from recaffe.errors import DataError, DefinitionError
from recaffe.formats.caffe.schema import pb
from recaffe.layers.base import BlobLayer
from tests.layers.forks.opencv import run_in_opencv
from tests.support.layers import Case, run_layer, spread
from tests.support.numbers import assert_close

F = np.float32


def regions(count, rank=2):
    """Some of them empty, inverted, or partly or wholly outside a map of up to 60 pixels."""
    random = np.random.default_rng(count)
    first = random.integers(-10, 50, (count, rank))
    last = first + random.integers(-2, 60, (count, rank))
    return F(np.hstack([random.integers(2, size=(count, 1)), first, last]))


def rounded(x):
    return math.copysign(math.floor(abs(x) + 0.5), x)


def span(start, end):
    return slice(max(math.floor(start), 0), max(math.ceil(end), 0))


@pytest.mark.parametrize("bins", [(1, 1), (3, 2), (7, 7), (2, 3, 2)])
def test_roi_pooling_takes_each_bins_maximum(device, bins):
    rank = len(bins)
    x, rois = spread(2, 3, *(9, 11, 14)[-rank:]), regions(20, rank)
    expected = np.zeros((20, 3, *bins))
    for r, place in itertools.product(range(20), np.ndindex(bins)):
        window = []
        for step, count, column in zip(place, bins, [(2, 1), (1, 3, 2)][rank - 2], strict=True):
            first, last = rounded(rois[r, column] / 4), rounded(rois[r, column + rank] / 4)
            side = F(max(last - first + 1, 1)) / F(count)
            window.append(span(float(F(step) * side) + first, float(F(step + 1) * side) + first))
        seen = x[(int(rois[r, 0]), slice(None), *window)].reshape(3, -1)
        expected[(r, slice(None), *place)] = seen.max(1) if seen.size else 0
    settings = f"roi_pooling_param {{ pooled_size: {list(bins)} spatial_scale: 0.25 }}"
    assert_close(run_layer("ROIPooling", settings, [x, rois]), expected, 0)


def test_roi_pooling_is_opencvs():
    bottoms = [spread(2, 3, 12, 15), np.abs(regions(9)) * 2]
    bottoms[1][:, 0] /= 2
    settings = "roi_pooling_param { pooled_h: 4 pooled_w: 2 spatial_scale: 0.0625 }"
    expected = run_in_opencv("ROIPooling", settings, bottoms)
    assert_close(run_layer("ROIPooling", settings, bottoms), expected, 0)


def test_position_sensitive_pooling_averages_a_channel_for_each_bin(device):
    x, rois = spread(2, 18, 11, 14), regions(20)
    expected = np.zeros((20, 2, 3, 3))
    for r, c, i, j in np.ndindex(expected.shape):
        window = []
        for step, column in ((i, 2), (j, 1)):
            first, last = rois[r, column] / F(4), (rois[r, column + 2] + F(1)) / F(4)
            side = max(last - first, F(0.1)) / F(3)
            window.append(span(F(step) * side + first, F(step + 1) * side + first))
        seen = x[(int(rois[r, 0]), c * 9 + i * 3 + j, *window)]
        expected[r, c, i, j] = seen.mean() if seen.size else 0
    settings = "psroi_pooling_param { output_dim: 2 group_size: 3 spatial_scale: 0.25 }"
    assert_close(run_layer("PSROIPooling", settings, [x, rois]), expected, 1e-5)


POOLINGS = {
    "ROIPooling": "roi_pooling_param { pooled_h: 2 pooled_w: 2 }",
    "PSROIPooling": "psroi_pooling_param { output_dim: 1 group_size: 2 spatial_scale: 1 }",
}


@pytest.mark.parametrize("type", POOLINGS)
def test_no_regions_are_fine_but_one_in_a_missing_image_is_not(device, type):
    assert len(run_layer(type, POOLINGS[type], [(1, 4, 5, 5), np.zeros((0, 5))])) == 0
    with pytest.raises(DataError, match="a region is in image 3, but the batch has 1"):
        run_layer(type, POOLINGS[type], [(1, 4, 5, 5), [[3, 0, 0, 2, 2]]])


def test_smooth_l1_loss(device):
    a, b, inner, outer = (spread(3, 8, seed=seed) for seed in range(4))
    gaps = np.abs(inner * (a - b))
    terms = np.where(gaps < 1 / 9, 4.5 * gaps**2, gaps - 1 / 18)
    settings = "smooth_l1_loss_param { sigma: 3 }"
    assert_close(run_layer("SmoothL1Loss", settings, [a, b, inner]), terms.sum() / 3)
    found = run_layer("SmoothL1Loss", settings, [a, b, inner, outer])
    assert_close(found, (terms * outer).sum() / 3)


def proposal_bottoms(anchors=9):
    random = np.random.default_rng(0)
    scores = random.random((1, 2 * anchors, 12, 15))
    return [scores, random.normal(0, 0.3, (1, 4 * anchors, 12, 15)), [[192, 240, 1]]]


def python_layer(text):
    return f"""python_param {{ module: "rpn.proposal_layer" layer: "ProposalLayer"
        param_str: "{text}" }}"""


@pytest.mark.parametrize(
    ("type", "settings"),
    [
        ("Proposal", "proposal_param { scale: [2, 4] }"),
        ("SimplerNMS", "simpler_nms_param { scale: [2, 4] }"),
        ("Python", python_layer(r"'feat_stride': 16 \n'scales': !!python/tuple [2, 4]")),
    ],
)
def test_proposals_follow_faster_rcnn(device, type, settings):
    scores, offsets, _ = bottoms = proposal_bottoms(6)
    found = []
    for y, x, anchor in np.ndindex(12, 15, 6):
        # The paper's anchors, for a base of 16 and ratios of 0.5, 1 and 2.
        sides = np.array([(23, 12), (16, 16), (11, 22)][anchor // 2]) * (2, 4)[anchor % 2]
        own = offsets[0, 4 * anchor : 4 * anchor + 4, y, x]
        centre, half = np.array([x, y]) * 16 + 8 + own[:2] * sides, np.exp(own[2:]) * sides / 2
        box = np.r_[centre - half, centre + half].clip(0, [239, 191] * 2)
        if min(box[2:] - box[:2]) + 1 >= 16:
            found.append([scores[0, 6 + anchor, y, x], *box])
    waiting, kept = np.array(sorted(found, reverse=True)), []
    while len(kept) < 300:
        kept.append(best := waiting[0])
        sides = np.minimum(best[3:], waiting[:, 3:]) - np.maximum(best[1:3], waiting[:, 1:3]) + 1
        shared, areas = sides.clip(0).prod(1), (waiting[:, 3:] - waiting[:, 1:3] + 1).prod(1)
        waiting = waiting[shared / (areas + areas[0] - shared) <= 0.7]
    rois, best_scores = run_layer(type, settings, bottoms, 2, phase=pb.TEST)
    assert not rois[:, 0].any()
    assert_close(np.hstack([best_scores * 200, rois[:, 1:]]), np.array(kept) * [200, 1, 1, 1, 1])


def test_a_proposal_module_that_imports_is_preferred(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rpn").mkdir()
    module, case = tmp_path / "rpn/proposal_layer.py", Case("Python", python_layer(""), weights=[])
    case.bottoms = proposal_bottoms()
    try:
        module.write_text("print 'Python 2'\n")
        assert not isinstance(case.build().wired.layer, BlobLayer)
        module.write_text("import caffe\nclass ProposalLayer(caffe.Layer): pass\n")
        assert isinstance(case.build().wired.layer, BlobLayer)
    finally:
        for name in ("rpn", "rpn.proposal_layer"):
            sys.modules.pop(name, None)


def test_proposal_mistakes():
    with pytest.raises(DefinitionError, match=r"9 anchors a cell need .* check the scales"):
        run_layer("Proposal", "", proposal_bottoms(6))
    with pytest.raises(DefinitionError, match="cannot read param_str"):
        run_layer("Python", python_layer("colour: 3"), proposal_bottoms())


def test_faster_rcnn_detections_are_in_the_original_images_pixels(device):
    settings = "faster_rcnn_detection_output_param { num_classes: 3 confidence_threshold: 0.2 }"
    rois = [[0, 10, 20, 29, 59], [0, 11, 20, 30, 59], [0, 80, 0, 99, 19]]
    offsets = np.zeros((3, 12))
    offsets[2, 8:] = 0.5, 0.5, math.log(2), 0
    scores = [[0.5, 0.5, 0], [0, 0.75, 0], [0, 0.1, 0.9]]
    found = run_layer(
        "FasterRcnnDetectionOutput", settings, [offsets, scores, rois, [[80, 101, 2]]]
    )
    assert_close(found, [[[[0, 1, 0.75, 5.5, 10, 15.5, 30], [0, 2, 0.9, 40, 5, 50, 15]]]])
