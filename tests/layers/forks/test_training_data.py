"""The data layers of the segmentation, edge, video and YOLO forks, and resizing at random."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import recaffe
from recaffe.errors import DataError, DefinitionError
from recaffe.formats.caffe.prototxt import parse_net
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from tests.support.datasets import write_values
from tests.support.layers import Case
from tests.support.numbers import assert_close

# Blue is a pixel's column and green its row, so that a crop shows where it came from.
PICTURE = np.uint8([*np.mgrid[:20, :30][::-1], np.full((20, 30), 200)])


def save(path, planes):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(cv2.imencode(".png", np.uint8(planes).transpose(1, 2, 0))[1])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("a b.png", PICTURE)
    save("labels.png", PICTURE[:1] * 8)
    Path("pairs").write_text("a b.png labels.png\n")
    Path("images").write_text("a b.png 7\n")


def batch(kind, settings, transform="", *, tops=2, phase=pb.TRAIN, size=1):
    block = {"VideoData": "video", "BoxData": "", "AnnotatedData": ""}.get(kind, "image")
    text = f"{block}_data_param {{ batch_size: {size} {settings} }}".lstrip("_")
    return Case(kind, f"{text} transform_param {{ {transform} }}", [], tops, phase=phase).build()


def test_image_seg_data_pads_with_the_mean_and_the_ignored_label():
    transform = "crop_height: 12 crop_width: 16 scale_factors: 0.5 mean_value: 100.5 scale: 2"
    one = batch("ImageSegData", 'source: "pairs" label_type: PIXEL', transform, tops=3)
    (image,), ((labels,),), sizes = one.forward()
    small = cv2.resize(PICTURE.transpose(1, 2, 0), (15, 10)).transpose(2, 0, 1)
    assert_close(image, np.pad((small - 100.5) * 2, [(0, 0), (0, 2), (0, 1)]), 0)
    expected = np.pad(PICTURE[0, ::2, ::2] * 8, [(0, 2), (0, 1)], constant_values=255)
    np.testing.assert_array_equal(labels, expected)
    assert sizes.tolist() == [[[[12, 16]]]]
    assert (batch("ImageSegData", 'source: "images"').forward()[1] == 7).all()


@pytest.mark.parametrize("kind", ["ImageSegData", "ImageLabelmapData"])
def test_labels_move_with_their_images(kind):
    settings = 'source: "pairs"' + " label_type: PIXEL" * (kind == "ImageSegData")
    images, labels = batch(kind, settings, "crop_size: 9 mirror: true", size=16).forward()
    greys = images[:, :1] * 8
    np.testing.assert_array_equal(labels, greys if kind == "ImageSegData" else greys > 127)
    assert set(np.diff(images[:, 0, 0]).ravel()) == {-1, 1}
    assert len(set(images[:, 1, 0, 0])) > 3


def test_a_pair_of_two_sizes_is_named():
    save("labels.png", PICTURE[:1, :5])
    with pytest.raises(DataError, match=r"pairs:1: .* 3x20x30 and its labels are 1x5x30"):
        batch("ImageLabelmapData", 'source: "pairs"')


def sizes_seen(transform):
    """The rows and columns of the picture that each of some 8x8 crops spans."""
    images, labels = batch(
        "ImageData", 'source: "images"', f"crop_size: 8 {transform}", size=48
    ).forward()
    assert images.shape == (48, 3, 8, 8)
    assert (labels == 7).all()
    return np.ptp(images[:, 1::-1], axis=(2, 3)) * 8 / 7


def test_intels_shorter_side_is_opencvs_resize():
    transform = """crop_size: 8 mean_value: 5
        random_resize_param { min_size: 10 max_size: 10 resize_param { interp_mode: CUBIC } }"""
    (found,), _ = batch("ImageData", 'source: "images"', transform, phase=pb.TEST).forward()
    small = cv2.resize(PICTURE.transpose(1, 2, 0), (15, 10), interpolation=cv2.INTER_CUBIC)
    assert np.abs(found + 5 - small[1:9, 3:11].transpose(2, 0, 1)).max() <= 1


def test_sizes_and_aspect_ratios_vary_as_asked():
    spans = sizes_seen("random_resize_param { min_size: 8 max_size: 20 }")
    assert spans.min() < 10 < 16 < spans.max()
    assert np.abs(spans[:, 0] - spans[:, 1]).max() < 2.5
    spans = sizes_seen(
        """random_aspect_ratio_param {
            min_area_ratio: 0.2 max_area_ratio: 0.3 aspect_ratio_change: 0.75 }"""
    )
    assert_close(spans.prod(1).mean(), 0.25 * 600, 0.15)
    assert min(spans[:, 0] / spans[:, 1]) < 0.7 < 1.4 < max(spans[:, 0] / spans[:, 1])
    spans = sizes_seen("vertical_stretch_lower: 0.5 vertical_stretch_upper: 2")
    assert set(spans[:, 1]) == {8}
    assert spans[:, 0].min() == 8 < 11 < spans[:, 0].max()


def test_nvcaffe_takes_the_centre_of_a_mean_image():
    mean = pb.BlobProto(shape={"dim": [1, 3, 20, 30]}, data=PICTURE.ravel())
    Path("mean").write_bytes(mean.SerializeToString())
    transform = 'crop_size: 8 mean_file: "mean" mirror: true img_rand_resize_lower: 20'
    assert (
        not batch("ImageData", 'source: "images"', transform, phase=pb.TEST, size=8)
        .forward()[0]
        .any()
    )


def frames(pattern, numbers, channels=3, add=0):
    """Each is filled with its own number. They are PNG inside, to be exact."""
    for number in numbers:
        save(f"clip/{pattern % number}", np.full((channels, 8, 10), number + add))


def test_c3d_takes_evenly_spaced_frames_in_both_its_releases():
    frames("%06d.jpg", range(1, 9))
    Path("clips").write_bytes(b"\xef\xbb\xbfclip/\t2 5\r\n\r\n")
    shared = 'source: "clips" use_image: true new_length: 3 sampling_rate: 2'
    clips, labels = batch("VideoData", shared, "crop_size: 6 mean_value: 1").forward()
    assert (clips.shape, labels.tolist()) == ((1, 3, 3, 6, 6), [5])
    assert clips[0, 0, :, 0, 0].tolist() == [1, 3, 5]
    old = f"""layers {{ name: "d" type: VIDEO_DATA top: "d" top: "l"
        image_data_param {{ {shared} batch_size: 1 crop_size: 6 mean_value: 1 show_data: 0 }} }}"""
    net = Net(parse_net(old), pb.TRAIN)
    net.forward()
    np.testing.assert_array_equal(net.blobs["d"].data, clips)
    Path("clips").write_text("clip 7 5\n")
    with pytest.raises(DataError, match=r"clips:1: clip: .*000009\.jpg"):
        batch("VideoData", shared)


def test_c3d_reads_video_files():
    av = pytest.importorskip("av")
    with av.open("clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", width=16, height=16, pix_fmt="bgr0")
        for number in range(8):
            picture = np.full((16, 16, 3), (number, 50, 90), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="bgr24")))
        container.mux(stream.encode())
    Path("clips").write_text("clip.mkv 0,2\n")
    settings = """source: "clips" new_length: 3 sampling_rate: 2 use_temporal_jitter: true
        use_multiple_label: true num_of_labels: 3"""
    clips, labels = batch("VideoData", settings, size=12).forward()
    assert {tuple(clip[0, :, 0, 0]) for clip in clips} == {(0, 2, 4), (1, 3, 5), (2, 4, 6)}
    assert (clips[0, 1:, 0, 0, 0].tolist(), labels[0].tolist()) == ([50, 90], [1, 0, 1])


def test_tsn_takes_frames_from_each_segment():
    frames("flow_x_%04d.jpg", range(1, 13), 1)
    frames("flow_y_%04d.jpg", range(1, 13), 1, add=100)
    Path("clips").write_text("clip 12 4\n")
    settings = 'source: "clips" num_segments: 2 new_length: 2'
    flows, labels = batch("VideoData", settings, phase=pb.TEST).forward()
    assert flows[0, :, 0, 0].tolist() == [3, 103, 4, 104, 9, 109, 10, 110]
    assert labels.tolist() == [[[[4]]]]
    flows = batch("VideoData", settings, "mirror: true is_flow: true", size=32).forward()[0][
        ..., 0, 0
    ]
    assert set(flows[:, 1]) == set(range(101, 106))
    # Mirrored, a flow to the right is one to the left.
    assert {"same" if x == y - 100 else 355 - x - y for x, y in flows[:, 4:6]} == {"same", 0}


def test_tsn_crops_at_fixed_places_and_several_scales():
    save("clip/image_0001.jpg", PICTURE)
    Path("clips").write_text("clip 1 0\n")
    settings = 'source: "clips" modality: RGB'
    images, _ = batch("VideoData", settings, "crop_size: 8 fix_crop: true", size=48).forward()
    corners = {(0, 0), (20, 0), (0, 12), (20, 12), (10, 6)}
    assert set(map(tuple, images[:, :2, 0, 0])) == corners
    transform = "crop_size: 8 multi_scale: true scale_ratios: [1, 0.5] max_distort: 0"
    images, _ = batch("VideoData", settings, transform, size=16).forward()
    assert set(map(tuple, np.ptp(images[:, :2], axis=(2, 3)))) == {(7, 7), (17, 17)}


def test_ssds_video_layer_points_to_detect():
    with pytest.raises(DefinitionError, match="recaffe detect"):
        batch("VideoData", "video_type: WEBCAM")


def test_box_data_keeps_boxes_on_their_objects():
    picture = np.zeros((3, 40, 60))
    picture[:, 15:25, 24:42] = 255
    save("box.png", picture)
    floats = [3, 0, 0.55, 0.5, 0.3, 0.25]
    record = pb.Datum(data=Path("box.png").read_bytes(), encoded=True, float_data=floats)
    write_values("db", [record.SerializeToString()])
    images, labels = batch("BoxData", 'source: "db"', size=8).forward()
    assert labels.shape == (8, 150)
    assert len(set(labels[:, 3])) > 3
    for image, (label, *box) in zip(images, labels[:, :5], strict=True):
        places = np.argwhere(image[0] > 127)[:, ::-1]
        found = np.r_[places.mean(0) + 0.5, np.ptp(places, axis=0) + 1] / (60, 40, 60, 40)
        assert label == 3
        assert np.abs(np.subtract(found, box)).max() < 0.03


def annotated_database():
    Path("notes").write_text("2 6 5 18 15\n")
    Path("annotated").write_text("a b.png notes\n")
    recaffe.convert_annoset("./", "annotated", "db", anno_type="detection", label_type="txt")


def test_mobilenet_yolo_has_its_own_labels_and_changes_size():
    annotated_database()
    sizes = "".join(f"resize_param {{ height: {n} width: {n} prob: 0.5 }}" for n in (8, 12))
    text = f"""data_param {{ source: "db" batch_size: 2 }} transform_param {{ {sizes} }}
        annotated_data_param {{ yolo_data_type: 1 yolo_data_jitter: 0 }}"""
    one = Case("AnnotatedData", text, [], 2).build()
    batches = [one.forward() for _ in range(80)]
    widths = np.reshape([images.shape[3] for images, _ in batches], (8, 10))
    assert (widths == widths[:, :1]).all()
    assert set(widths[:, 0]) == {8, 12}
    labels = batches[0][1]
    assert labels.shape == (2, 1, 300, 5)
    assert_close(labels[1, 0, :2], [[1, 0.4, 0.5, 0.4, 0.5], [0] * 5], 1e-6)


def test_mobilenet_yolo_jitters_its_crops():
    annotated_database()
    text = 'data_param { source: "db" batch_size: 1 } annotated_data_param { yolo_data_type: 1 }'
    one = Case("AnnotatedData", text, [], 2).build()
    widths = {one.forward()[0].shape[3] for _ in range(20)}
    assert 21 <= min(widths) < 27 < max(widths) == 30
