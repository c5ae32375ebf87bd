"""`caffe test` and `caffe time`."""

import re

import pytest

from tests.support import training as t
from tests.support.commands import run
from tests.support.pycaffe import conv, fc, given, in_place, layer


@pytest.fixture(autouse=True)
def project(workdir):
    t.small_project()


def score(*flags, status=0):
    return run("caffe", "test", "-model", "net.prototxt", *flags, status=status)


def time_net(*flags):
    return run("caffe", "time", "-model", "net.prototxt", "-iterations", 2, *flags)


def test_test_repeats_the_solvers_last_score(device):
    trained = t.train(test_iter=3, test_interval=10).messages
    scored = score("-weights", "run_iter_10.caffemodel", "-iterations", 3)
    assert scored.messages[-2:] == [line.partition(": ")[2] for line in trained[-4:-2]]
    assert scored.messages[-1].startswith("loss = ") and not scored.warnings


def test_test_reports_coverage_and_follows_stages():
    weights = t.write_first_weights()
    probe = layer("Reduction", "total", "label", None, 'include { stage: "b" }')
    t.write_net(t.data("test_db"), t.smooth(), probe)
    result = score("-weights", weights, "-iterations", 6, "-stage", "a,b")
    assert "200% of its 12 records. Set -iterations to 3" in result.warnings
    assert result.messages[-1] == "total = 4"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--weights"),
        ("-weights absent.caffemodel", "absent.caffemodel"),
        ("-weights a,b", "takes only one"),
        ("-weights a -iterations 0", "iterations"),
    ],
)
def test_tests_mistakes(flags, message):
    assert message in score(*flags.split(), status=1).stderr


@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_time_has_caffes_lines(oracle, device, phase):
    def lines(result):
        start = result.messages.index("Performing Forward")
        kept = (line for line in result.messages[start:] if " data" not in line or "\t" in line)
        return [re.sub(r"\d[\d.e+-]*", "N", line) for line in kept]

    words = "time", "-model", "net.prototxt", "-iterations", 2, "-phase", phase
    assert lines(run("caffe", *words)) == lines(oracle.tool("caffe", *words))


def test_time_charges_each_layer_for_its_own_work(device):
    result = time_net()
    costs = {
        (name, stage): float(value)
        for name, stage, value in re.findall(r"(\w+)\t(\w+): (\S+) ms", result.stderr)
    }
    assert all(costs[name, s] > 0 for name in ("conv", "hidden") for s in ("forward", "backward"))
    assert costs["data", "backward"] == 0


@pytest.mark.parametrize(
    ("phase", "group"), [("TEST", r"a \+ .*relu"), ("TRAIN", r"scale \+ relu")]
)
def test_time_shows_fused_groups(phase, group):
    chain = in_place("BatchNorm", "norm", "a") + in_place("Scale", "scale", "a")
    t.write_net(
        t.data(),
        conv("a", "data"),
        chain,
        in_place("ReLU", "relu", "a"),
        fc("b", "a"),
        t.scores("b"),
    )
    header, *rows = time_net("-phase", phase, "--device", "cpu").stdout.splitlines()
    assert header.split() == ["Pass", "Layers", "Kernel", "ms", "Share", "GFLOP/s"]
    assert any(re.match(rf"forward .*\b{group}", row) for row in rows), rows
    shares = [float(re.search(r"([\d.]+)%", row)[1]) for row in rows]
    assert sum(shares) == pytest.approx(100, abs=0.05 * len(rows))


def test_time_takes_a_deploy_net_and_ignores_weights(device):
    t.write_net(given("x", 2, 3, 8, 8), conv("a", "x"))
    result = time_net("-weights", "absent")
    assert "ignores --weights" in result.warnings and "backward" not in result.stdout
    t.write_net("force_backward: true\n", given("x", 2, 3, 8, 8), conv("a", "x"))
    assert "backward" in time_net().stdout
