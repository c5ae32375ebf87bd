"""Layers written as subclasses of caffe.Layer."""

import subprocess
import sys

import numpy as np
import pytest

import caffe
from recaffe.errors import DefinitionError
from recaffe.layers.python import Phase
from tests.support.commands import command_line
from tests.support.numbers import assert_close
from tests.support.pycaffe import build, conv, fc, given, in_place, layer, noise, write

SOURCE = '''
import numpy as np
import caffe

class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = float(self.param_str) + self.phase

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += np.sum(top[0].diff * bottom[0].data)
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.blobs[0].data

class Rows(caffe.Layer):
    """A source whose batch changes size in forward itself."""

    def setup(self, bottom, top):
        self.count = 0
        top[0].reshape(1, 3, 4, 4)

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        self.count += 1
        top[0].reshape(1 + self.count % 3, 3, 4, 4)
        top[0].data[...] = np.random.RandomState(self.count).randn(*top[0].shape)

    def backward(self, top, propagate_down, bottom):
        pass

class Squares(caffe.Layer):
    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[...] = np.sum(bottom[0].data ** 2) / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = bottom[0].data * top[0].diff

class Broken(Gain):
    def forward(self, bottom, top):
        raise ZeroDivisionError("from the layer")
'''


@pytest.fixture(autouse=True)
def module(tmp_path):
    (tmp_path / "own_layers.py").write_text(SOURCE)
    yield
    sys.modules.pop("own_layers", None)


def python(kind, name, bottoms, settings="", module="own_layers"):
    block = f'python_param {{ module: "{module}" layer: "{kind}" param_str: "2" }} {settings}'
    return layer("Python", name, bottoms, None, block)


def test_the_phase_is_a_number_that_prints_as_its_name():
    """py-faster-rcnn's proposal layer looks its settings up by str(self.phase)."""
    assert [(phase, str(phase)) for phase in Phase] == [(0, "TRAIN"), (1, "TEST")]


def test_they_train_between_compiled_layers_as_in_caffe(oracle, tmp_path, device):
    def train(folder):
        import sys

        sys.path.insert(0, str(folder))
        solver = caffe.SGDSolver(f"{folder}/solver")
        sys.path.pop(0)
        solver.net.copy_from(f"{folder}/weights")
        solver.step(4)
        weights = [blob.data.copy() for blobs in solver.net.params.values() for blob in blobs]
        return [*weights, *(blob.data.copy() for blob in solver.net.blobs.values())]

    parts = (
        python("Rows", "data", ""),
        conv("c", "data"),
        in_place("ReLU", "r", "c"),
        python("Gain", "gain", "c"),
        fc("f", "gain"),
        python("Squares", "loss", "f", "loss_weight: 0.5"),
    )
    build(tmp_path, *parts, phase=caffe.TRAIN).save(tmp_path / "weights")
    path = (tmp_path / "net.prototxt").as_posix()
    write(tmp_path, f'net: "{path}" base_lr: 0.002 momentum: 0.9 lr_policy: "fixed"', name="solver")
    for ours, theirs in zip(train(tmp_path), oracle.call(train, tmp_path), strict=True):
        assert_close(ours, theirs)


def test_the_instance_is_the_nets_layer_and_knows_its_phase(tmp_path, device):
    net = build(tmp_path, given("data", 2, 3), python("Gain", "gain", "data"))
    instance = net.layer_dict["gain"]
    assert (type(instance).__name__, instance.type, instance.phase) == ("Gain", "Python", 1)
    net.blobs["data"].reshape(5, 2)
    assert np.array_equal(net.forward(data=noise((5, 2)))["gain"], 3 * noise((5, 2)))


def test_an_exception_reaches_the_caller(tmp_path, device):
    net = build(tmp_path, given("data", 2, 3), python("Broken", "broken", "data"))
    with pytest.raises(ZeroDivisionError, match="from the layer"):
        net.forward()


def test_the_command_line_prints_its_traceback(tmp_path):
    path = write(tmp_path, given("data", 2, 3), python("Broken", "broken", "data"))
    words = command_line("time", "--model", path, "--device=reference")
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 1
    assert "own_layers.py" in done.stderr and "ZeroDivisionError: from the layer" in done.stderr


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [("Gain", "absent", "no module 'absent'"), ("Lost", "own_layers", "no subclass.*'Lost'")],
)
def test_a_missing_module_or_class_is_named(tmp_path, kind, name, message):
    with pytest.raises(DefinitionError, match=f"layer 'own'.*{message}"):
        build(tmp_path, given("data", 1), python(kind, "own", "data", module=name))
