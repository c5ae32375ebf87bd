"""The commands' work as functions, which take every format and either kind of definition."""

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import caffe
import recaffe
from recaffe.formats.calibration import read_calibration
from tests.support.commands import run
from tests.support.numbers import assert_close
from tests.support.pycaffe import conv, fc, layer, noise

DATA = """layer { name: "d" type: "Data" top: "data" top: "label"
  data_param { source: "db" batch_size: 2 backend: LMDB }
  transform_param { mean_value: 100 scale: 0.01 } }"""
STAGED = 'include { stage: "wide" min_level: 1 }'
CFG = "[net]\nwidth=8\nheight=8\nchannels=3\n[convolutional]\nfilters=2\nsize=1\nactivation=leaky\n"


@pytest.fixture
def project(workdir, capsys):
    """Four photos, their database, a training definition and its weights."""
    (workdir / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"photos/{number}.png")
    (workdir / "list").write_text("".join(f"{n}.png {n % 2}\n" for n in range(4)))
    assert recaffe.convert_imageset("photos", "list", "db") == 4
    layers = conv("c", "data"), fc("f", "c"), fc("g", "c", 5, STAGED)
    loss = layer("SoftmaxWithLoss", "loss", "f label")
    (workdir / "net.prototxt").write_text("".join([DATA, *layers, loss]))
    caffe.Net("net.prototxt", caffe.TEST, level=1, stages=["wide"]).save("weights")
    yield pixels[..., ::-1].transpose(0, 3, 1, 2)
    assert not capsys.readouterr().out


def test_databases(project):
    assert_close(recaffe.compute_image_mean("db"), project.mean(0))
    assert recaffe.convert_imageset("photos", "list", "small", resize_height=2, resize_width=3) == 4
    assert recaffe.compute_image_mean("small").shape == (3, 2, 3)
    recaffe.extract_features("net.prototxt", "weights", [("data", "features")], 2)
    assert_close(recaffe.compute_image_mean("features"), (project.mean(0) - 100) / 100)
    with pytest.raises(recaffe.UsageError, match="encode_type"):
        recaffe.convert_imageset("photos", "list", "other", encode_type="gif")


def test_a_training_definition_is_exported_deployed_and_optimized(project):
    x = noise((3, 3, 8, 8))
    expected = recaffe.load("net.prototxt", "weights")(x)
    recaffe.export_onnx("net.prototxt", "weights", "net.onnx")
    assert_close(onnxruntime.InferenceSession("net.onnx").run(None, {"data": x})[0], expected)
    assert "Softmax" in recaffe.deploy("net.prototxt", "deploy.prototxt")
    done = recaffe.optimize("deploy.prototxt", "weights", "plain")
    assert_close(recaffe.load(done.model, done.weights)(x), expected)


def test_level_and_stages_choose_layers(project):
    staged = recaffe.load("net.prototxt", "weights", level=1, stages=["wide"])
    assert staged.outputs == {"g": (1, 5), "prob": (1, 3)}
    assert list(recaffe.load("net.prototxt", "weights", stages="wide").outputs) == ["prob"]


def test_every_kind_of_data_gives_the_same_ranges(project):
    recaffe.deploy("net.prototxt", "deploy.prototxt", batch=2)
    x = (np.float32(project) - 100) * np.float32(0.01)
    paths = [
        recaffe.quantize("net.prototxt", "weights", samples=4, output="a"),
        recaffe.quantize("deploy.prototxt", "weights", x, output="b"),
        recaffe.quantize("deploy.prototxt", "weights", {"data": x}, output="c"),
        recaffe.quantize("deploy.prototxt", "weights", "photos", mean=100, scale=0.01, output="d"),
    ]
    first, *others = (read_calibration(path).ranges for path in paths)
    assert first.keys() == {"c", "f"} and all(other == first for other in others)
    with pytest.raises(recaffe.UsageError, match="for the precision int8"):
        recaffe.load("net.prototxt", "weights", calibration="a")


def test_classify_takes_a_deploy_definition(project):
    recaffe.deploy("net.prototxt", "deploy.prototxt")
    trained = run("recaffe", "classify", "net.prototxt", "weights", "photos").stdout
    arguments = "recaffe", "classify", "deploy.prototxt", "weights", "photos"
    assert run(*arguments, "--mean_value=100", "--scale=0.01").stdout == trained
    assert "does not say how images are prepared" in run(*arguments, status=1).stderr


def test_darknets_files_go_through_every_command(project, workdir, monkeypatch):
    monkeypatch.setenv("RECAFFE_CACHE", str(workdir / "cache"))
    (workdir / "x.cfg").write_text(CFG)
    header = np.array([0, 2, 0, 0, 0], np.int32).tobytes()
    (workdir / "x.weights").write_bytes(header + noise((8,)).tobytes())
    run("recaffe", "quantize", "x.cfg", "x.weights", "--data=photos")
    low, high = read_calibration("x.weights.calibration").ranges["conv_0"]
    assert low == 0 and 0.9 < high <= 1
    assert "Convolution" in run("recaffe", "deploy", "x.cfg").stdout
    assert recaffe.tune("x.cfg", device="reference") == ["TEST"]
    model = recaffe.load("x.cfg", "x.weights")
    assert_close(model("photos/0.png"), model(project[:1, ::-1] / 255))
