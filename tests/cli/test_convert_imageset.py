import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from recaffe.data import datum
from recaffe.formats.databases import open_database
from recaffe.workflows.databases import imageset
from tests.support.commands import command_line, run
from tests.support.datasets import BACKENDS, noise, picture, planes, read_database

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for index in range(6):
        picture(seed=index).save(f"in/{index}.png")
    write_list(*(f"{index}.png {index % 3}" for index in range(6)))
    return tmp_path


def write_list(*lines):
    with open("list.txt", "w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in lines)


def convert(*flags, root="in/", database="db", status=0):
    return run("convert_imageset", root, "list.txt", database, *flags, status=status)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("", 0),
        ("--backend=leveldb", 0),
        ("--gray", 1),
        ("--resize_height=40 --resize_width=19", 1),
        ("--encoded", 0),
        ("--encode_type=png --resize_height=9 --resize_width=9", 1),
    ],
)
def test_same_database_as_caffes_and_caffe_reads_it(oracle, flags, tolerance):
    picture(seed=7).save("in/小 猫.bmp")
    picture(seed=8).save("in/really-png.jpg", "PNG")
    write_list("0.png 3", "absent.png 1", "小 猫.bmp 300", "really-png.jpg -1")
    ours = convert(*flags.split())
    theirs = oracle.tool("convert_imageset", "in/", "list.txt", "real", *flags.split())
    for line in ("A total of 4 images.", "Processed 3 files."):
        assert line in ours.messages
        assert line in theirs.messages
    (keys, images, labels), real = read_database("db"), read_database("real")
    assert (keys, labels) == (real[0], real[2])
    assert np.abs(np.array(images, int) - real[1]).max() <= tolerance
    backend = f"--backend={open_database('db').backend}"
    mean = oracle.tool("compute_image_mean", backend, "db").messages[-1].split()[-1]
    assert float(mean) == pytest.approx(np.array(images)[:, -1].mean(), 1e-4)


def test_a_root_without_its_slash_and_a_missing_parent():
    result = convert(root="in", database="new/folder/db")
    keys, images, labels = read_database("new/folder/db")
    assert (keys[1], labels, result.warnings) == ("00000001_1.png", [0, 1, 2] * 2, "")
    assert (images[5] == planes(picture(seed=5))).all()


def test_unreadable_images_are_skipped_and_summarised(folder):
    (folder / "in/empty.jpg").touch()
    picture().save("in/moving.gif")
    write_list("absent.jpg 0", "", "empty.jpg 1", "moving.gif 0", "1.png 1")
    result = convert()
    assert read_database("db")[0] == ["00000003_1.png"]
    assert "Skipped 3 of 4 images" in result.warnings
    for line in (
        "1: in/absent.jpg: there is no such",
        "3: in/empty.jpg: the image is empty",
        "GIF",
    ):
        assert line in result.stderr
    assert "list.txt:1: in/absent.jpg" in convert("--strict", database="strict", status=1).stderr
    assert "None of the 4 images" in convert(root="out/", database="none", status=1).stderr
    assert sorted(path.name for path in folder.iterdir()) == ["db", "in", "list.txt"]


def test_a_missing_list_creates_nothing(folder):
    (folder / "list.txt").unlink()
    assert "list.txt: list of images not found" in convert(database="new/db", status=1).stderr
    assert [path.name for path in folder.iterdir()] == ["in"]


def test_one_resize_flag_warns():
    assert "needs both" in convert("--resize_width=8").warnings
    assert read_database("db")[1][0].shape == (3, 24, 32)


def test_mixed_sizes_name_the_record():
    picture(10, 12).save("in/4.png")
    message = "list.txt:5: in/4.png is 3x10x12, but 0.png is 3x24x32"
    assert message in convert("--check_size", "--encoded", status=1).stderr
    assert message in convert().warnings
    failure = run("compute_image_mean", "db", status=1).stderr
    assert "record 4 (key '00000004_4.png') is 3x10x12, but the first record is 3x24x32" in failure


