"""Counting cores and memory, on stand-ins for the files and calls of each system."""

import os
import sys

import psutil
import pytest

from recaffe import backends, cores, system
from recaffe.solver.parallel.cores import claim

V1 = "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n"
V2 = "0::/system.slice/train.service\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a Linux host of eight processors, with the given files."""

    def make(files, membership=""):
        for name, text in {**files, "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    def forget():
        cores._speed.cache_clear()
        cores._first_sibling.cache_clear()

    monkeypatch.setenv("RECAFFE_THREADS", "")
    monkeypatch.setattr(system, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(system, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_PROCESSORS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None, raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    forget()
    yield make
    forget()


@pytest.mark.parametrize(
    ("files", "membership", "expected"),
    [
        ({}, "", 8),
        ({"cpu.max": "max 100000"}, "0::/\n", 8),
        ({"cpu.max": "150000 100000"}, "0::/\n", 2),
        ({"cpu.max": "10000 100000"}, "0::/\n", 1),
        ({"cpu.max": "6400000 100000"}, "0::/\n", 8),
        ({"system.slice/train.service/cpu.max": "500000 100000"}, V2, 5),
        ({"system.slice/cpu.max": "300000 100000", "other/cpu.max": "1 1"}, V2, 3),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, V1, 8),
        ({"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, V1, 2),
        ({"cpu/docker/cpu.cfs_quota_us": 4000, "cpu/docker/cpu.cfs_period_us": 1000}, V1, 4),
    ],
)
def test_a_quota_at_any_level_bounds_the_threads(machine, files, membership, expected):
    machine(files, membership)
    assert cores.thread_count() == expected


@pytest.mark.parametrize(("ranks", "expected"), [(1, 4), (2, 2), (3, 1), (5, 1)])
def test_ranks_divide_the_quota(machine, ranks, expected):
    machine({"cpu.max": "400000 100000"})
    claim(range(8 // ranks), ranks)
    assert cores.thread_count() == expected


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [
        ([397] * 4 + [1024] * 4, [4, 5, 6, 7]),
        ([325] * 4 + [870] * 3 + [1024], [4, 5, 6, 7]),
        ([1024] * 4 + [670] * 4, list(range(8))),
        ([397] * 8, list(range(8))),
    ],
)
def test_only_much_slower_cores_are_left_out(machine, speeds, expected):
    machine({f"cpu{number}/cpu_capacity": speed for number, speed in enumerate(speeds)})
    assert cores.usable_processors() == expected


def test_the_threads_of_a_core_come_together(machine):
    siblings = ["0,2", "1,3", "0,2", "1,3", "4-5", "4-5", "6", "7"]
    machine({f"cpu{n}/topology/thread_siblings_list": text for n, text in enumerate(siblings)})
    assert cores.usable_processors() == [0, 2, 1, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(("performance", "expected"), [(4, 4), (0, 12)])
def test_a_mac_uses_its_performance_cores(machine, monkeypatch, performance, expected):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(system, "sysctl", {b"hw.perflevel0.logicalcpu": performance}.get)
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
    assert cores.thread_count() == expected


@pytest.mark.parametrize(
    ("name", "membership"),
    [("system.slice/memory.max", V2), ("memory/docker/abc/memory.limit_in_bytes", V1)],
)
def test_a_memory_limit_at_any_level_bounds_the_memory(machine, name, membership):
    machine({name: 1 << 20, "memory.max": "max"}, membership)
    assert backends.select("reference").memory() == (1 << 20, 1 << 20)


def test_memory_is_known_where_windows_cannot_count_its_swap(machine, monkeypatch):
    def refuse():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr(psutil, "swap_memory", refuse)
    assert backends.select("reference").memory().total == psutil.virtual_memory().total
