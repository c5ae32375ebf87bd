"""Small training projects: a database, a net and a solver, in the working directory."""

import contextlib
import os
import shutil
import subprocess
import sysconfig
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from recaffe.demo.datasets import SAMPLE, find
from recaffe.formats.caffe.solver_state import read_solver_state
from recaffe.formats.caffe.weights import read_weights
from recaffe.formats.datasets import idx
from tests.support.commands import command_line, run
from tests.support.datasets import noise, write_database
from tests.support.numbers import assert_close
from tests.support.pycaffe import conv, fc, in_place, layer, pool

TRAIN, TEST = "include { phase: TRAIN }", "include { phase: TEST }"
_DEFAULTS = {
    "net": "net.prototxt",
    "base_lr": 0.05,
    "lr_policy": "fixed",
    "momentum": 0.9,
    "weight_decay": 0.01,
    "max_iter": 10,
    "snapshot_prefix": "run",
    "random_seed": 1,
}
_ENUMS = ("solver_mode", "snapshot_format", "solver_type")
# Far longer than anything should take, even on a loaded machine.
PATIENCE = 300
# A max_iter that only a signal or a fault will end.
ENDLESS = 10**9

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def write_solver(name="solver.prototxt", text="", **fields):
    """Fields replace the defaults. None removes one, and a list repeats it."""
    lines = []
    for field, values in (_DEFAULTS | fields).items():
        for value in values if isinstance(values, list) else [values]:
            if value is not None:
                is_quoted = isinstance(value, str) and field not in _ENUMS
                word = str(value).lower() if isinstance(value, bool) else value
                lines.append(f'{field}: "{word}"' if is_quoted else f"{field}: {word}")
    Path(name).write_text("\n".join([*lines, text, ""]), "utf-8")
    return name


def write_net(*parts, name="net.prototxt"):
    Path(name).write_text('name: "Small"\n' + "".join(parts), "utf-8")
    return name


def write_noise(name="train_db", records=40, labels=None):
    """8 by 8 images of three classes."""
    labels = np.arange(records) % 3 if labels is None else labels
    return write_database(Path(name), noise(records, 2, 8, 8, seed=records), labels)


def write_clothes(name="train_db", records=640):
    """The first images of the demo's sample."""
    images, labels = idx.read_pair(*find(SAMPLE)[:2])
    return write_database(Path(name), images[:records, None], labels[:records])


def data(source="train_db", batch=4, rule="", transform="", order=""):
    settings = f'data_param {{ source: "{source}" batch_size: {batch} backend: LMDB {order} }}'
    settings += f" transform_param {{ scale: 0.00390625 {transform} }} {rule}"
    return layer("Data", "data", "", "data label", settings)


def scores(bottom):
    accuracy = layer("Accuracy", "accuracy", f"{bottom} label", None, TEST)
    return accuracy + layer("SoftmaxWithLoss", "loss", f"{bottom} label")


def smooth():
    """No kinks, so that rounding cannot send two runs different ways."""
    multipliers = "param { lr_mult: 1 decay_mult: 2 } param { lr_mult: 2 decay_mult: 0 }"
    return "".join(
        [
            conv("conv", "data", settings=multipliers),
            in_place("TanH", "tanh", "conv"),
            fc("hidden", "conv", 6, "param { lr_mult: 0.5 } param { lr_mult: 0 decay_mult: 0 }"),
            in_place("Sigmoid", "sigmoid", "hidden"),
            fc("out", "hidden"),
            scores("out"),
        ]
    )


def lenet():
    def plain_conv(name, bottom, outputs):
        return conv(name, bottom, outputs, 5).replace("pad: 2", "")

    return "".join(
        [
            plain_conv("conv1", "data", 20),
            pool("pool1", "conv1"),
            plain_conv("conv2", "pool1", 50),
            pool("pool2", "conv2"),
            fc("ip1", "pool2", 500),
            in_place("ReLU", "relu1", "ip1"),
            fc("ip2", "ip1", 10),
            scores("ip2"),
        ]
    )


