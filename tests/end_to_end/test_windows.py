"""What only Windows can show: its consoles, code pages, scripts and open files.

`make test-windows` runs these under Wine.
"""

import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from recaffe.formats.databases import open_database
from recaffe.workflows.databases import imageset
from tests.support import training as t
from tests.support.commands import command_line, run
from tests.support.datasets import picture

pytestmark = [
    pytest.mark.skipif(sys.platform != "win32", reason="needs Windows"),
    pytest.mark.usefixtures("workdir"),
]

# Joins the console of a process, and presses a key there.
PRESS = """
import ctypes, signal, sys
for number in (signal.SIGINT, signal.SIGBREAK):
    signal.signal(number, lambda *_: None)
kernel = ctypes.windll.kernel32
assert kernel.AttachConsole(int(sys.argv[1]))
assert kernel.GenerateConsoleCtrlEvent(int(sys.argv[2]), 0)
"""


def call(words, **environment):
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.mark.parametrize("key", ["CTRL_C_EVENT", "CTRL_BREAK_EVENT"])
def test_a_key_stops_training_where_it_resumes_exactly(key):
    t.small_project()
    words = t.train_words(max_iter=t.ENDLESS, display=20)
    with t.Job(words, creationflags=subprocess.CREATE_NO_WINDOW) as job:
        job.wait_for("lr = ")
        press = [sys.executable, "-c", PRESS, str(job.process.pid), str(int(getattr(signal, key)))]
        subprocess.run(press, capture_output=True, creationflags=subprocess.DETACHED_PROCESS)
        assert "Optimization stopped early." in job.finish()
    (last,) = t.snapshot_iterations()
    t.train("-snapshot", f"run_iter_{last}.solverstate", max_iter=last + 5, snapshot_prefix="on")
    t.train(max_iter=last + 5, snapshot_prefix="whole")
    t.assert_same_snapshots(f"on_iter_{last + 5}", f"whole_iter_{last + 5}", 0)


@pytest.mark.parametrize(
    ("backend", "form", "ending", "code_page"),
    [("lmdb", "BINARYPROTO", "", "cp1252"), ("leveldb", "HDF5", ".h5", "gbk")],
)
def test_chinese_paths_from_images_to_a_resumed_run(monkeypatch, backend, form, ending, code_page):
    Path("项目/图片").mkdir(parents=True)
    monkeypatch.chdir("项目")
    for index in range(9):
        picture(8, 8, index).save(f"图片/花朵{index}.png")
    Path("列表.txt").write_text("".join(f"花朵{i}.png {i % 3}\n" for i in range(9)), "gbk")
    monkeypatch.setattr(imageset, "IMAGES_WORTH_PROCESSES", 1)
    monkeypatch.setenv("RECAFFE_THREADS", "2")
    for _ in range(2):
        run("convert_imageset", "图片\\", "列表.txt", "数据", "--backend", backend, "--overwrite")
    assert open_database("数据").key(8).decode() == "00000008_花朵8.png"

    t.write_net(t.data("数据"), t.smooth())
    fields = {"snapshot_prefix": "快照/模型", "snapshot_format": form, "snapshot": 5}
    settings = {"PYTHONIOENCODING": code_page, "RECAFFE_CACHE": os.path.abspath("缓存")}
    log = call(t.train_words(**fields), **settings).stderr
    assert "快照/模型_iter_10".encode(code_page, "backslashreplace") in log
    expected = t.snapshot_bytes("快照/模型_iter_10", ending)
    kernels = {path: path.stat().st_mtime_ns for path in Path("缓存/cpu").iterdir()}

    call(t.train_words("-snapshot", f"快照\\模型_iter_5.solverstate{ending}", **fields), **settings)
    assert t.snapshot_bytes("快照/模型_iter_10", ending) == expected
    assert kernels == {path: path.stat().st_mtime_ns for path in Path("缓存/cpu").iterdir()}


def test_every_installed_command_starts():
    scripts = Path(sysconfig.get_path("scripts"))
    for name in ("caffe", "convert_mnist_data.bin"):
        assert call([scripts / f"{name}.exe", "--help"]).stdout.startswith(b"usage:")
    for name in ("classify.py", "detect.py", "draw_net.py", "parse_log.py"):
        assert call([sys.executable, scripts / name, "--help"]).stdout.startswith(b"usage:")


def test_the_demo_leaves_nothing_in_the_temporary_folder():
    """Windows cannot delete a database that is still mapped."""
    Path("temporary").mkdir()
    output = call(command_line("demo"), TMP=os.path.abspath("temporary"), TEMP="", TMPDIR="").stdout
    assert float(output.splitlines()[-1].split()[2]) > 0.75
    assert not list(Path("temporary").iterdir())
