"""The same solver file, from the same weights, ends where real Caffe's run does."""

import re
import shutil
from pathlib import Path

import pytest

from recaffe.solver.rates import POLICIES
from recaffe.solver.rules import RULES
from tests.support import training as t
from tests.support.commands import run
from tests.support.pycaffe import fc, in_place

SOLVERS = {
    "SGD": {},
    "Nesterov": {},
    "AdaGrad": {"momentum": None, "delta": 1e-4},
    "RMSProp": {"momentum": None, "rms_decay": 0.9, "base_lr": 0.005, "delta": 1e-4},
    "AdaDelta": {"momentum": 0.95, "base_lr": 1, "delta": 1e-5},
    "Adam": {"momentum2": 0.99, "base_lr": 0.005, "delta": 1e-4},
}
RATES = {
    "fixed": {},
    "step": {"gamma": 0.5, "stepsize": 3},
    "exp": {"gamma": 0.8},
    "inv": {"gamma": 0.2, "power": 0.75},
    # Caffe drops at most once an iteration, so the second 2 takes effect at 3.
    "multistep": {"gamma": 0.5, "stepvalue": [2, 2, 7]},
    "poly": {"power": 2},
    "sigmoid": {"gamma": -0.7, "stepsize": 5},
}
NUMBER = re.compile(r"(?<![\w.#])-?\d+(?:\.\d+)?(?:e[-+]\d+)?")
# The lines that people and their scripts read.
KNOWN_LINE = re.compile(
    r"Iteration \d|    (Train|Test) net|Solving|Learning Rate|Snapshotting|Optimization|Starting O"
    r"|Test loss|Gradient clipping|MultiStep|Memory required|Batch \d|Loss:|\w+ = \d|Running for"
)


def solve(path, weights=None, state=None):
    solver = caffe.get_solver(path)  # noqa: F821
    if weights:
        solver.net.copy_from(weights)
    solver.solve(*[state] * bool(state))


def train_both(oracle, **fields):
    weights = t.write_first_weights()
    oracle.call(solve, t.write_solver(snapshot_prefix="real", **fields), weights)
    t.train("-weights", weights, **fields)


def assert_same_lines(ours, theirs):
    def lines(result):
        kept = [line for line in result.messages if KNOWN_LINE.match(line)]
        return [re.sub(r"\(\S+ iter/s, \S+s/", "(R iter/s, Ts/", line) for line in kept]

    ours, theirs = lines(ours), lines(theirs)
    assert [NUMBER.sub("N", line) for line in ours] == [NUMBER.sub("N", line) for line in theirs]
    for actual, expected in zip(ours, theirs, strict=True):
        numbers = [list(map(float, NUMBER.findall(line))) for line in (actual, expected)]
        assert numbers[0] == pytest.approx(numbers[1], rel=1e-3), expected


def test_every_rule_and_policy_has_a_case():
    # Caffe lacks the forks' two, whose cases are in test_forks.py.
    assert {*RATES, "plateau", "multifixed"} == POLICIES.keys()
    assert SOLVERS.keys() == RULES.keys()


@pytest.mark.parametrize("kind", SOLVERS)
def test_update_rules(oracle, project, device, kind):
    train_both(oracle, type=kind, **SOLVERS[kind])
    t.assert_same_snapshots("run_iter_10", "real_iter_10", 1e-4)


