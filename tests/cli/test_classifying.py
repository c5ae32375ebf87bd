"""recaffe classify, classification, extract_features, classify.py and detect.py."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import caffe
import recaffe
from caffe import _classify, _detect
from recaffe.cli.main import run_script
from recaffe.data import datum
from recaffe.formats.caffe.blobs import write_blob
from recaffe.formats.databases import open_database
from tests.support.commands import run
from tests.support.datasets import picture
from tests.support.numbers import assert_close
from tests.support.pycaffe import build, conv, fc, given, layer, noise, write

FILES = [f"photos/{name}.png" for name in ("a", "b c", "deep/猫")]
BODY = (
    layer("Power", "s", "data", None, "power_param { scale: 0.01 }"),
    conv("c", "s"),
    fc("f", "c", 6),
)
DATA = 'data_param { source: "db" batch_size: 3 backend: LMDB }'
LISTED = 'image_data_param { source: "list" batch_size: 3 %s }'
RESIZED = "--resize_height=14", "--resize_width=17"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/deep").mkdir(parents=True)
    for seed, file in enumerate(FILES):
        picture(20 + seed, 30 - seed, seed).save(file)
    Path("list").write_text("".join(f"{file} 0\n" for file in FILES), encoding="utf-8")
    Path("labels").write_bytes("zero\r\none\r\ntwo\r\nthree\r\nfour\r\n五\r\n\r\n".encode())


def training(kind, settings, conversion=()):
    """Writes net.prototxt and weights, and returns the TEST phase's data and probabilities."""
    if kind == "Data":
        run("convert_imageset", *conversion, "./", "list", "db")
        if "mean_file" in settings:
            run("compute_image_mean", "db", "mean")
    source = layer(kind, "data", "", "data label", settings)
    net = build(Path(), source, *BODY, layer("SoftmaxWithLoss", "loss", "f label"))
    net.save("weights")
    blobs = net.forward(["data", "f"])
    return blobs["data"], np.exp(blobs["f"]) / np.exp(blobs["f"]).sum(1, keepdims=True)


def classified(*arguments):
    lines = run("recaffe", "classify", "net.prototxt", "weights", "--json", *arguments).stdout
    return [json.loads(line) for line in lines.splitlines()]


@pytest.mark.parametrize(
    ("kind", "settings", "conversion"),
    [
        ("Data", DATA + 'transform_param { mean_file: "mean" crop_size: 9 scale: 0.5 }', RESIZED),
        ("Data", DATA + "transform_param { mean_value: 9 }", ("--gray", *RESIZED)),
        ("Data", DATA + "transform_param { crop_size: 12 mean_value: [1, 20, 90] }", ["--encoded"]),
        (
            "Data",
            DATA + 'transform_param { resize_height: 20 resize_width: 9 mean_file: "mean" }',
            RESIZED,
        ),
        ("ImageData", LISTED % "new_height: 8 new_width: 10 is_color: false", ()),
        ("ImageData", LISTED % "" + "transform_param { crop_size: 15 }", ()),
    ],
    ids=["mean image", "grey", "mixed sizes", "resized twice", "list", "list of mixed sizes"],
)
def test_images_are_prepared_as_the_test_phase_prepares_them(kind, settings, conversion, device):
    data, expected = training(kind, settings, conversion)
    # The device and the host may round a resized pixel differently.
    assert_close(recaffe.load("net.prototxt", "weights").read_images(FILES), data, 1e-2)
    rows = classified("photos", "--top=9", "--batch=2")
    assert [Path(row["file"]).as_posix() for row in rows] == FILES
    for row, scores in zip(rows, expected, strict=True):
        assert [entry["class"] for entry in row["top"]] == list(np.argsort(-scores))
        assert_close([entry["score"] for entry in row["top"]], np.sort(scores)[::-1], 2e-3)


def test_without_the_data_the_size_comes_from_the_mean_or_the_user(device):
    training("Data", DATA + 'transform_param { mean_file: "mean" crop_size: 9 }', RESIZED)
    expected = classified("photos")
    shutil.rmtree("db")
    assert classified("photos") == expected
    path = Path("net.prototxt")
    path.write_text(path.read_text().replace('mean_file: "mean"', "mean_value: [1, 2, 3]"))
    assert "--shape" in run("recaffe", "classify", path, "weights", "photos", status=1).stderr
    assert len(classified("photos", "--shape=3,14,17")) == 3


