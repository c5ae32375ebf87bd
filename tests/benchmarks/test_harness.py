import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks.bench import CAFFE, RECAFFE, Bench, Contender
from benchmarks.engines.pycaffe import pyramid_sizes
from benchmarks.files import Files, Job
from benchmarks.processes import EngineError, Worker, alternate, run
from benchmarks.report import Table
from benchmarks.steps import speedups
from tests.support import references

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

STAND_IN = """
import os

def make(results, journal=os.devnull):
    def step():
        print("noise on standard output")
        with open(journal, "a") as file:
            print(os.getpid(), file=file)
        return [float(results.pop(0))]
    return step
"""


@pytest.fixture
def bench(tmp_path):
    return Bench(Files(tmp_path), threads=1)


@pytest.fixture
def stand_in(bench, tmp_path):
    """Starts a worker whose calls return `results` in turn, and which then crashes."""
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    host = bench.host(RECAFFE)
    host.environment["PYTHONPATH"] = str(tmp_path)
    return lambda *results, **more: Worker(host, "stand_in:make", {"results": results, **more})


def test_workers_take_turns_in_both_orders(stand_in, tmp_path):
    journal = tmp_path / "journal"
    with stand_in(1, 1, 1, journal=journal) as a, stand_in(1, 1, 1, journal=journal) as b:
        assert alternate([a, b], rounds=2, seconds=0) == {}
    first, second, *turns = journal.read_text().split()
    assert turns == [first, second, second, first]


@linux_only
def test_an_idle_worker_is_stopped_and_then_leaves_nothing(stand_in, tmp_path):
    with stand_in(1, journal=tmp_path / "journal"):
        pid = int((tmp_path / "journal").read_text())
        assert os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT).si_code == os.CLD_STOPPED
    assert not Path(f"/proc/{pid}").exists()


@linux_only
def test_peak_memory_is_the_childs_own(bench, stand_in):
    ballast = np.ones(100_000_000, np.uint8)
    with stand_in(1) as worker:
        assert 0 < worker.peak_bytes < ballast.nbytes
    script = "import time; b'x' * 100_000_000; time.sleep(0.3)"
    assert run(bench.host(RECAFFE), sys.executable, "-c", script).peak_bytes > ballast.nbytes


@pytest.mark.parametrize(
    ("results", "cause"),
    [
        ((), "IndexError"),
        ((1,), "IndexError"),
        ((1.01, 1), "off BVLC Caffe's by 0.01"),
        (("nan", 1), "off BVLC Caffe's by inf"),
        ((1, "inf"), "not finite"),
    ],
)
def test_a_crash_or_a_wrong_result_gets_no_time(bench, stand_in, results, cause):
    def start(contender):
        return stand_in(*results) if contender == RECAFFE else stand_in(1, 1)

    best = bench.race("job", [RECAFFE, CAFFE], start, rounds=1, seconds=0, compare=True)
    assert list(best) == ["BVLC Caffe"]
    (failure,) = bench.failures
    assert cause in failure


def test_a_failed_command_shows_its_last_words(bench):
    with pytest.raises(EngineError, match="exit status 1\nno such net"):
        run(bench.host(RECAFFE), sys.executable, "-c", "raise SystemExit('no such net')")


def test_environments(bench, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    assert "OPENBLAS_CORETYPE" not in bench.host(CAFFE).environment
    plain, tuned = (bench.host(Contender("recaffe", tuned=t)).environment for t in (False, True))
    assert plain["RECAFFE_CACHE"] != tuned["RECAFFE_CACHE"]


def test_int8_is_calibrated_and_tuned_before_it_starts(bench, monkeypatch):
    commands = []
    monkeypatch.setattr("benchmarks.bench.run", lambda host, *words: commands.append(words))
    monkeypatch.setattr("benchmarks.bench.Worker", lambda host, factory, keywords: keywords)
    given = bench.start(Contender("recaffe", "int8", tuned=True), Job("lenet", train=False))
    quantize, tune = commands
    assert quantize[:5] == ("recaffe", "quantize", given["model"], given["weights"], "--data")
    assert quantize[6:] == ("--output", given["calibration"])
    assert not np.array_equal(np.load(quantize[5])[:1], np.load(given["data"]))
    assert tune[:4] == ("recaffe", "tune", given["model"], "--precision=int8")


def test_no_size_of_the_pyramid_comes_twice():
    seen = set()
    sizes = [size for _ in range(200) for size in pyramid_sizes(seen)]
    assert len(set(sizes)) == len(sizes) >= 2000
    assert all(12 <= height <= 512 and 12 <= width <= 1024 for height, width in sizes)


def test_speedups_leave_no_mean_over_a_gap():
    rows = {"x": {"us": 1, "a": 2, "b": 3}, "y": {"us": 2, "a": 16}}
    assert speedups("Title", Table("", [], rows), "us", ["a", "b"]).markdown().splitlines()[2:] == [
        "|  | a | b | Fastest peer |",
        "| --- | ---: | ---: | ---: |",
        "| x | 2.00 | 3.00 | 2.00 |",
        "| y | 8.00 | - | - |",
        "| Geometric mean | 4.00 | - | - |",
        "| Lowest | 2.00 | - | - |",
    ]


def test_the_command_with_real_caffe(oracle, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Bench, "peak_flops", 1e9)
    flags = "--nets=lenet", "--engines=caffe", "--rounds=1", "--seconds=0", "--threads=1"
    assert command.main(["train,infer", *flags, f"--json={tmp_path / 'out.json'}"]) == 0
    tables = json.loads((tmp_path / "out.json").read_text())["tables"]
    assert [list(table["rows"]) for table in tables] == [["lenet, 64"]] * 3 + [["lenet, 1"]] * 3
    assert all(row["BVLC Caffe"] > 0 for table in tables for row in table["rows"].values())
    assert "| lenet, 64 |" in capsys.readouterr().out


def test_a_missing_peer_is_left_out_with_a_notice(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(references, "ORACLE", tmp_path)
    assert command.main(["--engines=caffe"]) == 0
    assert "BVLC Caffe is left out" in caplog.text


def test_an_unknown_net_is_named(capsys):
    with pytest.raises(SystemExit):
        command.main(["--nets=lenet,alexnet"])
    assert "'alexnet' is not one of lenet, caffenet" in capsys.readouterr().err