@pytest.mark.parametrize("policy", RATES)
def test_rate_policies(oracle, project, policy):
    train_both(oracle, lr_policy=policy, **RATES[policy])
    t.assert_same_snapshots("run_iter_10", "real_iter_10", 1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        {"iter_size": 3},
        {"clip_gradients": 0.3},
        {"clip_gradients": 1000},
        {"iter_size": 2, "clip_gradients": 0.5, "type": "Adam", **SOLVERS["Adam"]},
        {"regularization_type": "L1"},
        {"solver_type": "NESTEROV", "weight_decay": None},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_options(oracle, project, device, fields):
    train_both(oracle, **fields)
    t.assert_same_snapshots("run_iter_10", "real_iter_10", 1e-4)


def test_shared_weights_take_one_step(oracle, workdir, device):
    shared = 'param { name: "w" } param { name: "b" }'
    body = fc("a", "data", 5) + fc("b", "a", 5, shared) + in_place("TanH", "tanh", "b")
    t.small_project(body + fc("c", "b", 5, shared) + t.scores("c"))
    train_both(oracle, clip_gradients=0.8)
    t.assert_same_snapshots("run_iter_10", "real_iter_10", 1e-4)


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_snapshot_diff_holds_the_step(oracle, project, kind):
    train_both(oracle, type=kind, snapshot_diff=True, **SOLVERS[kind])

    def largest_error():
        ours, real = caffe_pb2.NetParameter(), caffe_pb2.NetParameter()  # noqa: F821
        ours.ParseFromString(open("run_iter_10.caffemodel", "rb").read())  # noqa: SIM115
        real.ParseFromString(open("real_iter_10.caffemodel", "rb").read())  # noqa: SIM115
        a, b = (
            [x for y in net.layer if y.name == "out" for x in y.blobs[0].diff]
            for net in (ours, real)
        )
        return max(abs(a[i] - x) for i, x in enumerate(b)) / max(map(abs, b))

    assert oracle.call(largest_error) < 1e-3


def test_ten_steps_of_lenet(oracle, workdir, device):
    t.write_clothes(records=80)
    t.write_net(t.data(batch=8), t.lenet())
    train_both(oracle, base_lr=0.01, weight_decay=0.0005, lr_policy="inv", gamma=1e-4, power=0.75)
    t.assert_same_snapshots("run_iter_10", "real_iter_10", 1e-3)


def test_ten_steps_of_a_residual_net_with_batch_norm(oracle, workdir, device):
    t.small_project(t.residual(), batch=8)
    train_both(oracle, test_iter=3, test_interval=4)
    t.assert_same_snapshots("run_iter_10", "real_iter_10", 1e-3)


@pytest.mark.parametrize(
    ("kind", "form", "ending"),
    [("SGD", "BINARYPROTO", ""), ("Adam", "BINARYPROTO", ""), ("AdaDelta", "HDF5", ".h5")],
)
def test_each_resumes_the_others_snapshot(oracle, project, device, kind, form, ending):
    # An epoch is ten iterations, so Caffe's return to the first record changes nothing.
    fields = {"type": kind, "snapshot_format": form, "max_iter": 20, "snapshot": 10}
    fields |= {"lr_policy": "multistep", "gamma": 0.5, "stepvalue": [4, 15], **SOLVERS[kind]}
    train_both(oracle, **fields)
    theirs = t.write_solver(snapshot_prefix="theirs", **fields)
    oracle.call(solve, theirs, state=f"run_iter_10.solverstate{ending}")
    state = f"real_iter_10.solverstate{ending}"
    resumed = t.train("-snapshot", state, snapshot_prefix="ours", **fields)
    assert "reading starts afresh" in resumed.warnings
    for stem in ("ours_iter_20", "theirs_iter_20"):
        t.assert_same_snapshots(stem, "real_iter_20", 2e-4, ending)


def test_the_logs_of_train_and_test(oracle, project):
    fields = {"display": 2, "average_loss": 3, "iter_size": 2, "clip_gradients": 1.2}
    fields |= {"test_iter": [3, 2], "test_interval": 5, "test_compute_loss": True, "snapshot": 4}
    fields |= {"lr_policy": "multistep", "gamma": 0.1, "stepvalue": 6}
    weights = t.write_first_weights()
    words = "train", "-solver", t.write_solver(**fields), "-weights", weights
    theirs = oracle.tool("caffe", *words)
    assert 0 < theirs.stderr.count("Gradient clipping") < 10
    ours = run("caffe", *words)
    # Caffe reports each net's memory again after every layer.
    theirs.stderr = re.sub(r"Memory required.*\n(?!.*backward computation)", "\n", theirs.stderr)
    assert_same_lines(ours, theirs)

    words = "test", "-model", "net.prototxt", "-weights", "run_iter_10.caffemodel", "-iterations=3"
    theirs = oracle.tool("caffe", *words)
    theirs.stderr = re.sub(r"Memory required.*\n(?!.*backward computation)", "\n", theirs.stderr)
    assert_same_lines(run("caffe", *words), theirs)


def test_bvlcs_other_mnist_solvers_train(corpus, workdir):
    """Unmodified but for their length."""
    example = Path(shutil.copytree(corpus / "BVLC+caffe/examples/mnist", "examples/mnist"))
    for split in ("train", "test"):
        t.write_clothes(example / f"mnist_{split}_lmdb", 100)
    for name in ("lenet_consolidated_solver", "mnist_autoencoder_solver_adagrad"):
        text = (example / f"{name}.prototxt").read_text()
        Path("solver.prototxt").write_text(re.sub(r"(max|test)_iter: \d+", r"\1_iter: 1", text))
        log = run("caffe", "train", "-solver", "solver.prototxt").stderr
        assert re.search(r"Test net output #1: \w+ = \d", log)
    assert len(list(example.glob("*_iter_1.solverstate"))) == 2
