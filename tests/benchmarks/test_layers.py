"""The layer benchmark leaves no layer out, and its verdicts can go either way."""

from benchmarks import layers
from benchmarks.layer_cases import cases
from recaffe.formats.caffe.prototxt import parse_net
from recaffe.net.net import Net

# Data layers have `benchmarks.data`, and the others run no code of their own.
ELSEWHERE = {"Data", "HDF5Data", "HDF5Output", "ImageData", "MemoryData", "WindowData"}
ELSEWHERE |= {"Input", "Python"}


def test_every_layer_of_caffe_has_a_case(oracle):
    theirs = oracle.script("result = list(caffe.layer_type_list())")
    assert {case.type for case in cases(1)} == set(theirs) - ELSEWHERE


def test_every_case_is_a_net():
    for case in cases(1):
        net = Net(parse_net(case.definition), device="reference")
        assert net.layers[-1].definition.type == case.type


def test_slowness_and_growth_are_both_reported():
    def times(ours, theirs):
        return {"forward": {"recaffe": ours, "BVLC Caffe": theirs}}

    assert not list(layers.complaints(times(5e-5, 1e-6), times(1e-3, 1e-3)))
    slow, grown = layers.complaints(times(1e-3, 1e-3), times(1e-1, 1e-2))
    assert "at size 10 takes 100 ms" in slow and "grows 100 times" in grown


def test_a_row_runs_in_both_engines(oracle, capsys):
    # Its verdict depends on the machine's load, but it gets a line only if the results agree.
    layers.main(["^Tile of a column$"])
    assert "| Tile of a column |" in capsys.readouterr().out
