"""The video and lung-nodule examples, run as the manual says."""

import importlib
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk

from recaffe.errors import RecaffeError
from tests.detection.models import colour_finder, scene, write_video
from tests.support.references import CHECKOUT

LUNG = CHECKOUT / "examples/lung_nodules"


def start(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-B", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def lung(monkeypatch):
    """The example's modules, whose plain names must not outlive the test."""
    monkeypatch.syspath_prepend(LUNG)
    names = [path.stem for path in LUNG.glob("*.py")]
    yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


def test_the_video_example_says_what_comes_and_goes(tmp_path):
    video = write_video(tmp_path / "clip.mp4", [scene() * 0, scene(), scene(), scene() * 0])
    (names := tmp_path / "names").write_text("red\nblue\n")
    script, stills = CHECKOUT / "examples/detect_video.py", tmp_path / "stills"
    assert start(script, *colour_finder(tmp_path), names, video, stills).splitlines() == [
        "frame 1: red appears",
        "frame 1: blue appears",
        "frame 3: red is gone",
        "frame 3: blue is gone",
    ]
    assert [path.name for path in stills.iterdir()] == ["000001.jpg"]


def test_nodules_are_found_in_unseen_generated_volumes(tmp_path):
    data, trained, found = tmp_path / "data", tmp_path / "trained", tmp_path / "found.csv"
    start(LUNG / "generate.py", data)
    start(LUNG / "train.py", data / "train", data / "annotations.csv", trained)
    start(LUNG / "detect.py", trained, data / "test", found)
    report = start(LUNG / "froc.py", data / "test", data / "annotations.csv", found)
    assert int(report.split()[0]) > 30
    assert float(re.search(r"FROC (.*)", report)[1]) > 0.7


@pytest.mark.parametrize("suffix", [".mhd", ".nii.gz"])
def test_a_point_of_the_world_is_found_again_after_resampling(lung, tmp_path, suffix):
    units = np.full((9, 20, 30), -1000, np.int16)
    units[3, 5, 7:10] = 500, 600, 500
    image = sitk.GetImageFromArray(units)
    image.SetSpacing((0.5, 1, 2.5))
    image.SetOrigin((10.5, -20, 100.5))
    image.SetDirection((0, -1, 0, -1, 0, 0, 0, 0, 1))
    sitk.WriteImage(image, tmp_path / f"1.2.3{suffix}")
    scan = lung.scans.read_scan(lung.scans.find_scans(tmp_path)["1.2.3"])
    brightest = np.array([[*np.unravel_index(scan.voxels.argmax(), scan.voxels.shape), 6]])
    assert scan.voxels.shape[::2] == (21, 20)
    np.testing.assert_allclose(scan.to_world(brightest), [[5.5, -24, 108, 6]], atol=0.51)
    np.testing.assert_allclose(scan.to_voxels(scan.to_world(brightest)), brightest)


def test_annotations_are_read_as_spreadsheets_save_them(lung, tmp_path):
    text = 'seriesuid,coordX,coordY,coordZ,diameter_mm\r\n\r\n"甲", 1,2,-3,4.5\r\n甲,5,6,7,8\r\n'
    (path := tmp_path / "a.csv").write_bytes(text.encode("utf-8-sig"))
    assert lung.scans.read_table(path)["甲"].tolist() == [[1, 2, -3, 4.5], [5, 6, 7, 8]]
    path.write_bytes((text + "b,1,2\n").encode())
    with pytest.raises(RecaffeError, match=r"a\.csv:5: expected a series and four numbers"):
        lung.scans.read_table(path)


def test_crops_targets_point_at_their_nodule(lung):
    voxels, random = np.zeros((30, 40, 50), np.uint8), np.random.default_rng(0)
    voxels[11, 20, 33] = 255
    checked = 0
    for _ in range(30):
        crop, labels, targets, _ = lung.train.random_crop(
            [(voxels, np.array([[11, 20, 33, 13.0]]))], 32, random
        )
        rows = lung.model.decode(labels, targets, 0.5)
        if crop.max() > 0:
            where = np.unravel_index(crop.argmax(), crop.shape)[1:]
            np.testing.assert_allclose(rows[:, :4], [[*where, 13]] * max(len(rows), 1), atol=1e-4)
            checked += 1
    assert checked > 15


def test_tiles_see_every_place_once(lung):
    def predict(data):
        cells = data.reshape(8, 4, 8, 4, 8, 4).max((1, 3, 5))
        logits = np.stack([cells * 9, cells - 9, cells - 9])[None]
        return {"logits": logits, "offsets": np.zeros((1, 12, 8, 8, 8))}

    voxels, places = np.zeros((20, 50, 33), np.uint8), [(0, 0, 0), (15, 16, 17), (19, 49, 32)]
    voxels[tuple(np.transpose(places))] = 255
    found = lung.detect.scan_tiles(predict, voxels, 32, 8)
    assert sorted(found[:, :3].tolist()) == (np.array(places) // 4 * 4 + 1.5).tolist()


def test_froc_worked_by_hand(lung):
    nodules = np.array([[0, 0, 0, 10], [50, 0, 0, 10], [100, 0, 0, 10], [150, 0, 0, 10]])
    hits = [[4, 0, 0, 0.9], [0, 1, 0, 0.85], [50, 0, 0, 0.6], [100, 0, 0, 0.4]]
    alarms = [[156, 0, 0, 0.7], [0, 90, 0, 0.5], [0, 70, 0, 0.4]]
    excused, none = [[0, 0, 204, 1]], np.empty((0, 4))
    scan = np.array(hits + alarms + excused), nodules, np.array([[0, 0, 200, -1]])
    shares = lung.froc.sensitivities([scan, (none, none, none)])
    assert shares.tolist() == [0.25, 0.25, 0.5, 0.5, 0.75, 0.75, 0.75]
