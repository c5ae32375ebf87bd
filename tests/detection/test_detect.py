"""`recaffe detect` and `Detector`."""

import json
import struct
import threading

import av
import cv2
import numpy as np
import pytest

import caffe
from benchmarks.detection_models import RFB, YUFACE, detector, opencv_boxes
from recaffe.detection import Detector
from recaffe.detection.footage import Footage, Frame
from recaffe.detection.video import FORMATS
from recaffe.errors import UsageError
from recaffe.vision.boxes import overlaps
from tests.detection.models import colour_finder, scene, write_video
from tests.support.commands import run
from tests.support.layers import input_text, layer_text
from tests.support.numbers import assert_close

BLUE = [192, 96, 256, 128]


@pytest.fixture
def finder(tmp_path):
    return colour_finder(tmp_path)


@pytest.fixture
def picture(tmp_path):
    cv2.imwrite(str(tmp_path / "scene.png"), scene())
    return tmp_path / "scene.png"


def detect(*arguments, status=0):
    result = run("recaffe", "detect", *arguments, status=status)
    return [json.loads(line) for line in result.stdout.splitlines()], result


def boxes_by_label(record):
    return {found["label"]: found["box"] for found in record["detections"]}


@pytest.mark.parametrize("form", ["darknet", "caffe"])
def test_the_nano_model_finds_the_dog_and_the_car(device, nano, form):
    flags = ["--anchors", ", ".join(map(str, nano.anchors))] if form == "caffe" else []
    (record,), _ = detect(*getattr(nano, form), nano.dog, "--names", nano.names, *flags)
    best = record["detections"][:2]
    assert [(found["name"], found["score"] > 0.95) for found in best] == [("dog", 1), ("car", 1)]
    where = np.array([[125, 220, 315, 545], [470, 78, 690, 170]], float)
    assert overlaps(np.array([found["box"] for found in best]), where).diagonal().min() > 0.75


@pytest.mark.parametrize("model", [RFB, YUFACE], ids=lambda model: model.name)
def test_ssd_models_give_the_boxes_of_an_opencv_script(device, corpus, model):
    image = cv2.imread(str(corpus / "BVLC+caffe/examples/images/fish-bike.jpg"))
    found = detector(model, corpus, confidence=0.1)(image)
    expected = opencv_boxes(model, corpus, confidence=0.1)(image)
    assert len(found) > 1
    assert_close(found.boxes, expected[:, :4])
    assert_close(found.scores, expected[:, 4], 1e-3)


@pytest.mark.parametrize("clcaffe", [False, True])
def test_a_yolo_output_layer_is_read_in_either_form(tmp_path, clcaffe):
    settings = "yolo_detection_output_param { num_classes: 1 num_box: 1 biases: [1, 1] }"
    text = input_text({"data": (1, 3, 2, 2)})
    convolution = "num_output: 6 kernel_size: 1 weight_filler { value: 1 } bias_term: false"
    text += layer_text(
        "Convolution", ["data"], ["x"], f"convolution_param {{ {convolution} }}", "x"
    )
    text += layer_text("YoloDetectionOutput", ["x", "data"][: 1 + clcaffe], ["y"], settings)
    (tmp_path / "net.prototxt").write_text(text)
    caffe.Net(str(tmp_path / "net.prototxt"), caffe.TEST).save(str(tmp_path / "weights"))
    find = Detector(tmp_path / "net.prototxt", tmp_path / "weights", names=["it"], mean=9, scale=1)
    found = find(np.uint8([[0, 9], [0, 0]]))
    assert found.boxes.tolist() == [[1, 0, 2, 1]]
    assert find.names[found.labels[0]] == "it"


def test_an_image_gets_json_and_labelled_boxes(device, finder, picture, tmp_path):
    (names := tmp_path / "类.names").write_bytes("红色\r\nblue\r\n\r\n".encode("utf-8-sig"))
    drawn = tmp_path / "new/图.png"
    (record,), result = detect(*finder, picture, "--names", names, "--output", drawn)
    assert {d["name"]: d["box"] for d in record["detections"]} == {
        "红色": [64, 0, 128, 32],
        "blue": BLUE,
    }
    assert "frames a second" in result.stderr
    changed = (cv2.imdecode(np.fromfile(drawn, np.uint8), cv2.IMREAD_COLOR) != scene()).any(-1)
    assert (
        changed[112, 192] and changed[88, 200] and not changed[112, 220] and not changed[64].any()
    )


def test_a_letterbox_is_undone(tmp_path):
    image = np.zeros((128, 256, 3), np.uint8)
    image[64:, 128:192, 2] = 255
    assert Detector(*colour_finder(tmp_path, 1))(image).boxes.tolist() == [[128, 64, 192, 128]]
    assert len(Detector(*colour_finder(tmp_path, 1), letterbox=False)(image)) == 2


def test_an_image_with_nothing_in_it(finder, picture):
    cv2.imwrite(str(picture), np.zeros((5, 7), np.uint8))
    (record,), result = detect(*finder, picture)
    assert (record["width"], record["height"], record["detections"]) == (7, 5, [])
    assert "Nothing scored above --confidence 0.3" in result.warnings


