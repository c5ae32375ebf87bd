"""`recaffe export`, on trained models and on what it must refuse."""

import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from matplotlib import cbook
from PIL import Image

import recaffe
from recaffe.convert.to_onnx import to_onnx
from recaffe.convert.to_onnx.builder import Builder
from recaffe.graph import functions as fn
from recaffe.layers import layer_types
from tests.convert.nets import TRAINED, load, random_inputs, with_weights
from tests.convert.runtimes import assert_same_outputs, forward, free_axes, resized
from tests.support.commands import run
from tests.support.layers import input_text, layer_text
from tests.support.numbers import assert_close

IMAGE = input_text({"data": (1, 3, 8, 8)})
CONV = layer_text(
    "Convolution", ["data"], ["x"], "convolution_param { num_output: 4 kernel_size: 3 }", "conv"
)
CLASSIFIER = (
    IMAGE
    + CONV
    + layer_text("BatchNorm", ["x"], ["x"], name="norm")
    + layer_text("Scale", ["x"], ["x"], "scale_param { bias_term: true }", "scale")
    + layer_text("ReLU", ["x"], ["x"], name="relu")
    + layer_text("LRN", ["x"], ["x1"], "lrn_param { local_size: 3 }", "lrn")
    + layer_text("Pooling", ["x1"], ["x2"], "pooling_param { pool: AVE kernel_size: 3 }", "pool")
    + layer_text(
        "Pooling", ["x2"], ["x3"], "pooling_param { pool: AVE global_pooling: true }", "all"
    )
    + layer_text("InnerProduct", ["x3"], ["fc"], "inner_product_param { num_output: 5 }", "fc")
    + layer_text("Softmax", ["fc"], ["概率"], name="prob")
)


@pytest.fixture
def export(tmp_path):
    def export(text, *flags, status=0):
        files = [tmp_path / name for name in ("net.prototxt", "net.caffemodel", "net.onnx")]
        files[0].write_text(text, "utf-8")
        with_weights(CLASSIFIER).save_weights(files[1])
        result = run("recaffe", "export", *files, *flags, status=status)
        assert files[2].exists() == (status == 0)
        return result, status or onnx.load(files[2])

    return export


@pytest.mark.parametrize(("definition", "weights"), TRAINED)
def test_both_runtimes_give_our_outputs_for_trained_models(corpus, tmp_path, definition, weights):
    files = corpus / definition, corpus / weights
    run("recaffe", "export", *files, tmp_path / "net.onnx", "--nocheck")  # Compared below.
    model, net = onnx.load(tmp_path / "net.onnx"), load(*files)
    assert free_axes(model.graph.input[0]) == [0]
    inputs = resized(model, random_inputs(net), 2)
    random = np.random.default_rng(1)
    two = {name: random.random(x.shape, np.float32) for name, x in inputs.items()}
    assert_same_outputs(net, model, [resized(model, inputs, 1), two])


def test_an_exported_ssd_finds_the_face_in_a_photograph(corpus):
    files = next(pair for pair in TRAINED if "yufacedetect" in pair[0])
    net = load(*(corpus / name for name in files))
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as photograph:
        pixels = np.float32(photograph.resize((320, 240))).transpose(2, 0, 1)[::-1]
    inputs = {"data": np.stack([pixels, pixels[..., ::-1]])}
    (rows,) = forward(net, inputs)["detection_out"][0]
    assert rows[rows[:, 2] > 0.9, 0].tolist() == [0, 1]
    assert_same_outputs(net, to_onnx(net), [inputs])


def test_a_classifier_is_written_in_the_operators_that_runtimes_know_best(export):
    result, model = export(CLASSIFIER)
    expected = "Conv Relu LRN AveragePool GlobalAveragePool Reshape Gemm Softmax"
    assert Counter(node.op_type for node in model.graph.node) == Counter(expected.split())
    assert "input  data (batch, 3, 8, 8)" in result.stdout
    assert "output 概率 (batch, 5)" in result.stdout
    assert "Relative error against the source" in result.stdout
    assert not result.stderr
    net = with_weights(CLASSIFIER)
    assert_same_outputs(net, model, [random_inputs(net)])


def test_the_shape_and_the_batch_can_be_fixed(export):
    result, model = export(CLASSIFIER, "--shape", "2,3,9,12", "--fixed_batch")
    assert "data (2, 3, 9, 12)" in result.stdout
    data = np.random.default_rng(0).random((2, 3, 9, 12), np.float32)
    assert_same_outputs(with_weights(CLASSIFIER), model, [{"data": data}])


def test_a_net_that_takes_one_batch_size_says_which_layer_fixes_it(export):
    rigid = layer_text(
        "Reshape", ["x"], ["y"], "reshape_param { shape { dim: [1, 144] } }", "rigid"
    )
    result, model = export(IMAGE + CONV + rigid)
    assert "batch size is fixed" in result.warnings
    assert "'rigid'" in result.warnings
    assert not free_axes(model.graph.input[0])


