"""Memory, transfers, the cache of binaries, and what is said when something is missing."""

import functools
import gc
import operator
import os
import subprocess
import sys

import numpy as np
import pytest

import recaffe
from recaffe import backends
from recaffe.backends.base import Options
from recaffe.backends.opencl import programs, transfers
from recaffe.errors import DeviceError
from recaffe.graph.tensor import Function, Graph
from tests.backends.harness import Case
from tests.support.commands import run


def read(backend, view, dtype="float32"):
    array = np.empty(view.shape, dtype)
    backend.download(view, array)
    return array


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )


def add_one(name):
    case = Case()
    case.check(name, case.input((5,)) + 1)


@pytest.mark.parametrize("kind", [transfers.Transfers, transfers.StagedTransfers])
def test_transfers_keep_their_order_and_sources_may_be_changed_at_once(backend, monkeypatch, kind):
    monkeypatch.setattr(transfers, "_CHUNK_BYTES", 1 << 17)
    monkeypatch.setattr(transfers, "_LANDING_BYTES", 1 << 18)
    monkeypatch.setattr(backend, "transfers", kind(backend.queue))
    for size in (0, 7, 20_001, 400_003):
        view, copies = backend.empty((size,)), [backend.empty((size,)) for _ in range(3)]
        source = np.arange(size, dtype=np.float32)
        for copy in copies:
            backend.upload(view, source)
            source += 1
            backend.copy(view, copy)
        early = np.empty(size, np.float64)
        wait = backend.start_download(view, early)
        backend.upload(view, source)
        for number, copy in enumerate(copies):
            np.testing.assert_array_equal(read(backend, copy), np.arange(size) + number)
        wait()
        np.testing.assert_array_equal(early, np.arange(size) + 2)


def test_a_call_reads_a_large_input_where_it_lies(limited, monkeypatch, tmp_path):
    backend, path = limited(shares_memory=True), tmp_path / "net.prototxt"
    path.write_text("""
        layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [1, 1000] } } }
        layer { name: "abs" type: "AbsVal" bottom: "x" top: "x" }""")
    model, uploaded = recaffe.load(path, device=backend.name), []
    upload = backend.upload
    monkeypatch.setattr(backend, "upload", lambda *a: uploaded.append(a[1].size) or upload(*a))
    numbers = np.random.default_rng(0).standard_normal(301_000, np.float32)
    before = numbers.copy()
    # Too few to be worth it; two places within a page; and one that no vector load could take.
    for start, rows in [(0, 2), (0, 300), (36, 300), (1, 300), (0, 2)]:
        x = numbers[start : start + rows * 1000].reshape(rows, 1000)
        np.testing.assert_array_equal(model(x), abs(x))
    assert uploaded == [2000, 300_000, 2000]
    np.testing.assert_array_equal(numbers, before)


def test_inputs_may_start_anywhere(backend):
    whole, values = backend.empty((40,)), np.arange(40, dtype=np.float32)
    backend.upload(whole, values)
    views = [whole.box((3,), (16,)), whole.box((21,), (16,))]
    graph = Graph()
    a, b = graph.input((16,)), graph.input((16,))
    function = Function([a, b], graph.nodes, [a * b], [(b, b + 1)])
    (product,) = backend.compiler(Options()).compile(function, views).run(views)
    np.testing.assert_array_equal(read(backend, product), values[3:19] * values[21:37])
    values[21:37] += 1
    np.testing.assert_array_equal(read(backend, whole), values)


def test_memory_is_counted_and_running_out_is_explained(limited):
    small = limited(memory_bytes=8 << 20)
    held = small.allocate(6 << 20)
    assert small.memory().available == 2 << 20
    with pytest.raises(DeviceError, match="out of memory: 3 MiB more were needed, with 6 of its 8"):
        small.allocate(3 << 20)
    del held
    gc.collect()
    assert small.allocate(7 << 20).nbytes == 7 << 20


