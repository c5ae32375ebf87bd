"""What calibration learns besides ranges, and int8 as ONNX."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import recaffe
from recaffe.formats.calibration import read_calibration
from tests.support.commands import run
from tests.support.pycaffe import build, conv, fc, given, in_place, layer, noise, pool

FILES = "net.prototxt", "weights"
DEPTHWISE = """convolution_param { num_output: 32 group: 32 kernel_size: 3 pad: 1
  weight_filler { type: "xavier" } }"""
UP = """convolution_param { num_output: 32 group: 2 kernel_size: 2 stride: 2
  weight_filler { type: "xavier" } }"""


@pytest.fixture
def inputs(workdir):
    """Smooth images with a large mean, for a net one of whose blobs has very unequal channels."""
    net = build(
        workdir,
        given("data", 4, 32, 12, 12),
        conv("a", "data", 32),
        in_place("ReLU", "ra", "a"),
        conv("b", "a", 32),
        in_place("ReLU", "rb", "b"),
        layer("Convolution", "d", "b", None, DEPTHWISE),
        layer("Deconvolution", "u", "d", None, UP),
        pool("p", "u", "pool: AVE global_pooling: true"),
        fc("f", "p", 10),
        device="reference",
    )
    sizes = np.geomspace(1, 40, 32, dtype=np.float32)
    net.params["a"][0].data[...] *= sizes[:, None, None, None]
    net.params["a"][1].data[...] *= sizes
    net.params["b"][0].data[...] /= sizes[:, None, None]
    net.save("weights")
    return noise((16, 32, 4, 4)).repeat(3, 2).repeat(3, 3) + 3


def error(result, x):
    return np.sqrt(np.mean(np.square(result - recaffe.load(*FILES, device="reference")(x))))


def as_onnx(x, **keywords):
    model = recaffe.export_onnx(*FILES, "net.onnx", precision="int8", **keywords)
    options = onnxruntime.SessionOptions()
    # Its own integer kernels saturate on processors without VNNI.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return model, onnxruntime.InferenceSession("net.onnx", options).run(None, {"data": x})[0]


def only_ranges(path):
    """The file as the first release wrote it."""
    record = json.loads(Path(path).read_text())
    record["layers"] = {
        k: {"low": v["low"], "high": v["high"]} for k, v in record["layers"].items()
    }
    Path("plain").write_text(json.dumps(record))
    return "plain"


def test_the_refinements_lessen_the_error_and_plain_ranges_still_load(inputs, monkeypatch):
    # Whether bytes are faster depends on the processor.
    monkeypatch.setattr("recaffe.backends.cpu.compiler.suits_int8", lambda *a: a[-1].op.groups == 1)
    path = recaffe.quantize(*FILES, inputs, float_share=0)
    entries = json.loads(path.read_text())["layers"]
    assert entries["a"]["correlation"] >= 0.6 and "shares" not in entries["a"]
    assert entries["a"]["means"] == pytest.approx(inputs.mean((0, 2, 3)), rel=1e-3)
    assert len(entries["b"]["shares"]) == 32 and entries["u"].keys() == {"low", "high"}
    # Only the convolutions are refined, and the later layers would drown what that gains.
    text = Path(FILES[0]).read_text()
    Path(FILES[0]).write_text(text[: text.rindex("layer", 0, text.index("Deconvolution"))])
    ours, exported = [], []
    for calibration in (path, only_ranges(path)):
        model = recaffe.load(*FILES, device="cpu", precision="int8", calibration=calibration)
        ours.append(error(model(inputs), inputs))
        exported.append(error(as_onnx(inputs, calibration=calibration)[1], inputs))
    assert 0 < ours[0] < ours[1] / 2 and 0 < exported[0] < exported[1] / 2


def test_every_calibrated_layer_is_exported_in_bytes(inputs):
    recaffe.quantize(*FILES, inputs, float_share=0)
    model, result = as_onnx(inputs)
    kinds = [node.op_type for node in model.graph.node]
    assert (kinds.count("QuantizeLinear"), kinds.count("DequantizeLinear")) == (5, 10)
    assert error(result, inputs) < 0.03 * result.std()
    floats = recaffe.export_onnx(*FILES, "float.onnx")
    assert model.ByteSize() < 0.4 * floats.ByteSize()
    with pytest.raises(recaffe.UsageError, match="float32 or int8"):
        recaffe.export_onnx(*FILES, "net.onnx", precision="bf16")


def test_a_small_layer_that_rounds_badly_stays_in_float(inputs, workdir, caplog):
    import caffe

    net = caffe.Net(*FILES, caffe.TEST, device="reference")
    # One huge weight on a dead channel leaves a row's other weights a level or two.
    net.params["u"][0].data[:16, 0] = net.params["u"][1].data[0] = 0
    net.params["f"][0].data[:, 0] = 50
    net.save("weights")
    np.save("x.npy", inputs)
    run("recaffe", "quantize", *FILES, "--data=x.npy")
    entries = json.loads(Path("weights.calibration").read_text())["layers"]
    assert [name for name, entry in entries.items() if "stays_float" in entry] == ["f"]
    spared = error(as_onnx(inputs)[1], inputs)
    assert "has no range" not in caplog.text
    run("recaffe", "quantize", *FILES, "--data=x.npy", "--float_share=0")
    assert spared < error(as_onnx(inputs)[1], inputs) / 2


@pytest.mark.parametrize(
    "damage", [{"shares": [0]}, {"means": ["a"]}, {"correlation": 2}, {"means": 1}]
)
def test_a_damaged_refinement_is_refused(workdir, damage):
    layers = {"c": {"low": 0, "high": 1, **damage}}
    record = {"format": "recaffe calibration", "version": 1, "weights_crc32": 0, "layers": layers}
    Path("file").write_text(json.dumps(record))
    with pytest.raises(recaffe.FileError, match="layer 'c' needs means"):
        read_calibration("file")


def test_equalising_leaves_room_for_channels_that_are_seldom_loud(workdir):
    """Each picture wakes one channel, as a class does, and calibration sees only half of them."""
    build(workdir, given("data", 1, 32, 6, 6), conv("a", "data", 32), device="reference").save(
        "weights"
    )
    x = np.abs(noise((32, 32, 6, 6))) / 20
    x[range(32), range(32), 2, 2] = 10
    recaffe.quantize(*FILES, x[:16], float_share=0)
    seen, unseen = (error(as_onnx(part)[1], part) for part in (x[:16], x[16:]))
    assert 0 < unseen < 1.5 * seen
