"""`recaffe summary`: its figures, and the mistakes that it finds."""

import re

import numpy as np
import pytest

from benchmarks import nets
from recaffe import backends
from recaffe.backends.base import Memory
from recaffe.formats.caffe.schema import pb
from recaffe.inspection.survey import Survey
from recaffe.inspection.wording import bytes_text, count_text
from recaffe.net.net import Net
from tests.support.commands import run
from tests.support.datasets import noise, write_database
from tests.support.layers import input_text, layer_text

IMAGE = input_text({"data": (2, 3, 8, 8)})
XAVIER = 'weight_filler { type: "xavier" }'


def conv(bottom="data", top="x", settings="kernel_size: 3", name="conv", param=""):
    window = f"convolution_param {{ num_output: 4 {settings} }} {param}"
    return layer_text("Convolution", [bottom], [top], window, name)


def classifier(filler=XAVIER, batch=8, transform=""):
    source = f'data_param {{ source: "db" batch_size: {batch} }} transform_param {{ {transform} }}'
    dense = f"inner_product_param {{ num_output: 3 {filler} }}"
    return (
        layer_text("Data", [], ["data", "label"], source, "source")
        + layer_text("InnerProduct", ["data"], ["scores"], dense, "fc")
        + layer_text("SoftmaxWithLoss", ["scores", "label"], ["loss"], name="loss")
    )


@pytest.fixture
def summary(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def summary(text, *flags, status=0):
        (tmp_path / "net.prototxt").write_text(text, "utf-8")
        result = run("recaffe", "summary", "net.prototxt", *flags, status=status)
        assert not result.stderr
        return result.stdout

    return summary


@pytest.fixture
def database(tmp_path):
    return lambda labels: write_database(tmp_path / "db", noise(len(labels), 1, 4, 4), labels)


def row(output, name):
    return re.split(r"  +", next(x for x in output.splitlines() if x.startswith(f"{name} ")))


def problems(output):
    return [line for line in output.splitlines() if line.startswith(("Warning: ", "Error: "))]


def test_the_figures_of_a_small_net(summary):
    relu = layer_text("ReLU", ["x"], ["x"], name="relu")
    dense = layer_text("InnerProduct", ["x"], ["y"], "inner_product_param { num_output: 5 }", "fc")
    output = summary(IMAGE + conv() + relu + dense)
    # 4 * 27 + 4 weights; 288 outputs, of 27 multiply-adds and 4 bytes each.
    assert row(output, "conv") == ["conv", "Convolution", "2×4×6×6", "112", "7.78 K", "1.12 KiB"]
    assert row(output, "relu") == ["relu", "ReLU", "2×4×6×6"]
    assert row(output, "fc") == ["fc", "InnerProduct", "2×5", "725", "1.44 K", "40 B"]
    assert "837 (3.27 KiB)" in output
    assert not problems(output)
    assert row(summary(IMAGE + conv(), "--shape", "5,3,9,12"), "conv")[2] == "5×4×7×10"


@pytest.mark.parametrize("name", ["lenet", "googlenet", "resnet50", "mobilenet"])
def test_the_arithmetic_agrees_with_the_benchmarks_own_count(tmp_path, name):
    path = tmp_path / "net.prototxt"
    path.write_text(nets.definition(name, train=False))
    counted = sum(entry.multiply_adds for entry in Survey(path).entries)
    assert 2 * counted == nets.flops(name, train=False)


def test_shared_weights_count_once(summary):
    shared = 'param { name: "w" } param { name: "b" }'
    output = summary(IMAGE + conv(param=shared) + conv(top="y", name="twin", param=shared))
    assert re.search(r"Parameters: +112 ", output)


def test_it_goes_on_past_errors_and_reports_them_all(summary):
    output = summary(
        IMAGE
        + conv(settings="kernel_size: 30", name="huge")
        + layer_text("Relu", ["x"], ["x"], name="misspelt")
        + conv("dta", "y", name="lost")
        + conv(top="w", settings="kernel_size: 1 stride_h: 2", name="half")
        + conv(top="z", name="sound"),
        status=1,
    )
    expected = ["leaves nothing", "did you mean 'ReLU'?", "did you mean 'data'?", "stride_w"]
    *errors, unchecked = problems(output)
    assert "went unchecked" in unchecked
    for line, advice in zip(errors, expected, strict=True):
        assert line.startswith("Error: net.prototxt: layer ")
        assert advice in line
    assert (row(output, "huge")[2], row(output, "sound")[2]) == ("?", "2×4×6×6")


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (conv() + conv("x", "y"), "2 layers are called 'conv'"),
        (conv(settings="kernel_size: 9 stride: 2"), "larger than the padded input (8, 8)"),
        (
            layer_text(
                "BatchNorm", ["data"], ["y"], "batch_norm_param { use_global_stats: false }"
            ),
            "depend on the rest of its batch",
        ),
        (
            input_text({"label": (2, 8, 8)})
            + layer_text("Softmax", ["data"], ["p"], name="softmax")
            + layer_text("SoftmaxWithLoss", ["p", "label"], ["loss"]),
            "applies softmax again",
        ),
    ],
)
def test_a_silent_mistake_gets_one_warning(summary, text, warning):
    (line,) = problems(summary(IMAGE + text))
    assert line.startswith("Warning: ")
    assert warning in line


