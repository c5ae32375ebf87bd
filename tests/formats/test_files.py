import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from recaffe.errors import FileError
from recaffe.formats.atomic import atomic_directory, atomic_file
from recaffe.formats.files import locate, read_bytes, read_text


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def test_reading_names_the_file_and_the_cause():
    with pytest.raises(FileError, match=r"mean\.bin: mean file not found in the working dir"):
        read_bytes("mean.bin", "mean file")
    with pytest.raises(FileError, match="it is a folder"):
        read_bytes(".", "mean file")
    with pytest.raises(FileError, match="control character"):
        read_bytes("a\0b", "mean file")


def test_the_working_directory_comes_first(caplog):
    make("list.txt"), make("model/list.txt")
    assert locate("list.txt", make("model/net.prototxt"), "list") == Path("list.txt")
    assert not caplog.records


@pytest.mark.parametrize("beside", ["top/examples/mnist", "top/examples/mnist/net.prototxt"])
@pytest.mark.parametrize("written", ["list.txt", "./list.txt", "examples/mnist/list.txt"])
def test_then_the_definitions_folder_with_a_notice(beside, written, caplog):
    expected = make("top/examples/mnist/list.txt")
    assert locate(written, Path(beside), "list") == expected
    assert str(expected) in caplog.text


def test_a_file_of_the_same_name_from_another_folder_is_not_taken():
    make("model/list.txt")
    with pytest.raises(FileError, match="or in model"):
        locate("test/list.txt", Path("model/net.prototxt"), "list")


@pytest.mark.skipif(os.name == "nt", reason="such paths work on Windows")
@pytest.mark.parametrize("path", ["data\\mean", "D:/data/mean", "data\train"])
def test_windows_paths_are_diagnosed(path):
    with pytest.raises(FileError, match=r"Windows path.*forward slashes"):
        locate(path, None, "mean file")


@pytest.mark.parametrize(
    ("encoding", "taken"),
    [("utf-8", None), ("utf-8-sig", None), ("utf-16", None), ("latin-1", "gb18030")],
)
def test_a_guessed_encoding_is_named(caplog, encoding, taken):
    Path("names").write_text("Löwe", encoding)
    text = read_text("names", "label file")
    if taken:
        assert f"reading it as {taken}" in caplog.text and "Save it as UTF-8" in caplog.text
    else:
        assert text == "Löwe" and not caplog.text


def test_a_file_appears_only_when_whole():
    with atomic_file("new/folder/a") as temporary:
        temporary.write_text("one")
        assert not Path("new/folder/a").exists()
    assert {p.name: p.read_text() for p in Path("new/folder").iterdir()} == {"a": "one"}


@pytest.mark.parametrize(
    ("failure", "seen"),
    [(OSError(errno.ENOSPC, "full"), FileError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_earlier_output_alone(failure, seen):
    make("a", "old"), make("db/data", "old")
    with pytest.raises(seen), atomic_file("a") as temporary:
        temporary.write_text("half")
        raise failure
    with pytest.raises(seen), atomic_directory("db", overwrite=True) as temporary:
        make(temporary / "data", "half")
        raise failure
    assert sorted(os.listdir()) == ["a", "db"]
    assert Path("a").read_text() == Path("db/data").read_text() == "old"


def test_a_folder_is_replaced_only_on_request():
    make("db/old")
    with pytest.raises(FileError, match="already exists"), atomic_directory("db"):
        pass
    with pytest.raises(FileError, match="working directory"), atomic_directory(".", True):
        pass
    with atomic_directory("db/", overwrite=True) as temporary:
        make(temporary / "new")
    assert (os.listdir(), os.listdir("db")) == (["db"], ["new"])


def test_a_file_in_the_way_is_named():
    make("a")
    with pytest.raises(FileError, match="is a file, not a folder"), atomic_file("a/b"):
        pass


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX limits")
def test_a_snapshot_beyond_the_disk_keeps_the_last_one():
    script = """if True:
        import resource, numpy
        from recaffe.errors import FileError
        from recaffe.formats.caffe.solver_state import SolverState, write_solver_state
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        for hdf5 in False, True:
            try:
                write_solver_state("state", SolverState(1, "", 0, [numpy.ones(99_999)]), hdf5)
            except FileError as error:
                print(error)
    """
    make("state", "old")
    done = subprocess.run([sys.executable, "-Bc", script], capture_output=True, text=True)
    assert done.stdout.count("Free some space") == 2, done.stderr
    assert (os.listdir(), Path("state").read_text()) == (["state"], "old")
