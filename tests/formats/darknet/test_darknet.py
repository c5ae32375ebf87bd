"""The Darknet reader, against OpenCV 4's."""

import cv2
import numpy as np
import pytest

import caffe
import recaffe
from recaffe import dnn
from recaffe.cli.main import main
from recaffe.errors import DefinitionError, FileError
from recaffe.formats.caffe.prototxt import to_text
from recaffe.formats.darknet import read_darknet, read_darknet_weights
from tests.detection.models import random_weights, write_cfg, write_weights
from tests.support.numbers import assert_close

STEM = "convolutional batch_normalize=1 filters=8 size=3 pad=1 activation=leaky\n"
HEAD = "convolutional filters=16 size=1 activation={}\n"
YOLO = "yolo mask=2,0 anchors=3,4,5,9,12,8 num=3 classes=3 "
MODELS = {
    "v2": f"""{STEM}maxpool size=2 stride=2
        maxpool size=2 stride=1
        route layers=0
        reorg stride=2
        route layers=-1,-3
        {HEAD.format("linear")}region anchors=3,4,5,2 num=2 classes=3 softmax=1 thresh=.2""",
    "v3": f"""{STEM}\
        convolutional batch_normalize=1 filters=8 size=3 stride=2 pad=1 groups=2 activation=relu
        convolutional filters=8 size=1 activation=swish
        shortcut from=-2 activation=leaky
        {HEAD.format("linear")}{YOLO}
        route layers=-3
        upsample stride=2
        route layers=-1,0
        {HEAD.format("linear")}{YOLO}""",
    "v4": f"""{STEM}route layers=-1 groups=2 group_id=1
        convolutional batch_normalize=1 filters=8 size=3 pad=1 activation=mish
        maxpool size=5 stride=1
        dropout probability=.3
        convolutional filters=8 size=1 activation=logistic
        sam from=-2
        avgpool
        scale_channels from=-2
        {HEAD.format("linear")}{YOLO} scale_x_y=1.2 nms_threshold=.3""",
    "scaled v4": f"{STEM}{HEAD.format('logistic')}{YOLO} scale_x_y=2 new_coords=1",
    "uneven shortcuts": f"""{STEM}convolutional filters=5 size=1 activation=linear
        shortcut from=0 activation=linear
        convolutional filters=11 size=1 activation=linear
        shortcut from=0 activation=linear""",
    "pooling": f"""{STEM}maxpool size=3 stride=2
        maxpool size=2 stride=2
        maxpool size=4 stride=1
        maxpool size=4 stride=3
        maxpool size=2 stride=1 padding=0""",
}
# What these add is in how they are read, so one device is enough.
READ_MODELS = {
    "classifier": f"""crop crop_height=15 crop_width=24 noadjust=1
        {STEM}connected output=6 activation=silu
        connected output=4
        softmax
        cost""",
    "OpenCV's defaults": """convolutional filters=4 size=3 size=1
        maxpool
        upsample
        reorg
        softmax""",
}


def assert_same_outputs(cfg, weights, blob):
    ours, theirs = (module.readNetFromDarknet(str(cfg), str(weights)) for module in (dnn, cv2.dnn))
    assert ours.getLayerNames() == theirs.getLayerNames()
    assert ours.getUnconnectedOutLayers().tolist() == theirs.getUnconnectedOutLayers().tolist()
    names = theirs.getUnconnectedOutLayersNames()
    assert ours.getUnconnectedOutLayersNames() == names
    assert ours.getFLOPS(blob.shape) == theirs.getFLOPS(blob.shape)
    for net in (ours, theirs):
        net.setInput(blob)
    for actual, expected in zip(ours.forward(names), theirs.forward(names), strict=True):
        assert expected[..., 5:].any() if "yolo" in names[0] else expected.any()
        assert_close(actual, expected)


@pytest.mark.parametrize("name", MODELS)
def test_generated_models_give_opencvs_names_and_values(device, tmp_path, name):
    cfg = write_cfg(tmp_path / "model.cfg", MODELS[name], 28, 20)
    weights = random_weights(cfg, tmp_path / "w", (0, 1, 0) if name == "v2" else (0, 2, 5))
    blob = np.random.default_rng(0).normal(0, 2, (2, 3, 20, 28)).astype(np.float32)
    # OpenCV cannot run scale_channels on a batch.
    assert_same_outputs(cfg, weights, blob[:1] if name == "v4" else blob)


@pytest.mark.parametrize("name", READ_MODELS)
def test_sections_are_read_as_opencv_reads_them(monkeypatch, tmp_path, name):
    monkeypatch.setenv("RECAFFE_DEVICE", "reference")
    cfg = write_cfg(tmp_path / "model.cfg", READ_MODELS[name], 28, 20)
    blob = np.random.default_rng(0).normal(0, 2, (2, 3, 20, 28)).astype(np.float32)
    assert_same_outputs(cfg, random_weights(cfg, tmp_path / "w", as_opencv=True), blob)


def test_the_trained_model_gives_opencvs_values(device, nano):
    blob = cv2.dnn.blobFromImage(cv2.imread(str(nano.dog)), 1 / 255, (320, 256), swapRB=True)
    assert_same_outputs(*nano.darknet, blob)


