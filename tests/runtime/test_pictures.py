"""A Model takes pictures in every form, and prepares them in its plan."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

import recaffe
from recaffe import DataError, FileError, UsageError, backends
from recaffe.formats.caffe.blobs import write_blob
from tests.support.numbers import assert_close
from tests.support.pycaffe import build, given, layer

MEAN, STD = np.array([10.0, 20, 30]), np.array([2.0, 4, 8])


def photo(seed=0, size=(23, 31)):
    """Blue first."""
    return np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)


def identity(folder, shape=(1, 3, 8, 10), **keywords):
    """A model that returns its own input, and so shows the preparation."""
    build(folder, given("data", *shape), layer("Power", "out", "data"), device="reference")
    return recaffe.load(folder / "net.prototxt", **keywords)


def planar(image):
    return np.float32(image).transpose(2, 0, 1)[None]


def test_every_form_of_a_picture_gives_the_same_input(workdir, device):
    image, model = photo(), identity(workdir, mean=MEAN, std=STD, scale=0.5)
    cv2.imwrite("a.png", image)
    raw = (workdir / "a.png").read_bytes()
    expected = planar((cv2.resize(image, (10, 8)) - MEAN) * 0.5 / STD)

    def forms():
        return ["a.png", workdir / "a.png", raw, io.BytesIO(raw), Image.open("a.png"), image]

    for form in forms():
        assert_close(model(form), expected, 1e-6)
    for form in forms():
        assert_close(model.read_images(form), expected, 1e-6)
    assert_close(model(forms()), expected.repeat(6, 0), 1e-6)
    assert_close(model(np.stack([image] * 2)), expected.repeat(2, 0), 1e-6)


@pytest.mark.parametrize("array_order", ["bgr", "rgb"])
@pytest.mark.parametrize("rgb", [False, True])
def test_channel_orders(workdir, device, rgb, array_order):
    image = photo(size=(8, 10))
    cv2.imwrite("a.png", image)
    model = identity(workdir, rgb=rgb, mean=MEAN, array_order=array_order)
    expected = planar(image[..., :: -1 if rgb else 1] - MEAN)
    array = image[..., :: -1 if array_order == "rgb" else 1]
    for form in ("a.png", array, array[None], [array]):
        assert np.array_equal(model(form), expected)
        assert np.array_equal(model.read_images(form), expected)


@pytest.mark.parametrize("seed", range(12))
def test_resizing_and_cropping_give_opencvs_pixels(workdir, seed):
    random = np.random.default_rng(seed)
    image, side = photo(seed, random.integers(5, 60, 2)), int(random.integers(10, 40))
    tall, wide = (length * side // min(image.shape[:2]) for length in image.shape[:2])
    size = side
    if seed % 2:
        size = tall, wide = side, side + 3
    top, left = (tall - 8) // 2, (wide - 10) // 2
    expected = planar(cv2.resize(image, (wide, tall))[top : top + 8, left : left + 10])
    model = identity(workdir, size=size, crop=(8, 10))
    assert np.array_equal(model(image), expected)
    assert np.array_equal(model(cv2.resize(image, (wide, tall))[None]), expected)


def test_a_letterbox_has_mid_grey_bars(workdir, device):
    image, model = photo(size=(4, 10)), identity(workdir, letterbox=True, mean=1, scale=2)
    expected = np.full((1, 3, 8, 10), 127.5, np.float32)
    expected[:, :, 2:6] = planar(image)
    assert np.array_equal(model(image), (expected - 1) * 2)
    assert np.array_equal(model.read_images(image), (expected - 1) * 2)


def test_a_mean_image_is_cropped_as_the_picture_is(workdir, device):
    image, mean = photo(size=(12, 12)), planar(photo(1, (12, 12)))
    write_blob("mean.binaryproto", mean)
    np.save("mean.npy", mean[0])
    for given_mean in ("mean.binaryproto", "mean.npy", mean[0]):
        model = identity(workdir, size=(12, 12), crop=(8, 10), mean=given_mean)
        assert np.array_equal(model(image), (planar(image) - mean)[:, :, 2:10, 1:11])


def test_a_grey_net_takes_grey_and_colour(workdir):
    model, image = identity(workdir, (1, 1, 8, 10), scale=1), photo(size=(8, 10))
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    assert np.array_equal(model(grey)[0, 0], grey)
    assert np.abs(model(image)[0, 0] - grey).max() <= 1


def test_a_training_definition_prepares_as_its_data_layer_does(workdir, device):
    import caffe

    cv2.imwrite("a.png", photo())
    (workdir / "list.txt").write_text("a.png 0\n")
    (workdir / "net.prototxt").write_text("""
        layer { name: "d" type: "ImageData" top: "data" top: "label"
          image_data_param { source: "list.txt" batch_size: 1 new_height: 14 new_width: 12 }
          transform_param { crop_size: 9 scale: 0.25 mean_value: [1, 2, 3]
                            resize_height: 17 resize_width: 11 } }
        layer { name: "out" type: "Power" bottom: "data" top: "out" }""")
    expected = caffe.Net("net.prototxt", caffe.TEST).forward()["out"]
    assert np.array_equal(recaffe.load("net.prototxt")("a.png"), expected)
    assert np.array_equal(recaffe.load("net.prototxt", scale=0.5)("a.png"), 2 * expected)
    (workdir / "list.txt").unlink()
    assert np.array_equal(recaffe.load("net.prototxt")("a.png"), expected)


def test_only_bytes_travel_to_the_device(workdir, monkeypatch):
    model, sent = identity(workdir, mean=MEAN, rgb=True, device="cpu"), []
    model(photo())
    backend = backends.select("cpu")
    upload = backend.upload
    monkeypatch.setattr(backend, "upload", lambda to, x: (sent.append(x), upload(to, x)))
    model(photo(1))
    assert [(array.dtype, array.size) for array in sent] == [(np.uint8, 3 * 8 * 10)]


def test_bytes_in_the_inputs_own_layout_stay_plain_numbers(workdir):
    model, x = identity(workdir, mean=MEAN), planar(photo()).astype(np.uint8)
    assert np.array_equal(model(x), x) and np.array_equal(model([x[0]]), x)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mean": [1, 2]}, "one for each of 3 channels"),
        ({"std": 0}, "std must be positive"),
        ({"size": 4, "crop": 6}, "does not fit"),
        ({"size": (0, 3)}, "a height and a width"),
        ({"size": 9, "letterbox": True}, "whole picture"),
        ({"array_order": "gbr"}, "'bgr' or 'rgb'"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_a_wrong_setting_is_refused_when_loading(workdir, keywords, message):
    with pytest.raises(UsageError, match=message):
        identity(workdir, **keywords)


def test_a_picture_that_cannot_be_used_is_explained(workdir):
    with pytest.raises(UsageError, match="does not say how images are prepared"):
        identity(workdir)(photo())
    model = identity(workdir, crop=(8, 10))
    with pytest.raises(DataError, match="the image in memory: it is not a JPEG"):
        model(b"text")
    with pytest.raises(FileError, match=r"absent\.jpg"):
        model("absent.jpg")
    with pytest.raises(DataError, match="Use a larger image"):
        model(photo(size=(4, 4)))
    with pytest.raises(UsageError, match="binary mode"):
        model(io.StringIO("text"))