def test_a_list_sorted_by_class_warns_unless_shuffled():
    write_list(*(f"{index}.png {index // 3}" for index in range(6)))
    assert "--shuffle" in convert().warnings
    for name in ("first", "second"):
        assert not convert("--shuffle", "--seed=3", database=name).warnings
    keys, _, labels = read_database("first")
    assert keys == read_database("second")[0] != read_database("db")[0]
    assert sorted((key[9:], label) for key, label in zip(keys, labels, strict=True)) == [
        (f"{index}.png", index // 3) for index in range(6)
    ]


def test_encoded_files_are_kept_unless_their_channels_are_wrong(folder):
    picture().save("in/colour.jpg")
    picture().convert("L").save("in/grey.jpg")
    write_list("colour.jpg 0", "grey.jpg 0")
    for index, name, flags in ((0, "colour", []), (1, "grey", ["--gray"])):
        convert("--encode_type=jpg", *flags, database=name)
        kept = datum.parse(open_database(name).value(index)).data
        assert kept == (folder / f"in/{name}.jpg").read_bytes()
        assert {len(image) for image in read_database(name)[1]} == {1 if flags else 3}


@pytest.mark.parametrize("threads", [1, 2], ids=["forked on Linux", "spawned"])
def test_worker_processes_give_the_same_database_and_log(folder, monkeypatch, threads):
    monkeypatch.setattr(threading, "active_count", lambda: threads)
    monkeypatch.setenv("RECAFFE_THREADS", "2")
    Image.fromarray(noise(24, 32).astype(np.uint16)).save("in/deep.png")
    write_list("deep.png 0", *(f"{index % 7}.png {index}" for index in range(300)))
    on_threads = convert()
    monkeypatch.setattr(imageset, "IMAGES_WORTH_PROCESSES", 1)
    assert convert(database="other").messages == on_threads.messages
    assert "deep.png has 16 bits" in on_threads.warnings
    assert list(open_database("other").items()) == list(open_database("db").items())
    assert read_database("db")[2] == [0, *(index for index in range(300) if index % 7 < 6)]


def test_a_very_long_name_fits_in_a_key():
    write_list("./" * 400 + "0.png 1")
    convert()
    assert read_database("db")[2] == [1]


def test_only_a_database_is_overwritten_and_only_when_asked():
    convert()
    write_list("0.png 9")
    assert "pass --overwrite" in convert(status=1).stderr
    assert "is not a database" in convert("--overwrite", database="in", status=1).stderr
    assert len(open_database("db")) == 6
    convert("--overwrite")
    assert read_database("db")[2] == [9]


@posix
@pytest.mark.parametrize("stop", ["SIGKILL", "SIGINT"])
def test_an_interrupted_conversion_leaves_the_earlier_database(folder, monkeypatch, stop):
    monkeypatch.setenv("RECAFFE_THREADS", "2")
    convert()
    write_list(*["0.png 1"] * 50_000)
    command = command_line("convert_imageset", "in/", "list.txt", "db", "--overwrite")
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if "Processed 2000" in line)
        # Ctrl-C reaches the workers too. The pipe closes only when they have all ended.
        (os.killpg if stop == "SIGINT" else os.kill)(process.pid, getattr(signal, stop))
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == (-9 if stop == "SIGKILL" else 130)
    assert read_database("db")[2] == [0, 1, 2] * 2
    assert stop == "SIGKILL" or not list(folder.glob(".*"))


@posix
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_full_disk_leaves_the_earlier_database(folder, backend):
    import resource

    convert()
    Image.fromarray(noise(200, 200, 3)).save("in/large.bmp")
    write_list(*["large.bmp 1"] * 20)
    done = subprocess.run(
        command_line("convert_imageset", "in", "list.txt", "db", "-overwrite", "-backend", backend),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)),
    )
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("db: cannot write the database")
    assert read_database("db")[2] == [0, 1, 2] * 2
    assert not list(folder.glob(".*"))