def test_a_folder_goes_on_past_an_unreadable_image(finder, tmp_path):
    (tmp_path / "in/more").mkdir(parents=True)
    for column, name in enumerate(["a.PNG", "more/a.png"]):
        cv2.imwrite(str(tmp_path / "in" / name), scene(column))
    for name in ("b.jpg", "notes.txt", "._a.png"):
        (tmp_path / "in" / name).write_text("not a picture")
    lines = tmp_path / "found.jsonl"
    printed, result = detect(
        *finder, tmp_path / "in", "--output", tmp_path / "out", "--json", lines
    )
    first, broken, last = map(json.loads, lines.read_text().splitlines())
    assert [boxes_by_label(record)[0][0] for record in (first, last)] == [0, 64]
    assert "b.jpg" in broken["error"] and "1 picture(s) could not be read" in result.warnings
    assert not printed and {path.name for path in tmp_path.glob("out/**/a.*")} == {"a.PNG", "a.png"}


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_video_gives_a_line_and_a_drawn_frame_for_each(finder, tmp_path, suffix):
    video = write_video(tmp_path / f"视频{suffix}", [scene(i % 4) for i in range(8)])
    drawn = tmp_path / f"out{suffix}"
    records, _ = detect(*finder, video, "--output", drawn)
    assert [boxes_by_label(record)[0][0] for record in records] == [0, 64, 128, 192] * 2
    assert records[-1]["seconds"] - records[0]["seconds"] == pytest.approx(7 / 29.97, abs=2e-3)
    with av.open(str(drawn)) as container:
        frames = [frame.to_ndarray(format="bgr24") for frame in container.decode(video=0)]
    assert len(frames) == 8 and frames[-1][84:94, 194:220].mean() > 60


def test_a_video_goes_on_past_an_unreadable_frame(finder, tmp_path):
    path = tmp_path / "camera.avi"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mjpeg", 10, width=256, height=128, pix_fmt="yuvj420p")
        for index in range(4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene(index), "bgr24")))
    with av.open(str(path)) as container:
        packet = bytes(list(container.demux())[2])
    path.write_bytes(path.read_bytes().replace(packet, bytes(len(packet))))
    records, result = detect(*finder, path)
    assert ["error" in record for record in records] == [False, False, True, False]
    assert boxes_by_label(records[3])[0][0] == 192 and "frame 2 cannot be read" in result.warnings


def test_a_phones_sideways_video_is_turned_upright(finder, tmp_path):
    path = tmp_path / "phone.mp4"
    write_video(path, [np.rot90(scene())] * 2)
    # The track's matrix, which follows the film's, changed to a quarter turn clockwise.
    upright, turned = (
        struct.pack(">9i", a, b, 0, -b, a, 0, 0, 0, 1 << 30)
        for a, b in ((1 << 16, 0), (0, 1 << 16))
    )
    before, _, after = path.read_bytes().rpartition(upright)
    path.write_bytes(before + turned + after)
    assert boxes_by_label(detect(*finder, path)[0][0]) == {0: [64, 0, 128, 32], 1: BLUE}


def test_a_truncated_video_gives_what_it_has_and_says_so(finder, tmp_path):
    noise = np.random.default_rng(0).integers(0, 99, (12, 65, 63, 3), np.uint8)
    path = write_video(tmp_path / "cut.avi", noise)
    with av.open(str(path)) as container:
        end = list(container.demux())[8].pos
    path.write_bytes(path.read_bytes()[: end - 8])
    records, result = detect(*finder, path)
    assert len(records) == 8 and "gave 8 of the 12 frames" in result.warnings


def test_the_next_frame_is_read_while_the_caller_works(finder, tmp_path):
    second_read = threading.Event()

    def frames():
        yield Frame(tmp_path, 0, scene())
        second_read.set()
        yield from (Frame(tmp_path, number, scene()) for number in range(1, 10**6))

    stream = Detector(*finder).stream(Footage(frames(), None))
    assert next(stream)[0].number == 0 and second_read.wait(60)
    stream.close()
    assert not any(thread.name.startswith("recaffe-frames") for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.mp4", "absent.mp4: input not found"),
        ("broken.jpg", "broken.jpg: it is not a JPEG"),
        ("broken.mp4", "broken.mp4: this is not a readable video"),
        ("empty", "there are no images"),
        ("scene.png --output scene.png", "would be overwritten"),
        ("scene.png --output boxes.txt", "must be named as an image"),
        (". --output boxes", "a folder apart from"),
        ("scene.png --names broken.jpg", "has 1 names, but the model has 2 classes"),
        ("scene.png --confidence 30", "confidence must be from 0 to 1"),
        ("scene.png --mean 1,2", "mean needs one value"),
        ("scene.png --size big", "invalid size"),
        ("scene.png --output boxes.png --font broken.jpg", "not a TrueType"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(finder, picture, monkeypatch, arguments, message):
    monkeypatch.chdir(folder := picture.parent)
    (folder / "empty").mkdir()
    for name in ("broken.jpg", "broken.mp4"):
        (folder / name).write_text("text")
    before = sorted(folder.iterdir())
    _, result = detect(*finder, *arguments.split(), "--json", "found.jsonl", status=1)
    assert message in result.stderr
    assert sorted(folder.iterdir()) == before


def test_models_that_give_no_boxes_are_explained(corpus, nano):
    with pytest.raises(UsageError, match=r"Give anchors: those of the \.cfg"):
        Detector(*nano.caffe)
    with pytest.raises(UsageError, match=r"\[3, 2, 2, 3\] priors a cell, so anchors must be 10"):
        Detector(*RFB.files(corpus), anchors=[10, 16])
    with pytest.raises(UsageError, match="not an SSD or YOLO detector: it gives prob"):
        Detector(corpus / "BVLC+caffe/examples/mnist/lenet.prototxt", "unread")
