"""convert_annoset, AnnotatedData and DenseImageData."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from recaffe.errors import DataError, DefinitionError
from recaffe.formats.caffe.prototxt import parse_message
from recaffe.formats.caffe.schema import pb
from recaffe.formats.databases import open_database
from recaffe.formats.datasets.annotations import read_name_sizes
from recaffe.layers.detection.augment import sample_crops
from recaffe.layers.detection.frames import to_pixels
from recaffe.vision.boxes import overlaps
from recaffe.vision.distortion import distort
from recaffe.vision.interpolation import interpolate
from tests.support.commands import run
from tests.support.layers import Case
from tests.support.numbers import assert_close

BOX = (20, 10, 44, 30)
FRACTIONS = [0.25, 0.25, 0.55, 0.75]
DETECTION = ["--anno_type=detection", "--label_map_file=map.prototxt"]


def voc(*objects, size="<size><width>80</width><height>40</height></size>"):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    entries = (
        f"<object><name>{name}</name>{box.format(*BOX)}<difficult>{hard}</difficult></object>"
        for name, hard in objects
    )
    return f"<annotation>{size}{''.join(entries)}</annotation>"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A white box on black, with an annotation."""
    monkeypatch.chdir(tmp_path)
    image = np.zeros((40, 80, 3), np.uint8)
    image[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255
    cv2.imwrite("my photo.png", image)
    Path("map.prototxt").write_text(
        'item { name: "小狗" label: 1 } item { name: "18" label: 2 }', "utf-8"
    )
    Path("a note").write_text(voc(("小狗", 0)), "utf-8")
    Path("list.txt").write_text("my photo.png a note\n")


def convert(*flags, status=0):
    return run("convert_annoset", *flags, "./", "list.txt", "db", status=status)


def test_get_image_size_writes_a_name_size_file():
    run("get_image_size", ".", "list.txt", "sizes.txt")
    assert read_name_sizes("sizes.txt") == [("my photo", (40, 80))]
    Path("ids.txt").write_bytes(b"\xef\xbb\xbfmy photo\t42\r\n")
    run("get_image_size", "--name_id_file=ids.txt", ".", "list.txt", "sizes.txt")
    Path("ids.txt").write_text("other 1\n")
    run("get_image_size", "--name_id_file=ids.txt", ".", "list.txt", "sizes.txt", status=1)
    assert Path("sizes.txt").read_text() == "42 40 80\n"


def layer(transform="", rest="", batch=1, phase=pb.TRAIN):
    text = f"""data_param {{ source: "db" batch_size: {batch} }} transform_param {{ {transform} }}
        annotated_data_param {{ {rest} }}"""
    return Case("AnnotatedData", text, [], 2, phase=phase).build()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_objects_are_grouped_by_class(device, encoding):
    text = '<?xml version="1.0" encoding="utf-8"?>\r\n' + voc(("18", 0), ("小狗", 1), ("18", 0))
    Path("a note").write_bytes(text.encode(encoding))
    convert(*DETECTION)
    images, labels = layer("mean_value: 55 scale: 0.5", batch=2).forward()
    rows = [[2, 0, *FRACTIONS, 0], [2, 1, *FRACTIONS, 0], [1, 0, *FRACTIONS, 1]]
    assert_close(labels, [[[[image, *row] for image in (0, 1) for row in rows]]], 1e-6)
    assert_close(images[1], (cv2.imread("my photo.png").transpose(2, 0, 1) - 55.0) / 2, 0)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("txt", "2 20 10 44 30\r\n\r\n"),
        ("json", json.dumps({"annotation": [{"category_id": 18, "bbox": [20, 10, 24, 20]}]})),
        ("xml", voc((" 18\n", 0), size="<size><width>0</width><height>0</height></size>")),
    ],
)
def test_other_annotations_and_resizing(kind, text):
    Path("a note").write_text(text)
    convert(*DETECTION, f"--label_type={kind}", "--max_dim=40", "--encoded")
    stored = pb.AnnotatedDatum.FromString(open_database("db").value(0)).datum
    assert (stored.encoded, stored.height, stored.width) == (True, 20, 40)
    images, labels = layer().forward()
    assert images.shape == (1, 3, 20, 40)
    assert_close(labels, [[[[0, 2, 0, *FRACTIONS, 0]]]], 1e-6)