def test_a_batch_too_large_for_the_machine(summary, monkeypatch):
    monkeypatch.setattr(backends.select("reference"), "memory", lambda: Memory(1 << 30, 1 << 30))
    assert not problems(summary(IMAGE + conv(), "--shape", "16,3,1000,1000"))
    assert "use a batch of 16" in summary(IMAGE + conv(), "--shape", "64,3,1000,1000")


def test_missing_fillers_matter_only_without_weights(summary, database, tmp_path):
    database([0, 1, 2] * 8)
    assert not problems(summary(classifier()))
    Net("net.prototxt", pb.TRAIN, device="reference").save_weights(tmp_path / "start.caffemodel")
    assert "no weight_filler, the weights of 'fc'" in summary(classifier(filler=""))
    assert not problems(summary(classifier(filler=""), "start.caffemodel"))
    assert not problems(summary(classifier(filler=""), "--phase", "TEST"))


def test_labels_from_one(summary, database):
    database([1, 2, 3] * 8)
    assert "run from 1 to 3, outside the valid range 0 to 2" in summary(classifier(), status=1)
    ignoring = classifier().replace('top: "loss"', 'top: "loss" loss_param { ignore_label: 3 }')
    assert not problems(summary(ignoring))


def test_data_sorted_by_class(summary, database):
    database(sorted([0, 1, 2] * 16))
    assert "6 of its first 6 batches hold one class" in summary(classifier())


def test_a_record_of_another_size(summary, tmp_path):
    write_database(tmp_path / "db", [*noise(20, 1, 4, 4), noise(1, 4, 5)], [0, 1, 2] * 7)
    (line,) = problems(summary(classifier(), status=1))
    assert "layer 'source'" in line
    assert "4x5" in line


def test_missing_data_is_stood_in_for(summary):
    output = summary(classifier())
    assert "give --shape" in output
    assert row(output, "fc")[2] == "?"
    assert row(summary(classifier(), "--shape", "8,1,4,4"), "fc")[2:4] == ["8×3", "51"]
    assert row(summary(classifier(transform="crop_size: 5")), "source")[2] == "8×3×5×5, 8"


def test_weights_that_are_missing_misshapen_or_not_finite(summary, tmp_path):
    summary(IMAGE + conv())
    net = Net("net.prototxt", pb.TEST, device="reference")
    net.layers[-1].weights[1].data[0] = np.nan
    net.save_weights(tmp_path / "w")
    output = summary(IMAGE + conv() + conv("x", "y", name="new"), "w")
    assert "w has no weights for 'new'" in output
    assert "w holds NaN or infinity" in output
    assert "rename the layer" in summary(IMAGE + conv(settings="kernel_size: 1"), "w", status=1)