def test_the_table_names_classes_and_goes_on_past_a_bad_image(device):
    training("ImageData", LISTED % "new_height: 8 new_width: 8")
    Path("photos/._a.png").write_text("a Mac's resource fork")
    Path("photos/notes.txt").write_text("not an image")
    arguments = "recaffe", "classify", "net.prototxt", "weights", "photos", "--labels=labels"
    clean = run(*arguments)
    assert not clean.stderr
    assert re.fullmatch(r"(photos.*\.png +(0\.\d{4} \w+ *){3}\n){3}", clean.stdout)
    Path("photos/0.jpg").write_text("damaged")
    result = run(*arguments, status=1)
    assert result.stdout == clean.stdout
    assert "0.jpg: it is not a JPEG" in result.stderr and "1 of the 4 images" in result.stderr


@pytest.fixture
def deploy():
    build(Path(), given("data", 2, 3, 12, 12), *BODY, layer("Softmax", "prob", "f")).save("weights")
    mean = 100 + 20 * noise((3, 12, 12))
    write_blob("mean", mean, legacy=True)
    np.save("mean.npy", mean)
    return "net.prototxt", "weights"


def test_classification_prints_what_caffes_does(oracle, deploy, device):
    Path("plain").write_text("".join(f"class {index}\n" for index in range(6)))
    ours = run("classification", *deploy, "mean", "plain", "photos").stdout
    theirs = "".join(
        oracle.tool("classification", *deploy, "mean", "plain", f).stdout for f in FILES
    )
    number = r"\d\.\d{4}"
    assert re.sub(number, "", ours) == re.sub(number, "", theirs)
    assert_close(*(np.array(re.findall(number, text), float) for text in (ours, theirs)), 1e-2)


def test_classification_reads_windows_labels_and_explains_mistakes(deploy, device):
    assert "\r" not in run("classification", *deploy, "mean", "labels", FILES[0]).stdout
    write_blob("grey", np.zeros((1, 4, 4)), legacy=True)
    Path("few").write_text("one\n")
    Path("empty").mkdir()
    for *arguments, message in [
        ("grey", "labels", FILES[0], "has 3 channel(s)"),
        ("mean", "few", FILES[0], "names 1 classes, but the net scores 6"),
        ("mean", "labels", "gone.jpg", "gone.jpg: image not found"),
        ("mean", "labels", "empty", "no image in this folder"),
    ]:
        assert message in run("classification", *deploy, *arguments, status=1).stderr


def test_extract_features_writes_what_caffes_does(oracle, device):
    training("Data", DATA, RESIZED)
    run("extract_features", "weights", "net.prototxt", "c,f", "our_c,our_f", 2, "lmdb", "CPU")
    oracle.tool("extract_features", "weights", "net.prototxt", "c,f", "their_c,their_f", 2, "lmdb")
    for name in "cf":
        ours, theirs = (dict(open_database(f"{who}_{name}").items()) for who in ("our", "their"))
        assert list(ours) == list(theirs) and len(ours) == 6
        for key in ours:
            mine, real = datum.parse(ours[key]), datum.parse(theirs[key])
            assert_close(mine.float_data, real.float_data)
            del mine.float_data[:], real.float_data[:]
            assert mine == real


@pytest.mark.parametrize(
    ("blobs", "databases", "message"),
    [("ff", "x", "did you mean 'f'"), ("c,f", "x,x", "of its own"), ("c,f", "x,db", "exists")],
)
def test_extract_features_leaves_nothing_after_a_mistake(blobs, databases, message, device):
    training("Data", DATA, RESIZED)
    arguments = "weights", "net.prototxt", blobs, databases, 1, "lmdb"
    assert message in run("extract_features", *arguments, status=1).stderr
    assert not list(Path().glob("*x*.partial")) and not Path("x").exists()


def script(module, *arguments):
    files = "--model_def=net.prototxt", "--pretrained_model=weights", "--mean_file=mean.npy"
    return run_script("script", module, [*files, *arguments])


