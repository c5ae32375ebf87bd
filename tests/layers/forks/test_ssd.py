"""SSD's layers, against OpenCV 4 and against their definitions written as plain loops."""

import json
import math

import numpy as np
import pytest

from recaffe.errors import DataError, DefinitionError, ShapeError
from recaffe.layers.detection.evaluate import average_precisions
from tests.layers.forks.opencv import detections, run_in_opencv
from tests.support.layers import Case, run_layer
from tests.support.numbers import assert_close

MAPS = [np.zeros((1, 2, 5, 4)), np.zeros((1, 3, 60, 50))]
VARIANCES = "variance: 0.1 variance: 0.1 variance: 0.2 variance: 0.2"
PRIOR_BOX = (
    f"prior_box_param {{ min_size: 14 max_size: 30 aspect_ratio: 2 clip: false {VARIANCES} }}"
)


@pytest.fixture(scope="module")
def priors():
    return run_in_opencv("PriorBox", PRIOR_BOX, MAPS)


@pytest.mark.parametrize(
    "settings",
    [
        "min_size: 10 variance: 0.3",
        f"min_size: 10 min_size: 20 max_size: 15 max_size: 31 aspect_ratio: 3 {VARIANCES}",
        "min_size: 30 aspect_ratio: 1 aspect_ratio: 2 aspect_ratio: 0.5 clip: true variance: 1",
        "min_size: 9 aspect_ratio: 2 flip: false step: 8 offset: 0.25 variance: 1",
        "min_size: 9 step_h: 8 step_w: 11 variance: 1",
    ],
)
def test_priors_are_opencvs(settings):
    # OpenCV's default for clip is not SSD's.
    settings = f"prior_box_param {{ {settings} {'' if 'clip' in settings else 'clip: false'} }}"
    expected = run_in_opencv("PriorBox", settings, MAPS)
    assert_close(run_layer("PriorBox", settings, MAPS), expected, 1e-6)


def test_priors_drop_the_fractions_of_sizes_and_may_name_the_image():
    settings = "prior_box_param { min_size: 20.9 img_h: 40 img_w: 100 }"
    expected = [[[0.4, 0.25, 0.6, 0.75], [0.1] * 4]]
    assert_close(run_layer("PriorBox", settings, [(1, 1, 1, 1)]), expected, 1e-6)


@pytest.mark.parametrize(
    ("settings", "boxes"),
    [
        ("code_type: CENTER_SIZE keep_top_k: 40 nms_param { nms_threshold: 0.45 top_k: 30 }", 1),
        ("code_type: CORNER keep_top_k: 999 nms_param { nms_threshold: 0.2 } clip: true", 1),
        ("code_type: CENTER_SIZE keep_top_k: 99 nms_param { nms_threshold: 0.3 }", 4),
        (
            "code_type: CORNER keep_top_k: 99 variance_encoded_in_target: true "
            "nms_param { nms_threshold: 0.3 }",
            1,
        ),
    ],
)
@pytest.mark.parametrize("background", [0, 2, 4])
def test_detections_are_opencvs(device, priors, settings, boxes, background):
    settings = f"""detection_output_param {{ num_classes: 4 confidence_threshold: 0.3 {settings}
        share_location: {"true" if boxes == 1 else "false"} background_label_id: {background} }}"""
    random = np.random.default_rng(0)
    offsets = random.normal(0, 0.05 if "in_target" in settings else 0.5, (2, 320 * boxes))
    bottoms = [offsets, random.random((2, 320)), priors]
    # OpenCV wants no variances where it will not use them.
    theirs = [*bottoms[:2], priors[:, :1] if "in_target" in settings else priors]
    expected = detections(run_in_opencv("DetectionOutput", settings, theirs))
    assert len(expected) > 30
    assert_close(run_layer("DetectionOutput", settings, bottoms)[0, 0], expected, 1e-5)


