"""The tuner, and `recaffe tune` on every back end."""

import numpy as np
import pytest

from recaffe.backends.tuning import Tuner
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from tests.support.commands import run

NET = """
layer { name: "in" type: "Input" top: "data" input_param { shape { dim: [1, 32, 12, 12] } } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 32 kernel_size: 3 } }
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RECAFFE_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.mark.parametrize("wrong", [2.0, np.nan])
def test_the_fastest_right_candidate_wins_on_its_own_device(folder, wrong):
    trials = {"usual": (3, 1.0), "faster": (2, 1.0), "fastest": (1, wrong)}

    def choose(device, search):
        return Tuner(device, "float32", search).choose(
            "key", [*trials], lambda name: (trials[name][0], np.array(trials[name][1]))
        )

    assert choose("one", search=False) == "usual"
    assert choose("one", search=True) == "faster"
    assert choose("one", search=False) == "faster"
    assert choose("another", search=False) == "usual"


def test_later_nets_use_what_the_command_found(tuned_device, folder, monkeypatch):
    (model := folder / "net.prototxt").write_text(NET)
    assert "Tuned TEST of" in run("recaffe", "tune", model, "--device", tuned_device).stdout
    winners = {path.read_bytes()[32:].decode() for path in (folder / "cache/tuning").iterdir()}

    choose, chosen = Tuner.choose, set()

    def spy(tuner, key, candidates, _):
        # With the candidates turned round, only a stored winner gives the same choice.
        choices = {repr(choose(tuner, key, each, None)) for each in (candidates, candidates[::-1])}
        if len(candidates) > 1:
            assert len(choices) == 1
            chosen.update(choices)
        return choose(tuner, key, candidates, None)

    monkeypatch.setattr(Tuner, "choose", spy)
    Net(model, pb.TEST, device=tuned_device, exposes_blobs=False).forward()
    assert chosen
    assert chosen <= winners
