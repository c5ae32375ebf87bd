"""`recaffe quantize`, and how its file reaches a back end."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe
from recaffe.backends.base import Compiler
from recaffe.backends.reference import ReferenceBackend
from recaffe.convert.quantize.histogram import Histogram
from recaffe.errors import FileError, UsageError
from recaffe.formats.caffe.blobs import write_blob
from recaffe.formats.calibration import Calibration, read_calibration, write_calibration
from recaffe.graph.passes.fold import fold_affine, fold_transposes
from tests.support.commands import run
from tests.support.datasets import noise, write_database
from tests.support.pycaffe import conv, fc, given, in_place, layer

IMAGES, LABELS = noise(6, 3, 4, 4), [0, 1, 2] * 2
WEIGHTS, FOUND = "权重.caffemodel", "权重.caffemodel.calibration"
BODY = (
    conv("conv", "data", 3)
    + in_place("BatchNorm", "norm", "conv")
    + in_place("ReLU", "relu", "conv")
    + fc("fc", "conv")
)
DATA = layer(
    "Data",
    "data",
    "",
    "data label",
    "data_param { source: 'db' batch_size: 2 } transform_param { mean_value: 128 scale: 0.5 }",
)
TRANSFORM = ("--mean_value=128", "--scale=0.5")
INPUTS = (IMAGES - np.float32(128)) / 2


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RECAFFE_DEVICE", "reference")
    Path("deploy").write_text(given("data", 4, 3, 4, 4) + BODY)
    Path("train").write_text(DATA + BODY + layer("SoftmaxWithLoss", "loss", "fc label"))
    write_database(Path("db"), IMAGES, LABELS)
    np.save("inputs.npy", INPUTS)
    Path("images/class").mkdir(parents=True)
    for index, image in enumerate(IMAGES):
        Image.fromarray(image[::-1].transpose(1, 2, 0)).save(f"images/class/{index}.PNG")
    caffe.set_random_seed(1)
    net = caffe.Net("deploy", caffe.TEST)
    for blob in net.params["norm"]:
        blob.data[...] = 1
    net.save(WEIGHTS)


@pytest.fixture
def seen(monkeypatch):
    """The shapes and ranges that a back end with int8 is told of, after the passes that fold."""
    found = []

    class Recorder(Compiler):
        def __init__(self, backend, options):
            self.backend, self.options = backend, options

        def compile(self, function, inputs):
            ranges = self.options.ranges(fold_affine(fold_transposes(function)))
            found.extend((value.shape, ends) for value, ends in ranges.items())
            return self.backend.compile(function, inputs)

    monkeypatch.setattr(ReferenceBackend, "compiler", lambda *arguments: Recorder(*arguments))
    return found


def quantize(model="deploy", *flags, **keywords):
    return run("recaffe", "quantize", model, WEIGHTS, *flags, **keywords)


def assert_ranges_of(inputs):
    """So few values are best left unclipped, or very nearly."""
    net = caffe.Net("deploy", caffe.TEST, weights=WEIGHTS)
    hidden = net.forward_all(["conv"], data=inputs)["conv"]
    assert read_calibration(FOUND).ranges == {
        "conv": pytest.approx((min(inputs.min(), 0), inputs.max()), rel=1e-4),
        "fc": pytest.approx((0, hidden.max()), rel=1e-4),
    }


@pytest.mark.parametrize(
    "words",
    [
        ("train",),
        ("train", "--data=images"),
        ("train", "--data=inputs.npy"),
        ("deploy", "--data=db", *TRANSFORM),
        ("deploy", "--data=db/data.mdb", *TRANSFORM),
        ("deploy", "--data=images", *TRANSFORM),
        ("deploy", "--data=inputs.npy"),
    ],
    ids=" ".join,
)
def test_every_source_gives_the_same_ranges(device, words):
    assert not quantize(*words, "--samples=6").warnings
    assert_ranges_of(INPUTS)


def test_another_database_replaces_the_data_layers():
    write_database(Path("dark"), IMAGES // 2 + 64, LABELS)
    quantize("train", "--data=dark")
    assert_ranges_of((IMAGES // 2 - np.float32(64)) / 2)


def test_examples_are_spread_over_the_set():
    quantize("deploy", "--data=inputs.npy", "--samples=2")
    assert_ranges_of(INPUTS[[0, 3]])


def test_rgb_and_a_mean_image():
    mean = np.float32(noise(1, 3, 4, 4, seed=1))
    write_blob("mean", mean, legacy=True)
    quantize("deploy", "--data=images", "--rgb", "--mean_file=mean")
    assert_ranges_of(IMAGES[:, ::-1] - mean)


def test_untransformed_images_get_a_warning():
    assert "from 0 to 255" in quantize("deploy", "--data=db").warnings


def test_several_inputs_and_a_layer_that_replaces_its_own():
    text = given("a", 1, 3) + given("b", 1, 3) + layer("Eltwise", "sum", "a b")
    Path("two").write_text(text + fc("fc", "sum").replace('top: "fc"', 'top: "sum"'))
    caffe.Net("two", caffe.TEST).save(WEIGHTS)
    np.savez("two.npz", a=[[1, 2, 3], [0, 0, 0]], b=[[1, 1, 1], [-2, 0, 0]])
    quantize("two", "--data=two.npz")
    assert read_calibration(FOUND).ranges == {"fc": (-2, 4)}


def test_a_rare_outlier_is_clipped():
    values = np.abs(np.random.default_rng(0).laplace(size=3_000_000)).astype("f4")
    values[0] = 60
    histogram = Histogram()
    for part in np.array_split(values, 2):
        histogram.add(part)

    def error(high):
        step = high / 255
        return np.mean((np.round(np.minimum(values, high) / step) * step - values) ** 2)

    low, high = histogram.best_range()
    assert low == 0
    assert error(high) < 1.05 * min(map(error, (8, 12, 16, 20, 25, 30, 40))) < error(60) / 2


def test_python_and_the_commands_find_the_file(seen):
    quantize("train")
    ranges = read_calibration(FOUND).ranges

    def expected(batch):
        return [((batch, 3, 4, 4), ranges["conv"]), ((batch, 48), ranges["fc"])]

    assert not seen
    caffe.Net("deploy", caffe.TEST, weights=WEIGHTS, precision="int8").forward()
    run("caffe", "test", "-model=train", "-weights", WEIGHTS, "--precision=int8", "-iterations=1")
    Path(FOUND).rename("moved")
    caffe.Net("deploy", caffe.TEST, precision="int8", calibration="moved").forward()
    assert seen == expected(4) + expected(2) + expected(4)


def test_int8_never_runs_without_its_ranges(seen):
    net = caffe.Net("deploy", caffe.TEST, precision="int8")
    with pytest.raises(FileError, match=r"not found.*recaffe quantize"):
        net.copy_from(WEIGHTS)
    with pytest.raises(UsageError, match="int8 needs ranges"):
        net.forward()
    quantize("train")
    caffe.Net("deploy", caffe.TEST).save(WEIGHTS)
    with pytest.raises(FileError, match="measured with other weights"):
        net.copy_from(WEIGHTS)
    with pytest.raises(UsageError, match="TEST phase alone"):
        caffe.Net("deploy", caffe.TRAIN, precision="int8")
    with pytest.raises(UsageError, match="for the precision int8"):
        caffe.Net("deploy", caffe.TEST, calibration=FOUND)


def test_layers_without_a_range_are_named(seen, caplog):
    write_calibration("part", Calibration({"fc": (0, 1), "other": (0, 1)}, 0))
    caffe.Net("deploy", caffe.TEST, precision="int8", calibration="part").forward()
    assert seen == [((4, 48), (0, 1))]
    assert "no range for conv," in caplog.text
    write_calibration("none", Calibration({"other": (0, 1)}, 0))
    with pytest.raises(FileError, match="no convolution or InnerProduct of this net"):
        caffe.Net("deploy", caffe.TEST, precision="int8", calibration="none")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("deploy",), "give examples with --data"),
        (("deploy", "--data=absent"), "data not found"),
        (("deploy", "--data=deploy"), "not a database, a folder of images"),
        (("deploy", "--data=empty"), "no image in this folder"),
        (("deploy", "--data=grey", "--scale=1"), "takes 3 channel"),
        (("deploy", "--data=flat.npy"), "the input 'data' is (4, 3, 4, 4)"),
        (("deploy", "--data=none.npy"), "equally many examples"),
        (("deploy", "--data=nan.npy"), "'conv' (Convolution): its input holds NaN"),
        (("deploy", "--data=other.npz"), "the arrays data"),
        (("deploy", "--data=db", "--mean_value=1,2"), "given 2 times"),
        (("deploy", "--data=inputs.npy", "--scale=2"), "Leave out --scale"),
        (("train", "--rgb"), "Leave out --rgb"),
        (("train", "--output", WEIGHTS), "would overwrite"),
    ],
    ids=str,
)
def test_mistakes_write_nothing(words, message):
    Path("empty").mkdir()
    write_database(Path("grey"), IMAGES[:, :1])
    for name, array in {"flat": INPUTS[0], "none": INPUTS[:0], "nan": INPUTS * np.nan}.items():
        np.save(name, array)
    np.savez("other", INPUTS)
    assert message in quantize(*words, status=1).stderr
    assert not Path(FOUND).exists()


VERSION_1 = {
    "format": "recaffe calibration",
    "version": 1,
    "weights_crc32": 7,
    "layers": {"卷积": {"low": -1, "high": 2.5}},
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_stays_readable(encoding):
    Path("file").write_text(json.dumps(VERSION_1, ensure_ascii=False), encoding)
    assert read_calibration("file") == ({"卷积": (-1, 2.5)}, 7)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "damaged"),
        ("[" * 100_000, "damaged"),
        ([], "not a calibration"),
        (VERSION_1 | {"version": 2}, "version 2"),
        (VERSION_1 | {"layers": None}, "lacks its layers"),
        *(
            (VERSION_1 | {"layers": {"a": entry}}, "layer 'a' needs")
            for entry in ([0, 1], {"low": 1, "high": 2}, {"low": 0, "high": np.inf}, {"low": "0"})
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_damaged_file_is_named(contents, message):
    Path("file").write_text(contents if isinstance(contents, str) else json.dumps(contents))
    with pytest.raises(FileError, match=f"file: .*{message}"):
        read_calibration("file")