def test_a_custom_layer_exports_even_if_it_uses_the_batch_size(request):
    @recaffe.layer("Ramp")
    def ramp(x):
        rows = x.shape[0]
        steps = fn.positions(x, 0) * (1 / rows)
        return fn.pad(x * steps + rows, (1, 0), (2 * rows + 1, 3)).slice(0, 1, rows + 2)

    request.addfinalizer(lambda: layer_types().pop("Ramp"))
    net = with_weights(input_text({"x": (2, 3)}) + layer_text("Ramp", ["x"], ["y"]))
    model = to_onnx(net)
    assert model.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch + 1"
    assert_same_outputs(net, model, [resized(model, random_inputs(net), n) for n in (1, 6)])


def test_unrelated_inputs_are_counted_apart():
    text = input_text({"data": (2, 3), "rows": (2,)})
    net = with_weights(text + layer_text("BatchReindex", ["data", "rows"], ["y"]))
    inputs = {"data": np.arange(12, dtype="f4").reshape(4, 3), "rows": np.float32([3, 0, 3, 1, 2])}
    assert_same_outputs(net, to_onnx(net), [inputs])


def test_outputs_may_repeat_a_value_or_the_name_of_an_input():
    net = with_weights(
        input_text({"a": (1, 4), "b": (1, 4), "idle": (1, 2)})
        + layer_text("Power", ["a"], ["a"], "power_param { shift: 1 }", "shift")
        + layer_text("Split", ["b"], ["c", "shift/Add"], name="split")
    )
    model = to_onnx(net)
    assert [value.name for value in model.graph.output] == ["a_out", "c", "shift/Add"]
    assert_same_outputs(net, model, [random_inputs(net)])


def test_every_layer_that_cannot_be_exported_is_named(export, tmp_path, monkeypatch):
    (tmp_path / "export_layer.py").write_text(
        "import caffe\nclass Mine(caffe.Layer):\n"
        "    def reshape(self, bottom, top): top[0].reshape(1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    memory = "memory_data_param { batch_size: 1 channels: 3 height: 8 width: 8 }"
    noise = 'dummy_data_param { shape { dim: 2 } data_filler { type: "gaussian" } }'
    python = 'python_param { module: "export_layer" layer: "Mine" }'
    text = (
        layer_text("MemoryData", [], ["data", "label"], memory, "source")
        + layer_text("DummyData", [], ["noise"], noise, "noise")
        + CONV
        + layer_text("Python", ["x"], ["y"], python, "mine")
    )
    result, _ = export(text, status=1)
    assert "'source' (MemoryData) reads data" in result.stderr
    assert "'noise' (DummyData) draws random numbers" in result.stderr
    assert "'mine' (Python) runs Python code" in result.stderr
    assert "'conv'" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "image=1,3,8,8"], "the inputs are 'data'"),
        (["--shape", "1x3x8x8"], "give sizes such as"),
        (["--shape", "1,5,8,8"], "(4, 3, 3, 3) in the file but (4, 5, 3, 3) in the net"),
    ],
)
def test_a_wrong_shape_is_explained(export, flags, message):
    assert message in export(CLASSIFIER, *flags, status=1)[0].stderr


def test_the_weights_are_never_overwritten(export, tmp_path):
    export(CLASSIFIER)
    weights = tmp_path / "net.caffemodel"
    before = weights.read_bytes()
    result = run("recaffe", "export", tmp_path / "net.prototxt", weights, weights, status=1)
    assert "one of the inputs" in result.stderr
    assert weights.read_bytes() == before


def test_ovc_turns_the_file_into_openvinos_own(export, tmp_path):
    export(CLASSIFIER)
    ovc = (
        "import sys; sys.modules['openvino_telemetry'] = None\n"
        "from openvino.tools.ovc.main import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", ovc, "net.onnx", "--compress_to_fp16=False"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(tmp_path / "net.xml", "CPU", settings)
    inputs = {"data": np.random.default_rng(0).random((3, 3, 8, 8), np.float32)}
    assert_close(compiled(inputs)[0], forward(with_weights(CLASSIFIER), inputs)["概率"])


@pytest.mark.parametrize("end", ["", layer_text("ArgMax", ["概率"], ["best"], name="best")])
def test_a_wrong_export_is_traced_to_its_layer(export, monkeypatch, end):
    def node(g, operator, *arguments, write=Builder.node, **attributes):
        return write(g, "Abs" if operator == "Relu" else operator, *arguments, **attributes)

    monkeypatch.setattr(Builder, "node", node)
    result, _ = export(CLASSIFIER + end, status=1)
    assert "The first layer that differs is 'relu' (ReLU)" in result.stderr
    assert "Not checked" in export(CLASSIFIER + end, "--nocheck")[0].stdout