def test_without_objects_there_is_a_row_of_minus_ones():
    Path("a note").unlink()
    assert "There is no annotation a note" in convert(*DETECTION).warnings
    assert layer(batch=3).forward()[1].tolist() == [[[[-1] * 8]]]


def test_a_set_for_classification():
    Path("list.txt").write_text("my photo.png 7\n")
    convert()
    assert layer(batch=2).forward()[1].ravel().tolist() == [7, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (voc(("dog", 0)), "a note: the class 'dog' is not in the label map"),
        (voc(("18", 0))[:-5], "a note: it is not XML"),
        (voc(("18", 0)).replace("44", "wide"), "a note: a box must be four numbers"),
    ],
)
def test_a_bad_annotation_stops_the_conversion(text, message):
    Path("a note").write_text(text)
    assert message in convert(*DETECTION, status=1).stderr
    assert not Path("db").exists()


def test_mistaken_databases_and_settings():
    Path("labels.txt").write_text("my photo.png 1\n")
    run("convert_imageset", "./", "labels.txt", "db")
    with pytest.raises(DataError, match=r"record 0 .* Make the database with convert_annoset"):
        layer()
    convert(*DETECTION, "--overwrite")
    with pytest.raises(DataError, match="crop of 50x50 does not fit in 40x80"):
        layer("crop_size: 50")
    with pytest.raises(DefinitionError, match=r"transform_param\.noise_param"):
        layer("noise_param { inverse: true }")


SAMPLER = "batch_sampler { sampler { min_scale: 0.5 min_aspect_ratio: 0.5 max_aspect_ratio: 2 } }"
EXPAND = "expand_param { prob: 0.5 max_expand_ratio: 2 } mirror: true"


@pytest.mark.parametrize(
    "resize",
    [
        "resize_param { height: 100 width: 120 }",
        "resize_param { height: 150 width: 110 resize_mode: FIT_LARGE_SIZE_AND_PAD }",
        "resize_param { height: 100 width: 100 resize_mode: FIT_SMALL_SIZE } crop_h: 90 crop_w: 99",
    ],
)
def test_boxes_follow_the_pixels(resize):
    convert(*DETECTION)
    images, labels = layer(f"{EXPAND} {resize}", SAMPLER, batch=24).forward()
    assert len(np.unique(labels[0, 0, :, 3])) > 10
    for image, *_, left, top, right, bottom, _ in labels[0, 0]:
        white = images[int(image), 0] > 127
        (height, width), (rows, columns) = white.shape, np.nonzero(white)
        if min(right - left, bottom - top) > 0.1:
            seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            # A crop is whole pixels of an image that is then enlarged up to five times.
            assert (
                np.abs(seen - np.array([left, top, right, bottom]) * ([width, height] * 2)).max()
                < 7
            )


def test_padding_and_its_undoing():
    convert(*DETECTION)
    resize = "height: 80 width: 80 resize_mode: FIT_LARGE_SIZE_AND_PAD pad_value: [1, 2, 3]"
    images, labels = layer(f"resize_param {{ {resize} }}").forward()
    assert images[0, :, [19, 20, 59, 60], 0].tolist() == [[1, 2, 3], [0] * 3, [0] * 3, [1, 2, 3]]
    settings = parse_message(resize, "", pb.ResizeParameter())
    assert_close(to_pixels(labels[0, 0, :, 3:7], (40, 80), settings), [BOX], 1e-6)


@pytest.mark.parametrize(
    ("constraint", "kept"),
    [
        ("", True),
        ("emit_constraint { emit_type: CENTER }", False),
        ("emit_constraint { emit_type: MIN_OVERLAP emit_overlap: 0.3 }", True),
        ("emit_constraint { emit_type: MIN_OVERLAP emit_overlap: 0.4 }", False),
    ],
)
def test_a_crop_that_holds_a_third_of_an_object(constraint, kept):
    convert(*DETECTION)
    _, labels = layer(f"crop_h: 40 crop_w: 8 {constraint}", phase=pb.TEST).forward()
    assert labels.ravel().tolist() == ([0, 1, 0, 0, 0.25, 1, 0.75, 0] if kept else [-1] * 8)


def test_a_restored_position_repeats_the_same_batches():
    convert(*DETECTION)
    one = layer(f"{EXPAND} resize_param {{ height: 9 width: 9 }}", SAMPLER, batch=4)
    first = one.forward()
    position, second = one.net.position(), one.forward()
    one.net.seek(position)
    assert all(map(np.array_equal, one.forward(), second))
    assert not np.array_equal(first[0], second[0])


