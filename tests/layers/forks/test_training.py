"""The SSD example, as its README runs it."""

import re
import runpy
import shlex
import shutil

from tests.support.commands import run
from tests.support.references import CHECKOUT


def test_the_small_ssd_passes_a_map_of_four_fifths(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(CHECKOUT / "examples/ssd_shapes", tmp_path / "example"))
    monkeypatch.setenv("RECAFFE_DEVICE", "cpu")
    with open("README.md") as readme:
        first, *commands = map(shlex.split, readme.read().split("```")[1].splitlines()[1:])
    runpy.run_path(first[1], run_name="__main__")
    log = [run(*command) for command in commands][-1].stderr
    scores = [
        float(score) for score in re.findall(r"Test net output #0: detection_eval = (.*)", log)
    ]
    assert len(scores) == 3
    assert scores[-1] > 0.8
    assert len(re.findall(r"\] class[123]: ", log)) == 9

    flags = "-model train_test.prototxt -weights shapes_iter_300.caffemodel -iterations 10"
    name, score = run("caffe", "test", *flags.split()).messages[-1].split(" = ")
    assert name == "detection_eval"
    assert float(score) > 0.8
