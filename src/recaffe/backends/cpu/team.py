"""The threads that run kernels: Python's own, so that there is no runtime library to find.

A worker spins in native code, without the GIL, while work keeps coming, and then sleeps on a lock.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import sys
import threading
from collections import deque
from pathlib import Path

import numpy as np

from recaffe.backends.cpu.codegen.jit import Jit, Kernel
from recaffe.backends.cpu.kernels import scheduling
from recaffe.backends.host import HostMemory
from recaffe.errors import DeviceError

_Entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


def thread_count() -> int:
    """RECAFFE_THREADS, or else every core that this process may use."""
    if asked := os.environ.get("RECAFFE_THREADS"):
        if not asked.isdecimal() or not 0 < int(asked) <= 1024:
            raise DeviceError(f"RECAFFE_THREADS is {asked!r}; it must be a number from 1 to 1024")
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # A container sees every core of its host, but is throttled beyond its quota.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores or 1, math.ceil(quota / period))
    return cores or 1


class Team:
    def __init__(self, jit: Jit, threads: int) -> None:
        self._jit, self._threads = jit, threads
        self._lead = _Entry(jit.load(Kernel(scheduling.lead)).address)
        self._begin()
        if hasattr(os, "register_at_fork") and threads > 1:
            os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._memory = HostMemory((scheduling.RANGES + self._threads * scheduling.SPACING) * 8)
        self._words = self._memory.bytes[: self._memory.nbytes].view(np.int64)
        self._words[scheduling.THREADS] = self._threads
        self._words[scheduling.YIELD] = _yield_address()
        self._scratch_bytes = -1
        self._in_use = threading.Lock()
        self._sleepers: deque[threading.Lock] = deque()
        self._has_workers = self._threads == 1

    def run(self, launches: int, count: int, scratch_bytes: int) -> None:
        """`launches` is the address of a table that `scheduling.lead` reads."""
        if not self._in_use.acquire(blocking=False):
            # Another net has the workers. The same tasks on one thread give the same bits.
            Team(self._jit, 1).run(launches, count, scratch_bytes)
            return
        try:
            if scratch_bytes > self._scratch_bytes:
                self._scratch_bytes = scratch_bytes + -scratch_bytes % 4096
                self._scratch = HostMemory(self._scratch_bytes * self._threads)
                self._words[scheduling.SCRATCH] = self._scratch.address
                self._words[scheduling.SCRATCH_BYTES] = self._scratch_bytes
            if not self._has_workers:
                self._start_workers()
            # From here on no worker leaves, so none can fall asleep unseen for long.
            self._words[scheduling.RUNNING] = 1
            while self._sleepers:
                self._sleepers.pop().release()
            self._lead(0, self._memory.address, launches, count)
        finally:
            self._words[scheduling.RUNNING] = 0
            self._in_use.release()

    def _start_workers(self) -> None:
        follow = _Entry(self._jit.load(Kernel(scheduling.follow)).address)
        memory, words, sleepers = self._memory, self._words, self._sleepers
        # They may be spinning on it while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))

        def work(thread: int) -> None:
            alarm = threading.Lock()
            alarm.acquire()
            while True:
                follow(0, memory.address, thread, 0)
                if not words[scheduling.RUNNING]:
                    sleepers.append(alarm)
                    alarm.acquire()

        self._has_workers = True
        for thread in range(1, self._threads):
            threading.Thread(target=work, args=(thread,), name="recaffe", daemon=True).start()


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