def test_samplers_meet_their_constraint():
    text = """sampler { min_scale: 0.3 min_aspect_ratio: 0.5 max_aspect_ratio: 2 } max_trials: 500
        sample_constraint { min_jaccard_overlap: 0.3 max_jaccard_overlap: 0.5 } max_sample: 20"""
    objects = np.array([FRACTIONS])
    crops = sample_crops(
        parse_message(text, "", pb.BatchSampler()), objects, np.random.default_rng(0)
    )
    assert len(crops) == 20
    assert np.abs(crops - 0.5).max() <= 0.5
    assert np.abs(overlaps(crops, objects) - 0.4).max() <= 0.1


PHOTO = np.random.default_rng(0).integers(256, size=(23, 31, 3), dtype=np.uint8)


@pytest.mark.parametrize("mode", ["LINEAR", "NEAREST", "AREA", "CUBIC", "LANCZOS4"])
@pytest.mark.parametrize("size", [(10, 12), (50, 47), (9, 40)])
def test_resizing_is_opencvs(mode, size):
    expected = cv2.resize(PHOTO, size[::-1], interpolation=getattr(cv2, f"INTER_{mode}"))
    found = interpolate(PHOTO.transpose(2, 0, 1), *size, mode).transpose(1, 2, 0)
    assert np.abs(found - expected.astype(int)).max() <= 1


def test_distortions_are_opencvs():
    def distorted(**settings):
        planes, random = PHOTO.transpose(2, 0, 1), np.random.default_rng(1)
        return distort(planes, pb.DistortionParameter(**settings), random).transpose(1, 2, 0)

    def through_hsv(change):
        hsv = change(cv2.cvtColor(PHOTO, cv2.COLOR_BGR2HSV)).round().clip(0, 255)
        return cv2.cvtColor(hsv.astype(np.uint8), cv2.COLOR_HSV2BGR).astype(int)

    found = distorted(contrast_prob=1, contrast_lower=1.5, contrast_upper=1.5)
    assert np.array_equal(found, cv2.convertScaleAbs(PHOTO, alpha=1.5))
    found = distorted(saturation_prob=1, saturation_lower=0.5, saturation_upper=0.5)
    assert np.abs(found - through_hsv(lambda hsv: hsv * [1, 0.5, 1])).mean() < 1.5
    found = distorted(hue_prob=1, hue_delta=18)
    errors = [
        np.abs(found - through_hsv(lambda hsv, turn=turn: hsv + np.array([turn, 0, 0]))).mean()
        for turn in range(-18, 19)
    ]
    assert min(errors) < 1.5 < errors[18]


def test_dense_labels_move_with_their_images(device):
    cv2.imwrite("labels.png", cv2.imread("my photo.png", 0) // 51)
    Path("list.txt").write_text("my photo.png labels.png\n")
    settings = """dense_image_data_param { source: "list.txt" batch_size: 8 mirror: true
        crop_height: 30 crop_width: 50 } transform_param { scale: 2 }"""
    images, labels = Case("DenseImageData", settings, [], 2).build().forward()
    assert labels.shape == (8, 1, 30, 50)
    assert len(np.unique(labels, axis=0)) > 4
    assert_close(images[:, :1], labels * 102, 0)


def test_a_mean_image_is_cropped_with_the_image(device):
    convert(*DETECTION)
    mean = np.arange(3 * 40 * 80, dtype=np.float32).reshape(3, 40, 80)
    blob = pb.BlobProto(shape={"dim": mean.shape}, data=mean.ravel())
    Path("mean").write_bytes(blob.SerializeToString())
    images, _ = layer('mean_file: "mean" crop_size: 20', phase=pb.TEST).forward()
    expected = cv2.imread("my photo.png").transpose(2, 0, 1) - mean
    assert_close(images[0], expected[:, 10:30, 30:50], 0)


def test_coordinates_may_be_fractions_of_a_fixed_size():
    convert(*DETECTION)
    resize = "height: 20 width: 20 resize_mode: FIT_SMALL_SIZE height_scale: 10 width_scale: 5"
    images, labels = layer(f"resize_param {{ {resize} }}").forward()
    assert images.shape == (1, 3, 20, 40)
    assert_close(labels[0, 0, 0, 3:7], [2, 0.5, 4.4, 1.5], 1e-6)
