import os
import subprocess
import sys

import pytest

from recaffe.errors import DataError, FileError
from recaffe.formats.datasets.lists import ImageList, read_labels

CLEAN = "动物/小猫.jpg 0\n动物/my dog 2.png 11\n"
SAVED = {
    "clean": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.strip().encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined with boms": b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(True)),
    "utf-16": CLEAN.encode("utf-16"),
    "gbk": CLEAN.encode("gbk"),
    "backslashes": CLEAN.replace("/", "\\").encode(),
    "tabs": CLEAN.replace("g 0", "g\t0").replace("g 11", "g\t11").encode(),
    "two spaces": CLEAN.replace("g 0", "g  0").encode(),
    "space after": CLEAN.replace("\n", " \n").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n \n")).encode(),
    "whole floats": CLEAN.replace(" 11", " 1.1e+01").replace(" 0", " 0.0").encode(),
}


def listing(folder, contents):
    (folder / "list.txt").write_bytes(contents)
    return ImageList(folder / "list.txt", str(folder))


@pytest.mark.parametrize("way", SAVED)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, way):
    files = [tmp_path / "动物" / name for name in ("小猫.jpg", "my dog 2.png")]
    files[0].parent.mkdir()
    for file in files:
        file.touch()
    images = listing(tmp_path, SAVED[way])
    assert list(images.labels) == [0, 11]
    assert all(files[i].samefile(images.find(images[i])) for i in range(2))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names files in any bytes")
@pytest.mark.parametrize("name", ["小猫.jpg".encode("gbk"), "café.jpg".encode("cp1252")])
def test_files_named_in_the_lists_own_encoding(tmp_path, name):
    (tmp_path / os.fsdecode(name)).touch()
    images = listing(tmp_path, name + b" 1\n")
    assert os.fsencode(images.find(images[0])).endswith(name)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b.jpg cat", "'cat' is not a whole number"),
        ("b.jpg 1.7", "'1.7' is not a whole number"),
        ("b.jpg 1e999", "not a whole number"),
        ("b.jpg 3000000000", "does not fit"),
        ("b.jpg 1 0 1", "several labels.*HDF5Data"),
        ("b.jpg 1,2", "several labels"),
        ("b.jpg,1", "by a space"),
        ("b.jpg, 1", "by a space"),
    ],
)
def test_a_bad_label_is_refused_with_its_line(tmp_path, line, cause):
    with pytest.raises(DataError, match=rf"list\.txt:3: .*{cause}"):
        listing(tmp_path, f"a.jpg 0\r\n\r\n{line}\r\n".encode())


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere names are always Unicode")
def test_names_are_found_in_an_ascii_locale(tmp_path):
    (tmp_path / "小猫.jpg").touch()
    script = (
        "from recaffe.formats.datasets.lists import *; assert find_file('', '\\u5c0f\\u732b.jpg')"
    )
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("step", [1, -1])
def test_an_accent_may_be_joined_to_its_letter_or_apart(tmp_path, step):
    stored, listed = ["caf\u00e9.jpg", "cafe\u0301.jpg"][::step]
    (tmp_path / stored).touch()
    images = listing(tmp_path, f"{tmp_path / listed} 1".encode())
    assert os.path.samefile(images.find(images[0]), tmp_path / stored)


def test_no_label_is_zero_with_a_warning(tmp_path, caplog):
    images = listing(tmp_path, b"a.jpg 4\n578.jpg\nphoto 12.jpg\n")
    assert [images[i][:2] for i in range(3)] == [("a.jpg", 4), ("578.jpg", 0), ("photo 12.jpg", 0)]
    assert "list.txt:2: no label, on 2 of 3 lines" in caplog.text


def test_an_empty_or_binary_list(tmp_path, caplog):
    for empty in (b"", b"\n\n"):
        with pytest.raises(DataError, match="lists no images"):
            listing(tmp_path, empty)
    with pytest.raises(FileError, match="not text"):
        listing(tmp_path, b"\xff\xd8\xff\xe0\0\x10JFIF\0")
    assert not caplog.messages


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_label_files(tmp_path, encoding):
    (tmp_path / "labels").write_bytes("tabby cat\r\n小狗\r\n\r\nbird\r\n\r\n".encode(encoding))
    assert read_labels(tmp_path / "labels") == ["tabby cat", "小狗", "", "bird"]