def test_classifier_and_detector_agree_with_caffes(oracle, deploy, device):
    def predict(files, images, mean, windows):
        settings = {"mean": mean, "raw_scale": 255, "channel_swap": (2, 1, 0), "input_scale": 0.5}
        classifier = caffe.Classifier(*files, image_dims=(16, 16), **settings)
        # Caffe's own `predict` and `detect_windows` fail on Python 3, so these are their steps.
        crops = caffe.io.oversample([caffe.io.resize_image(i, (16, 16)) for i in images], (12, 12))
        data = np.stack([classifier.transformer.preprocess("data", crop) for crop in crops])
        scores = classifier.forward_all(data=data)["prob"].reshape(-1, 10, 6)
        detector = caffe.Detector(*files, **settings)
        data = [
            detector.transformer.preprocess("data", detector.crop(images[0], w)) for w in windows
        ]
        return scores, detector.forward_all(data=np.stack(data))["prob"]

    images, mean = [caffe.io.load_image(file) for file in FILES], np.load("mean.npy")
    windows = np.array([[0, 0, 20, 30], [3, 5, 11, 25], [2, 2, 9, 9]])
    crops, boxes = oracle.call(predict, deploy, images, mean, windows)
    settings = {"mean": mean, "raw_scale": 255, "channel_swap": (2, 1, 0), "input_scale": 0.5}
    classifier = caffe.Classifier(*deploy, image_dims=(16, 16), **settings)
    assert_close(classifier.predict(images), crops.mean(1), 1e-3)
    assert_close(classifier.predict(images, oversample=False), crops[:, 4], 1e-3)
    found = caffe.Detector(*deploy, **settings).detect_windows([(FILES[0], windows)])
    assert_close([each["prediction"] for each in found], boxes, 1e-3)


def test_a_windows_context_is_the_mean_outside_the_image(deploy):
    detector = caffe.Detector(*deploy, mean=np.array([10.0, 20, 30]), raw_scale=255, context_pad=2)
    crop = detector.crop(np.ones((40, 40, 3), np.float32), np.array([0, 0, 15, 15]))
    assert (crop[2:, 2:] == 1).all()
    assert_close(crop[:2] * 255, np.broadcast_to([10, 20, 30], (2, 12, 3)))


def test_classify_py_takes_a_file_a_folder_or_an_array(deploy, device, capsys):
    keywords = {"mean": np.load("mean.npy"), "raw_scale": 255, "channel_swap": (2, 1, 0)}
    images = [caffe.io.load_image(file) for file in FILES[:2]]
    expected = caffe.Classifier(*deploy, image_dims=(16, 20), **keywords).predict(images)
    np.save("images.npy", images[:1])
    for source, rows in (("photos", 2), (FILES[0], 1), ("images.npy", 1)):
        assert script(_classify, source, "out", "--ext=png", "--images_dim=16,20") == 0
        assert_close(np.load("out.npy"), expected[:rows])
    assert script(_classify, "photos", "out") == 1
    assert "no .jpg file" in capsys.readouterr().err


def test_detect_py_writes_a_table_of_windows(deploy, device, capsys):
    import pandas

    rows = [f"{FILES[2]},5,3,25,11", f"{FILES[0]},0,0,9,9.0"]
    text = "\r\n".join(["filename,xmin,ymin,xmax,ymax", *rows, ""])
    Path("windows.csv").write_bytes(text.encode("utf-8-sig"))
    flags = "--crop_mode=list", "--context_pad=2"
    keywords = {"mean": np.load("mean.npy"), "raw_scale": 255, "channel_swap": (2, 1, 0)}
    detector = caffe.Detector(*deploy, context_pad=2, **keywords)
    expected = detector.detect_windows([(FILES[2], [[3, 5, 11, 25]])])[0]["prediction"]

    assert script(_detect, "windows.csv", "out.csv", *flags) == 0
    with open("out.csv", encoding="utf-8") as file:
        _, first, _ = csv.reader(file)
    assert first[:5] == [FILES[2], "3", "5", "11", "25"]
    assert_close(np.array(first[5:], float), expected)
    for delimiter in ";\t":
        Path("other.csv").write_text(text.replace(",", delimiter), "utf-8", newline="")
        assert script(_detect, "other.csv", "same.csv", *flags) == 0
        assert Path("same.csv").read_bytes() == Path("out.csv").read_bytes()
    assert script(_detect, "windows.csv", "out.h5", *flags) == 0
    assert_close(pandas.read_hdf("out.h5", "df").loc[FILES[2], "prediction"], expected)

    write(Path(), "filename,xmin,ymin,xmax,ymax\n\na.png,1,2,three,4\n", name="windows.csv")
    assert script(_detect, "windows.csv", "out.csv", *flags) == 1
    assert "windows.csv:3:" in capsys.readouterr().err


def test_classification_refuses_a_training_definition_whose_scale_it_would_ignore(device):
    training("Data", DATA + "transform_param { scale: 0.5 }", RESIZED)
    run("compute_image_mean", "db", "mean")
    done = run("classification", "net.prototxt", "weights", "mean", "labels", FILES[0], status=1)
    assert "use `recaffe classify`" in done.stderr and not done.stdout