def test_values_may_together_exceed_the_largest_buffer(limited):
    small, case = limited(largest_buffer=40_000), Case()
    x = case.input((60, 60))
    stages = [x := x @ case.input((60, 60)) for _ in range(6)]
    case.check(small.name, functools.reduce(operator.matmul, reversed(stages)))
    with pytest.raises(DeviceError, match=r"allows 1 MiB in one buffer, and one blob .* needs 3"):
        limited(largest_buffer=1 << 20).allocate(3 << 20)


def test_a_refusal_by_the_driver_is_explained(limited):
    with pytest.raises(DeviceError, match="out of memory"):
        vast = limited(memory_bytes=1 << 60, largest_buffer=1 << 60)
        vast.upload(vast.empty((1 << 45,)).box((0,), (1,)), np.zeros(1))
        vast.synchronize()


def test_binaries_are_kept_and_damage_is_harmless(limited, monkeypatch, tmp_path):
    monkeypatch.setenv("RECAFFE_CACHE", str(tmp_path))
    build, builds = programs.Programs._build, []
    monkeypatch.setattr(programs.Programs, "_build", lambda *a: builds.append(build(*a)))
    add_one(limited().name)
    add_one(limited().name)
    assert len(builds) == 1
    for path in (tmp_path / "opencl").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    add_one(limited().name)
    assert len(builds) == 2


def test_a_failed_build_shows_the_compilers_words(backend):
    broken = type(backend)("opencl:9", backend.device)
    broken.programs._prologue, broken.programs._prefix = "#error no such luck\n", "broken"
    with pytest.raises(DeviceError, match=r"(?s)could not build.*Update the driver.*no such luck"):
        broken.copy(broken.empty((4,)), broken.empty((4,)))


def test_wrong_requests_are_refused(limited):
    with pytest.raises(DeviceError, match=r"there is no opencl:77; this machine has opencl:0 \("):
        backends.select("opencl:77")
    with pytest.raises(DeviceError, match="float32, fp16 or int8, not bf16"):
        limited(int8_engine="dot").compiler(Options("bf16"))
    with pytest.raises(DeviceError, match="float32 or fp16, not int8"):
        limited(int8_engine=None).compiler(Options("int8"))


OPEN = """
from recaffe import backends
from recaffe.backends.opencl import discovery
discovery._LIBRARY_FOLDERS = ()
backends.select("opencl:0")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the loader is Linux's")
def test_missing_and_unregistered_drivers_are_told_apart(tmp_path):
    nothing = {"OCL_ICD_VENDORS": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
    nothing["OCL_ICD_FILENAMES"] = ""
    assert "No OpenCL driver is installed. Install" in python(OPEN, **nothing).stderr
    (driver := tmp_path / "libigdrcl.so").touch()
    said = python(OPEN, **nothing).stderr
    assert f"The driver {driver} is installed, but is not registered" in said
    assert f"write its path into {tmp_path}/intel.icd" in said


def test_a_missing_pyopencl_is_named():
    said = python("import sys; sys.modules['pyopencl'] = None; import recaffe.backends as b\n"
                  "b.gpu_names(); b.select('opencl:0')").stderr  # fmt: skip
    assert 'pip install "recaffe[opencl]"' in said


def test_device_query_lists_it_and_only_a_gpu_gets_a_number(backend):
    assert not (backend.hardware.is_cpu and backend.name in backends.gpu_names())
    said = "\n".join(run("caffe", "device_query").messages)
    for fact in (backend.name, backend.device.name.strip(), backend.device.global_mem_size, "FP16"):
        assert str(fact) in said


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_is_refused_and_both_exit_cleanly(name):
    done = python(f"""
import os, sys
from recaffe import backends, errors
device = backends.select({name!r})
device.copy(device.empty((1 << 20,)), device.empty((1 << 20,)))
if os.fork():
    sys.exit(os.wait()[1])
try:
    device.synchronize()
except errors.DeviceError as error:
    print(error, flush=True)
os._exit(0)
""")
    assert done.returncode == 0, done.stderr
    assert "was opened before this process forked" in done.stdout
