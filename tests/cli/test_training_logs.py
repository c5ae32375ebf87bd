"""What a person sees of a training run: the bar, the tables of `parse_log`, and `recaffe plot`."""

import contextlib
import csv
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from recaffe.solver.training_log import read_log
from tests.support import training as t
from tests.support.commands import GLOG_LINE, run

pytestmark = pytest.mark.usefixtures("workdir")
FIELDS = {"display": 2, "test_iter": 3, "test_interval": 5, "lr_policy": "exp", "gamma": 0.5}


def write_log(*lines, stamps=None, **options):
    stamps = stamps or [f"0226 16:32:{second:02d}.000000" for second in range(len(lines))]
    text = "".join(f"I{s}  18 solver.cpp:9] {x}\n" for s, x in zip(stamps, lines, strict=True))
    Path("log").write_text(text, **{"encoding": "utf-8"} | options)
    return "log"


def table(path, **options):
    with open(path, newline="", encoding="utf-8") as file:
        rows = csv.DictReader(file, **options)
        return [{name: float(value) for name, value in row.items()} for row in rows]


def texts(svg):
    """matplotlib draws text as outlines, with the text in a comment before each."""
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    return {node.text.strip() for node in ElementTree.parse(svg, parser).iter(ElementTree.Comment)}


def test_piped_training_prints_only_the_log():
    t.small_project()
    result = t.train(**FIELDS)
    assert result.stdout == "" and not GLOG_LINE.sub("", result.stderr).strip()


@t.posix_only
def test_a_terminal_gets_a_bar_under_the_log():
    t.small_project()
    words = t.train_words(max_iter=t.ENDLESS, display=500, test_iter=3, test_interval=100)
    master, terminal = os.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "NO_COLOR": "1"}
    bar = rb"\d+/1000000000.*loss \d\S*  accuracy \d\.\d{3}  [\d,]+ images/s.*\d:\d\d.* left"
    with subprocess.Popen(words, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown, is_seen = b"", False
        try:
            with contextlib.suppress(OSError):  # Reading fails once the command has ended.
                while len(shown) < 1e6 and (chunk := os.read(master, 1 << 16)):
                    shown += chunk
                    if not is_seen and (is_seen := re.search(bar, shown)):
                        process.terminate()
        finally:
            process.kill()
            os.close(master)
    assert is_seen, shown[-2000:]
    assert b"Iteration 0, lr = 0.05" in shown and b"Optimization stopped early." in shown
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l"), "the cursor stays hidden"


def test_our_log_and_caffes_give_the_same_tables_and_curves(oracle):
    t.small_project()
    weights = t.write_first_weights()
    words = "train", "-solver", t.write_solver(**FIELDS), "-weights", weights
    Path("ours").write_text(run("caffe", *words).stderr)
    Path("theirs").write_text(oracle.tool("caffe", *words).stderr)
    for name in ("ours", "theirs"):
        run("parse_log", name, "out")
        assert run("recaffe", "plot", name, f"{name}.svg").stdout == f"Wrote {name}.svg\n"
        assert texts(f"{name}.svg") >= {"training", "test loss", "test accuracy", "Learning rate"}
    for kind, iterations in (("train", [0, 2, 4, 6, 8]), ("test", [0, 5, 10])):
        ours, theirs = table(f"out/ours.{kind}"), table(f"out/theirs.{kind}")
        assert [row["NumIters"] for row in ours] == iterations
        for actual, expected in zip(ours, theirs, strict=True):
            assert actual | {"Seconds": 0} == pytest.approx(expected | {"Seconds": 0}, rel=1e-3)
    assert table("out/ours.train")[1]["LearningRate"] == 0.0125
    run("recaffe", "plot", "ours")
    with Image.open("ours.png") as image:
        assert len(image.convert("RGB").getcolors(1 << 24)) > 100


@pytest.mark.parametrize(
    "options", [{}, {"encoding": "utf-16", "newline": "\r\n"}, {"encoding": "utf-8-sig"}]
)
def test_several_test_nets_and_outputs_get_their_own_columns(options):
    lines = ["Solving x", "Iteration 7, Testing net (#0)", "    Test net output #0: 准确率 = 0.5"]
    lines += ["    Test net output #1: 准确率 = 1e-05", "Iteration 7, Testing net (#1)"]
    lines += ["    Test net output #0: loss = inf (* 1 = inf loss)", "Iteration 7, lr = 0.1"]
    run("parse_log", write_log(*lines, **options), "--delimiter", r"\t")
    row = {"NumIters": 7, "Seconds": 2, "LearningRate": 0.1, "准确率": 0.5, "准确率[1]": 1e-5}
    assert table("log.test", delimiter="\t") == [row | {"loss#1": float("inf")}]


@pytest.mark.parametrize(
    ("days", "seconds"),
    [("1231 0101", 2), ("0228 0229", 2), ("0228 0301", 2), ("0301 0303", 86402)],
)
def test_seconds_run_on_past_midnight(days, seconds):
    first, second = days.split()
    stamps = [f"{first} 23:59:59.000000", *[f"{second} 00:00:01.000000"] * 2]
    lines = "Solving x", "Iteration 1, loss = 2", "    Train net output #0: loss = 2"
    assert read_log(write_log(*lines, stamps=stamps)).train[0]["Seconds"] == seconds


def test_names_stay_text_in_a_plot():
    log = write_log("Iteration 0, Testing net (#0)", r"    Test net output #0: $\frac{$ = 1")
    run("recaffe", "plot", log, "curves.svg")
    assert r"test $\frac{$" in texts("curves.svg")


def test_mistakes(monkeypatch):
    def refusal(*words):
        return run("recaffe", *words, status=1).stderr

    assert refusal("plot", "absent").startswith("absent")
    assert "2>&1" in refusal("parse_log", write_log("Solving x"))
    assert "set `display`" in refusal("plot", write_log("Iteration 0, Testing net (#0)"))
    assert "must end in .png" in refusal("plot", write_log("Iteration 0, loss = 1"), "log.txt")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "recaffe[plot]" in refusal("plot", "log")
    assert [path.name for path in Path().iterdir()] == ["log"]


def test_names_stay_text_in_a_table():
    outputs = (f"Train net output #0: {name} = -1" for name in ("=1+1", "@a", "a=b"))
    run("parse_log", write_log("Iteration 0, loss = 1", *outputs), ".")
    (row,) = table("log.train")
    assert [*row.items()][3:] == [("'=1+1", -1), ("'@a", -1), ("a=b", -1)]
