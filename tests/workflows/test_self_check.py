import numpy as np
import pytest

import recaffe
from recaffe.backends.host import HostBackend
from recaffe.errors import UsageError
from recaffe.runtime.nets import open_net
from recaffe.workflows.self_check import nets
from tests.support.commands import run


@pytest.fixture
def few(monkeypatch):
    chosen = [trial for trial in nets.COMPARED if trial.name in ("Softmax", "InnerProduct")]
    monkeypatch.setattr(nets, "COMPARED", tuple(chosen))
    monkeypatch.setattr(nets, "TIMED", tuple(chosen[:1]))


def test_the_cpu_passes():
    found = recaffe.self_check("cpu", timings=False)
    assert found.passed, found.text
    assert list(found.errors) == [trial.name for trial in nets.COMPARED]


@pytest.mark.parametrize(("index", "weights"), [(0, 4_221_032), (1, 11_684_712), (2, 431_080)])
def test_the_timed_nets_are_the_size_of_their_namesakes(index, weights):
    net = open_net(nets.TIMED[index].model(), device="reference")
    assert sum(each.blob.count for each in net.learnables) == weights


def test_the_command_prints_the_report(few):
    lines = run("recaffe", "self_check", "--device", "cpu").stdout.splitlines()
    assert lines[0].split() == ["recaffe:", recaffe.__version__]
    name, milliseconds = lines[-3].split()
    assert (name, lines[-1]) == ("InnerProduct", "Passed.") and float(milliseconds) > 0


def lost(_):
    raise OSError("the device was lost")


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda array: np.multiply(array, 1.001, out=array), "the relative error is"),
        (lambda array: array.put(-1, np.nan), "the relative error is inf"),
        (lost, "OSError: the device was lost"),
    ],
)
def test_a_faulty_device_fails_and_the_rest_is_still_tried(few, monkeypatch, spoil, complaint):
    download = HostBackend.download

    def faulty(backend, source, target):
        download(backend, source, target)
        if backend.name == "cpu" and target.shape == (70, 300):  # The gradient of the weights.
            spoil(target)

    monkeypatch.setattr(HostBackend, "download", faulty)
    report = run("recaffe", "self_check", "--device", "cpu", "--notimings", status=1).stdout
    dense, softmax = report.splitlines()[-4:-2]
    assert "FAILED" in dense and complaint in dense and float(softmax.split()[1]) < 1e-4
    assert report.endswith("1 FAILED.\n")


def test_int8_is_refused():
    with pytest.raises(UsageError, match="but not int8"):
        recaffe.self_check(precision="int8")