def test_refinedet_is_two_stages_of_ssd(device, priors):
    settings = """detection_output_param { num_classes: 4 confidence_threshold: 0.3 %s
        share_location: true background_label_id: 0 code_type: CENTER_SIZE keep_top_k: 200
        nms_param { nms_threshold: 0.4 } }"""
    random = np.random.default_rng(0)
    first, second = random.normal(0, 1, (2, 1, 80, 4))
    scores, objectness = random.random((1, 80, 4)), random.random((1, 80, 2))
    boxes, variances = priors.reshape(2, 80, 4)
    sides, scaled = boxes[:, 2:] - boxes[:, :2], first[0] * variances
    centres, halves = (
        boxes[:, :2] + sides * (0.5 + scaled[:, :2]),
        sides * np.exp(scaled[:, 2:]) / 2,
    )
    moved = np.stack([np.hstack([centres - halves, centres + halves]), variances])[None]
    flat = [x.reshape(1, -1) for x in (second, scores * (objectness[..., 1:] >= 0.5))]
    expected = run_in_opencv("DetectionOutput", settings % "", [*flat, moved.reshape(1, 2, -1)])
    bottoms = [
        flat[0],
        scores.reshape(1, -1),
        priors,
        objectness.reshape(1, -1),
        first.reshape(1, -1),
    ]
    found = run_layer("DetectionOutput", settings % "objectness_score: 0.5", bottoms)
    assert found.shape[2] > 20
    assert_close(found[0, 0], detections(expected), 1e-5)
    with pytest.raises(ShapeError, match=r"RefineDet's scores \(N, 160\)"):
        run_layer("DetectionOutput", settings % "", [*bottoms[:3], bottoms[4]])


def test_corner_size_offsets_are_fractions_of_the_prior():
    settings = "detection_output_param { num_classes: 2 code_type: CORNER_SIZE }"
    prior = [[[0.2, 0.2, 0.6, 0.4], [0.5] * 4]]
    found = run_layer("DetectionOutput", settings, [[[1, 1, -1, 2]], [[0.1, 0.9]], prior])
    assert_close(found, [[[[0, 1, 0.9, 0.4, 0.3, 0.4, 0.6]]]], 1e-6)


def test_without_detections_each_image_has_a_row_of_minus_ones(device, priors):
    settings = "detection_output_param { num_classes: 2 confidence_threshold: 0.5 }"
    one = Case("DetectionOutput", settings, [(2, 320), np.zeros((2, 160)), priors]).build()
    assert one.forward()[0].tolist() == [[[[0] + [-1] * 6, [1] + [-1] * 6]]]
    one.bottoms[1].data[1, 7] = 0.75
    assert one.forward()[0][..., :3].tolist() == [[[[1, 1, 0.75]]]]