@pytest.mark.parametrize("name", ["yolov2", "yolov2-tiny-voc", "yolov3", "yolov3-tiny"])
def test_darknets_own_definitions_have_opencvs_layers(nano, name):
    cfg = str(nano.cfgs / f"{name}.cfg")
    ours, theirs = dnn.readNetFromDarknet(cfg), cv2.dnn.readNetFromDarknet(cfg)
    assert ours.getLayerNames() == theirs.getLayerNames()
    assert ours.getLayerTypes() == theirs.getLayerTypes()
    shapes = ours.getLayersShapes((1, 3, 32, 32))[2]
    counts = [shapes[number][0][0] for number in theirs.getUnconnectedOutLayers()]
    assert counts == ([5] if "v2" in name else [3, 12, 48][: len(counts)])


def test_a_cfg_as_people_save_it_reads_like_a_clean_one(tmp_path):
    clean = write_cfg(tmp_path / "model.cfg", MODELS["v3"])
    expected = read_darknet(clean).definition
    text = (
        clean.read_text().replace("=", " \t= ").replace(",", ", ").replace("\n", " # 注释\r\n\r\n")
    )
    for encoding in ("utf-8-sig", "gbk", "utf-16"):
        clean.write_bytes(("; a remark\r\n" + text).encode(encoding))
        assert read_darknet(clean).definition == expected


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            f"{HEAD.format('linear')}yolo classes=80 num=2 anchors=1,2,3,4",
            "cfg:10: .*3 classes would",
        ),
        ("convolutional filters=many", "cfg:6: .*filters must be a number"),
        ("convolutional size=1.5", "size must be a whole number"),
        ("convolutional xnor=1", "xnor=1 is not supported"),
        ("convolutional activation=plse", "activation=plse is not supported"),
        ("convolutional groups=2", "groups=2 must divide"),
        ("lstm output=3", r"cfg:5: \[lstm\]: this kind of section is not supported"),
        (f"{STEM}route layers=-2", "must name some of the 1 earlier layers"),
        (f"{STEM}yolo num=2 anchors=1,2,3", "needs 4 numbers in anchors"),
        (f"{STEM}yolo mask=1 anchors=1,2", "a mask is from 0 to 0"),
        (
            f"{STEM}maxpool stride=2\nroute layers=0,1",
            "cfg:14: .*joins 32 x 32 x 8 and 16 x 16 x 8",
        ),
        ("convolutional size=33", "cfg:6: .*larger than its input of 32 x 32 x 3"),
        ("crop crop_height=40", "crop_height=40 is more than the 32"),
        ("local size=5 pad=1", "size must be 2 . pad . 1"),
        (f"{STEM}convolutional share_index=0", "the section at line 5 has other weights"),
        (f"{HEAD.format('linear')}{YOLO}\nmaxpool", "its input is a head's result"),
        (f"{HEAD.format('linear')}Gaussian_{YOLO}", r"need 2 . .9 . 3. = 24 channels"),
        ("connected output=9\ndetection coords=4 sqrt=1 side=1", "= 6 values, but has 9"),
        ("convolutional filters", "cfg:6: expected a .section. or its key=value"),
    ],
)
def test_mistakes_in_a_cfg_are_placed_and_named(tmp_path, sections, message):
    with pytest.raises(DefinitionError, match=message):
        read_darknet(write_cfg(tmp_path / "model.cfg", sections))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-3], "1,009 bytes, but .*model.cfg needs 1,012. It is truncated"),
        (lambda data: data[:7], "truncated"),
        (lambda data: data + bytes(40), "It belongs to another .cfg"),
        (lambda data: b"<!DOCTYPE html>" + data, "not a Darknet .weights file"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, change, message):
    cfg = write_cfg(tmp_path / "model.cfg", STEM)
    weights = random_weights(cfg, tmp_path / "model.weights")
    weights.write_bytes(change(weights.read_bytes()))
    with pytest.raises(FileError, match=message):
        read_darknet_weights(weights, read_darknet(cfg))


def test_the_original_darknet_stores_no_biases_for_batchnorm(tmp_path):
    cfg = write_cfg(tmp_path / "model.cfg", "batchnorm", 1, 1)
    weights = write_weights(tmp_path / "model.weights", np.repeat([6, 1, 4], 3))
    model = recaffe.load(cfg, weights, device="reference")
    assert_close(model(np.full((1, 3, 1, 1), 2.0)).ravel(), np.full(3, 3.0))


def test_relu6_is_clipped_as_on_darknets_gpu(tmp_path):
    cfg = write_cfg(tmp_path / "model.cfg", "activation activation=relu6", 1, 1)
    model = recaffe.load(cfg, device="reference")
    assert model(np.reshape([-1.0, 2, 7], (1, 3, 1, 1))).ravel().tolist() == [0, 2, 6]


def test_every_way_to_make_a_net_takes_darknets_files(tmp_path, capsys):
    cfg = write_cfg(tmp_path / "model.cfg", MODELS["uneven shortcuts"], 8, 8)
    weights, saved = random_weights(cfg, tmp_path / "model.weights"), tmp_path / "m.caffemodel"
    x = np.random.default_rng(0).random((1, 3, 8, 8), np.float32)
    peer = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    peer.setInput(x)
    net = caffe.Net(cfg, weights, caffe.TEST)
    assert_close(*net.forward(data=x).values(), peer.forward(), 1e-4)
    net.save(saved)
    for path in (weights, saved):
        assert_close(recaffe.load(cfg, path)(x), peer.forward(), 1e-4)
    assert main("caffe", ["time", "-model", str(cfg), "-iterations", "1"]) == 0
    assert "conv_0" in capsys.readouterr().err

    (tmp_path / "m.prototxt").write_text(to_text(read_darknet(cfg).definition))
    with pytest.raises(FileError, match=r"If it is Darknet's, give its \.cfg"):
        recaffe.load(tmp_path / "m.prototxt", weights)
