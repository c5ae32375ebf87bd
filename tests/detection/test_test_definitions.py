"""A detector takes SSD's test definition, and prepares pictures as its data layer says."""

import numpy as np

from recaffe.detection import Detector
from tests.support.pycaffe import build, conv, given, layer, write

DATA = """layer { name: "data" type: "AnnotatedData" top: "data" top: "label"
  data_param { source: "gone" backend: LMDB batch_size: 2 }
  transform_param { mean_value: [10, 20, 30] scale: 0.02 resize_param { height: 6 width: 6 } } }"""
BODY = (
    conv("offsets", "data", 4, 1),
    conv("scores", "data", 2, 1),
    layer("PriorBox", "priors", "offsets data", None, "prior_box_param { min_size: 2 }"),
    layer("Sigmoid", "chances", "scores"),
    layer(
        "DetectionOutput",
        "found",
        "offsets chances priors",
        None,
        "detection_output_param { num_classes: 2 keep_top_k: 9 code_type: CENTER_SIZE }",
    ),
)


def test_it_finds_what_the_deploy_definition_does_with_the_same_settings(workdir, caplog):
    build(workdir, given("data", 1, 3, 6, 6), *BODY).save("weights")
    settings = "detection_evaluate_param { num_classes: 2 }"
    judge = layer("DetectionEvaluate", "judged", "found label", None, settings)
    write(workdir, DATA, *BODY, judge, name="test.prototxt")
    image = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    expected = Detector("net.prototxt", "weights", mean=[10, 20, 30], scale=0.02)(image)
    found = Detector("test.prototxt", "weights")(image)
    assert len(found) and "Assuming" not in caplog.text
    assert np.array_equal(found.boxes, expected.boxes)
    assert np.array_equal(found.scores, expected.scores)