@pytest.mark.parametrize("kind", ["VOC", "COCO", "ILSVRC"])
def test_results_are_saved_after_the_last_image(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sizes").write_text("007 100 200\r\n8 10 20\r\n")
    (tmp_path / "map").write_text(
        'item { name: "17" label: 1 } item { name: "猫" label: 2 }', "utf-8"
    )
    settings = f"""detection_output_param {{ num_classes: 3 confidence_threshold: 0.5
        save_output_param {{ output_directory: "out/new" output_name_prefix: "r"
        output_format: "{kind}" label_map_file: "map" name_size_file: "sizes" }} }}"""
    prior = [[[0.25, 0.5, 1.5, 0.75], [1] * 4]]
    one = Case("DetectionOutput", settings, [[[0] * 4], [[0, 0.75, 0]], prior]).build()
    one.forward()
    assert not (tmp_path / "out").exists()
    one.forward()
    saved = {path.name: path.read_text() for path in (tmp_path / "out/new").iterdir()}
    if kind == "COCO":
        first = {"image_id": 7, "category_id": 17, "bbox": [50, 50, 150, 25], "score": 0.75}
        second = first | {"image_id": 8, "bbox": [5, 5, 15, 2.5]}
        assert json.loads(saved["r.json"]) == [first, second]
    elif kind == "VOC":
        assert saved == {"r17.txt": "007 0.75 50 50 200 75\n8 0.75 5 5 20 7\n", "r猫.txt": ""}
    else:
        assert saved == {"r.txt": "007 1 0.75 50 50 200 75\n8 1 0.75 5 5 20 7\n"}


def overlap(a, b):
    width, height = (min(a[k + 2], b[k + 2]) - max(a[k], b[k]) for k in (0, 1))
    shared = max(width, 0) * max(height, 0)
    return shared and shared / (sum((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)) - shared)


def plain_loss(offsets, scores, priors, labels, *, per_prediction=True, hardest=0, **options):
    """CENTER_SIZE boxes, smooth L1 and softmax."""
    (boxes, variances), total, count = priors.reshape(2, -1, 4).tolist(), 0, 0
    for image in {int(row[0]) for row in labels}:
        objects = [row for row in labels if row[0] == image and row[7] <= options.get("hard", 1)]
        inside = [(min(box) >= 0 and max(box) <= 1) or not options.get("inside") for box in boxes]
        table = {
            (p, o): overlap(box, row[3:7])
            for p, box in enumerate(boxes)
            for o, row in enumerate(objects)
            if inside[p]
        }
        matches, pairs = {}, sorted(table, key=lambda pair: -table[pair])
        for p, o in pairs:
            if table[p, o] > 0 and p not in matches and o not in matches.values():
                matches[p] = o
        for p, o in pairs:
            if per_prediction and table[p, o] >= 0.5:
                matches.setdefault(p, o)

        losses = {}
        for p, box in enumerate(boxes):
            row, own = (
                objects[matches[p]] if p in matches else None,
                scores[image].reshape(-1, 3)[p],
            )
            losses[p] = math.log(np.exp(own).sum()) - own[int(row[1]) if row else 0]
            for k in range(4 if row else 0):
                low, high, side = row[3 + k % 2], row[5 + k % 2], box[2 + k % 2] - box[k % 2]
                shift = ((low + high) / 2 - box[k % 2] - side / 2) / side
                wanted = (shift if k < 2 else math.log((high - low) / side)) / variances[p][k]
                gap = abs(offsets[image, 4 * p + k] - wanted)
                losses[p] += gap * gap / 2 if gap < 1 else gap - 0.5
        worst = sorted(losses, key=lambda p: -losses[p])
        near = {p for p, o in pairs if table[p, o] >= 0.5}
        negatives = [p for p in worst if inside[p] and p not in matches and p not in near]
        chosen = worst[:hardest] if hardest else [*matches, *negatives[: 3 * len(matches)]]
        total += sum(losses[p] for p in chosen)
        count += len(matches.keys() & set(chosen))
    return total / options.get("divisor", count)


@pytest.mark.parametrize(
    ("settings", "rest", "options"),
    [
        ("", "", {}),
        ("match_type: BIPARTITE", "", {"per_prediction": False}),
        ("use_difficult_gt: false", "", {"hard": 0}),
        ("ignore_cross_boundary_bbox: true", "", {"inside": True}),
        ("mining_type: HARD_EXAMPLE sample_size: 9", "", {"hardest": 9}),
        ("nms_param { nms_threshold: 1 top_k: 400 }", "", {}),
        ("", "loss_param { normalization: FULL }", {"divisor": 240}),
        ("", "loss_param { normalize: false }", {"divisor": 3}),
    ],
)
def test_multibox_loss(device, priors, settings, rest, options):
    random = np.random.default_rng(3)
    corners = random.uniform(0, 0.6, (9, 2))
    boxes = np.hstack([corners, corners + random.uniform(0.15, 0.4, (9, 2))])
    boxes[2] = boxes[0] + 0.001  # Two objects that want the same prior.
    labels = [[i % 2 * 2, 1 + i // 5, 0, *box, i == 4] for i, box in enumerate(boxes.tolist())]
    offsets, scores = random.normal(size=(3, 320)), random.normal(size=(3, 240))
    text = f"multibox_loss_param {{ num_classes: 3 code_type: CENTER_SIZE {settings} }} {rest}"
    found = run_layer("MultiBoxLoss", text, [offsets, scores, priors, [[labels]]])
    assert_close(found, plain_loss(offsets, scores, priors, labels, **options), 1e-5)


def test_predictions_can_be_matched_instead_of_priors():
    prior, label = [[[0, 0, 0.25, 0.25], [1] * 4]], [[[[0, 1, 0, 0.5, 0.5, 1, 1, 0]]]]
    bottoms = [[[0.5] * 4], [[0, 0]], prior, label]
    settings = "multibox_loss_param {{ num_classes: 2 use_prior_for_matching: {} }}"
    assert run_layer("MultiBoxLoss", settings.format("true"), bottoms) == 0
    assert_close(run_layer("MultiBoxLoss", settings.format("false"), bottoms), 0.0625 + math.log(2))


def test_a_batch_without_objects_has_no_loss_and_no_gradient(device, priors):
    bottoms = [(2, 320), (2, 160), priors, np.full((1, 1, 1, 8), -1)]
    one = Case("MultiBoxLoss", "multibox_loss_param { num_classes: 2 }", bottoms).build()
    assert one.forward() == [0]
    assert not any(diff.any() for diff in one.backward(1))


BOX, ELSEWHERE = [0.1, 0.1, 0.5, 0.5], [0.6, 0.6, 0.9, 0.9]
TRUTHS = [[[[0, 1, 0, *BOX, 0], [0, 2, 0, *ELSEWHERE, 1], [1, 1, 0, *BOX, 0]]]]


@pytest.mark.parametrize("difficult", [True, False])
def test_each_object_is_found_once(difficult):
    found = [[0, 1, 0.25, *BOX], [0, 1, 0.5, *BOX], [0, 2, 0.5, *BOX], [0, 2, 0.25, *ELSEWHERE]]
    found += [[2, 1, 0.75, *BOX]]
    settings = f"detection_evaluate_param {{ num_classes: 3 evaluate_difficult_gt: {difficult} }}"
    assert run_layer("DetectionEvaluate", settings, [[[found]], TRUTHS])[0, 0].tolist() == [
        [-1, 1, 2, -1, -1],
        [-1, 2, difficult, -1, -1],
        [0, 1, 0.5, 1, 0],
        [0, 1, 0.25, 0, 1],
        [0, 2, 0.5, 0, 1],
        [0, 2, 0.25, difficult, 0],
        [2, 1, 0.75, 0, 1],
    ]


def test_with_image_sizes_overlap_is_measured_in_whole_pixels(tmp_path):
    (tmp_path / "sizes").write_text("a 9 9\nb 10 10\nc 9 9\nd 1000 1000\n")
    settings = f"""detection_evaluate_param {{ num_classes: 3
        name_size_file: "{(tmp_path / "sizes").as_posix()}" }}"""
    found = [[[[1, 1, 0.5, 0.1, 0.1, 0.28, 0.5]]]]
    one = Case("DetectionEvaluate", settings, [found, TRUTHS]).build()
    assert [one.forward()[0][0, 0, -1, 3] for _ in range(3)] == [1, 0, 1]


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("Integral", (1 + 2 / 4 + 3 / 5) / 4),
        ("MaxIntegral", (1 + 3 / 5 + 3 / 5) / 4),
        ("11point", (3 * 1 + 5 * 3 / 5) / 11),
    ],
)
def test_average_precision(version, expected):
    rows = [[0, 1, 1 - rank / 10, hit, 1 - hit] for rank, hit in enumerate([1, 0, 0, 1, 1, 0])]
    rows += [[0, 1, 0.95, 0, 0], [-1, 1, 3, -1, -1], [-1, 1, 1, -1, -1], [-1, 2, 5, -1, -1]]
    assert average_precisions(np.array(rows[::-1]), version) == {1: pytest.approx(expected), 2: 0}


ONE_PRIOR = [[[0, 0, 1, 1], [1] * 4]]


@pytest.mark.parametrize(
    ("type", "settings", "bottoms", "message"),
    [
        ("PriorBox", "", MAPS, "at least one min_size"),
        ("PriorBox", "prior_box_param { min_size: 9 max_size: 8 }", MAPS, "one larger max_size"),
        ("PriorBox", "prior_box_param { min_size: 9 step_h: 8 }", MAPS, "both step_w and step_h"),
        ("DetectionOutput", "", [(1, 4), (1, 2), ONE_PRIOR], "num_classes is missing"),
        (
            "DetectionOutput",
            "detection_output_param { num_classes: 21 }",
            [(1, 4), (1, 2), ONE_PRIOR],
            "num_classes 21 need 21 scores an image",
        ),
        (
            "MultiBoxLoss",
            "multibox_loss_param { num_classes: 2 }",
            [(2, 4), (2, 2), ONE_PRIOR, TRUTHS],
            "an object has class 2, .* not below num_classes 2",
        ),
        (
            "DetectionEvaluate",
            "detection_evaluate_param { num_classes: 2 }",
            [[[[[0, 1, 1, *BOX]]]], TRUTHS],
            "a label has class 2",
        ),
    ],
)
def test_mistakes_name_the_layer_and_the_cause(type, settings, bottoms, message):
    with pytest.raises((DefinitionError, DataError), match=f"layer 'layer'.*{message}"):
        run_layer(type, settings, bottoms)