def test_the_solver_is_checked_too(summary, database, tmp_path):
    database([0, 1, 2] * 8)
    solver = 'net: "net.prototxt" base_lr: 0.1 test_iter: 2 test_interval: 5 type: "Adam" '
    (tmp_path / "solver").write_text(solver + 'lr_policy: "fixed"')
    output = summary(classifier(), "--solver", "solver")
    assert "Adam's first decay rate" in output
    assert "Set test_iter to 3" in output
    (tmp_path / "solver").write_text(solver + 'lr_policy: "step"')
    assert "needs a stepsize" in summary(classifier(), "--solver", "solver", status=1)


def test_names_cannot_command_the_terminal_and_wide_ones_line_up(summary):
    output = summary(IMAGE + conv(name=r"\033[2J[red]") + conv("x", "y", name="卷积"))
    assert "\x1b" not in output
    plain, wide = (line for line in output.splitlines() if "Convolution" in line)
    assert plain.startswith(r"\x1b[2J[red]")
    assert plain.index("Convolution") == wide.index("Convolution") + len("卷积")


def test_figures_never_fall_into_exponents():
    assert [*map(count_text, (0, 999, 999_600, 1_234_000_000))] == ["0", "999", "1 M", "1.23 G"]
    assert [*map(bytes_text, (4, 1000, 3 << 20))] == ["4 B", "0.977 KiB", "3 MiB"]


def test_public_definitions_of_every_fork_are_surveyed(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ResNet-50-deploy", "MobileNetSSD_deploy", "pspnet50_ADE20K_473"):
        output = run("recaffe", "summary", next(corpus.rglob(f"{name}.prototxt"))).stdout
        assert " ?" not in output
    assert "(TEST)" in run("recaffe", "summary", next(corpus.rglob("*Nano-voc.cfg"))).stdout


def test_a_misspelt_bottom_is_matched_with_tops_that_could_not_be_worked_out(summary):
    text = (
        IMAGE
        + conv(top="inc3a_3r", name="a")
        + conv("inc3a_3r", "b", "kernel_size: 30", "wrong")
        + conv("b", "inc4c_3r", name="c")
        + conv("inc4c_3rr", "d", name="typo")
        + layer_text("Concat", ["inc4c_3r", "dd"], ["e"], name="join")
    )
    shape, typo, beside_unknown, unchecked = problems(summary(text, status=1))
    assert "'wrong'" in shape
    assert "did you mean 'inc4c_3r'?" in typo
    assert "'join' (Concat): no earlier layer of this phase has a top 'dd'" in beside_unknown
    assert unchecked.endswith("went unchecked: 'c', 'join'")


SAME = "kernel_size: 3 pad: 1"
RELU = layer_text("ReLU", ["b"], ["b"], name="relu")


@pytest.mark.parametrize(
    ("branches", "kind", "bottoms", "advice"),
    [
        (
            conv("x", "b", name="odd") + RELU,
            "Eltwise",
            "x b",
            "the stride, pad or kernel_size of 'odd'",
        ),
        (
            conv("x", "b", SAME, "odd").replace("num_output: 4", "num_output: 5") + RELU,
            "Eltwise",
            "x b",
            "the num_output of 'odd' from 5 to 4",
        ),
        (
            conv("x", "a", f"{SAME} stride: 2", "one")
            + conv("x", "b", SAME, "odd")
            + conv("x", "c", "kernel_size: 1 stride: 2", "two"),
            "Concat",
            "a b c",
            "the stride, pad or kernel_size of 'odd'",
        ),
        (layer_text("Flatten", ["x"], ["b"], name="odd"), "Concat", "x b", "them to as many axes"),
    ],
)
def test_a_join_that_does_not_fit_names_what_to_change(summary, branches, kind, bottoms, advice):
    text = IMAGE + conv() + branches + layer_text(kind, bottoms.split(), ["y"], name="join")
    (line,) = problems(summary(text, status=1))
    assert "'odd' gives (2, " in line
    assert line.endswith(f" {advice}")
    assert " or the " not in line