def residual():
    """Two blocks of a ResNet."""

    def unit(name, bottom):
        text = conv(name, bottom, 8).replace("num_output", "bias_term: false num_output")
        text += in_place("BatchNorm", f"{name}_bn", name)
        return text + in_place("Scale", f"{name}_scale", name, "scale_param { bias_term: true }")

    text, top = unit("stem", "data") + in_place("ReLU", "stem_relu", "stem"), "stem"
    for block in "ab":
        text += unit(f"{block}1", top) + in_place("ReLU", f"{block}1_relu", f"{block}1")
        text += unit(f"{block}2", f"{block}1") + layer("Eltwise", block, f"{top} {block}2")
        text, top = text + in_place("ReLU", f"{block}_relu", block), block
    text += pool("mean", top, "pool: AVE global_pooling: true")
    return text + fc("out", "mean") + scores("out")


def small_project(body=None, batch=4):
    """Training and test data, and a net over both."""
    write_noise()
    write_noise("test_db", 12)
    write_net(data(batch=batch, rule=TRAIN), data("test_db", rule=TEST), body or smooth())


def train(*flags, status=0, **fields):
    """`caffe train` in this process, on a solver with these fields."""
    __tracebackhide__ = True
    return run("caffe", "train", "-solver", write_solver(**fields), *flags, status=status)


def train_words(*flags, **fields):
    """The same command, for a `Job`."""
    return command_line("train", "-solver", write_solver(**fields), *flags)


def write_first_weights():
    """Random weights, from which two engines can start alike."""
    train(name="first.prototxt", max_iter=0, snapshot_prefix="first")
    return "first_iter_0.caffemodel"


def find_mpiexec():
    """The launcher that came with this environment's MPI, or else the system's."""
    return shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


def snapshot_bytes(stem, ending=""):
    return [Path(f"{stem}.{kind}{ending}").read_bytes() for kind in ("caffemodel", "solverstate")]


def stored_weights(path):
    layers = read_weights(path)
    return {f"{each.name}/{i}": blob.data for each in layers for i, blob in enumerate(each.blobs)}


def assert_same_weights(stem, expected_stem, tolerance, ending=""):
    __tracebackhide__ = True
    actual, expected = (stored_weights(f"{s}.caffemodel{ending}") for s in (stem, expected_stem))
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_close(actual[name], array, tolerance, name)


def assert_same_snapshots(stem, expected_stem, tolerance, ending=""):
    """`STEM.caffemodel` and `STEM.solverstate`, array by array."""
    __tracebackhide__ = True
    assert_same_weights(stem, expected_stem, tolerance, ending)
    stems = stem, expected_stem
    actual, expected = (read_solver_state(f"{each}.solverstate{ending}") for each in stems)
    assert (actual.iteration, actual.current_step) == (expected.iteration, expected.current_step)
    for index, pair in enumerate(zip(actual.history, expected.history, strict=True)):
        assert_close(*pair, tolerance, f"history {index}")


def snapshot_iterations(prefix="run"):
    """Those whose solverstate exists, in order."""
    paths = Path().glob(f"{prefix}_iter_*.solverstate")
    return sorted(int(path.stem.rpartition("_")[2]) for path in paths)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Job:
    """A command in the background, which ends, with all that it started, when the block does."""

    def __init__(self, words, log="job.log", environment=None, **options):
        self._log = Path(log).absolute()
        with self._log.open("w") as file:
            self.process = psutil.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=os.environ | (environment or {}),
                **options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.poll() is None:
            for process in [*self.process.children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    @property
    def log(self):
        return self._log.read_text("utf-8", "replace")

    def wait_for(self, text, times=1):
        wait_until(lambda: self.process.poll() is not None or self.log.count(text) >= times)
        assert self.log.count(text) >= times, self.log[-3000:]

    def ranks(self):
        """The processes that a launcher has started, in the order of their ranks."""
        environments = {p: p.environ() for p in self.process.children(recursive=True)}
        # MPICH's name, and Open MPI's.
        ranked = [
            (names.get("PMI_RANK") or names.get("OMPI_COMM_WORLD_RANK"), process)
            for process, names in environments.items()
        ]
        return [process for _, process in sorted(pair for pair in ranked if pair[0])]

    def finish(self, status=0):
        """Returns the log. A `status` of None is any but 0."""
        wait_until(lambda: self.process.poll() is not None)
        actual = self.process.returncode
        assert actual != 0 if status is None else actual == status, f"{actual}: {self.log[-3000:]}"
        return self.log
