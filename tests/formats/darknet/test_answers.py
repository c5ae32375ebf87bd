"""Every kind of section, against the answers that Darknet gave."""

from pathlib import Path

import numpy as np
import pytest

import recaffe
from recaffe.formats.darknet import read_darknet
from recaffe.formats.darknet.convert import _RULES
from recaffe.vision.yolo_boxes import candidates, joined
from tests.detection.models import write_cfg
from tests.formats.darknet.nets import HEIGHT, NETS, THRESHOLD, WIDTH
from tests.support.numbers import assert_close

# These have layers of their own, or windows that a back end may get wrong.
ALSO_COMPILED = ["resnet", "local", "average pooling"]


def check(name, folder, device):
    with np.load(Path(__file__).with_name("answers.npz")) as answers:
        x, weights, expected = (answers[f"{name}/{key}"] for key in ("input", "weights", "output"))
    cfg = write_cfg(folder / "net.cfg", NETS[name], WIDTH, HEIGHT)
    (folder / "net.weights").write_bytes(weights.tobytes())
    model = recaffe.load(cfg, folder / "net.weights", device=device)
    # As the second of a batch, so that no layer may mix the images.
    results = model(np.stack([-x, x]))
    heads = read_darknet(cfg).outputs
    if not heads:
        assert_close(results[1].ravel(), expected, 2e-5)
        return
    blobs = results if len(heads) > 1 else {heads[0].blob: results}
    found = [candidates(blobs[o.blob][1], o.head, (HEIGHT, WIDTH), THRESHOLD) for o in heads]
    boxes, scores, labels = joined(found)
    rows = np.column_stack([scores, labels, boxes])
    assert len(expected) > 3
    for column, wanted in zip(
        rows[scores.argsort()].T, expected[expected[:, 0].argsort()].T, strict=True
    ):
        assert_close(column, wanted, 2e-5)


@pytest.mark.parametrize("name", NETS)
def test_a_net_gives_darknets_answer(tmp_path, name):
    check(name, tmp_path, "reference")


@pytest.mark.parametrize("name", ALSO_COMPILED)
def test_a_compiled_net_gives_darknets_answer(tmp_path, name):
    check(name, tmp_path, "cpu")


def test_every_kind_of_section_has_an_answer():
    compared = {line.split()[0] for text in NETS.values() for line in text.splitlines()}
    # [contrastive] only trains.
    assert _RULES.keys() - compared == {"contrastive"}
