"""The threads that run kernels, and their division among callers that run at the same time.

They are Python's own threads, so there is no runtime library to find. A worker spins in native
code, without the GIL, while work keeps coming, and then sleeps on a lock.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable

import numpy as np

from recaffe.backends.cpu.kernels import scheduling
from recaffe.backends.host import HostMemory
from recaffe.codegen.jit import Jit, Kernel

_Entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
# For a call too short to be worth giving up the GIL.
_Brief = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)


class _Worker:
    """One thread of the pool. The words at `address` tell its native loop which team to serve."""

    def __init__(self, number: int, assign: Callable[..., None]) -> None:
        self.number, self._assign = number, assign
        self.address, _ = _shared_words(scheduling.SPACING)
        self.team: _Team | None = None
        self.is_started = False
        self.alarm = threading.Lock()
        self.alarm.acquire()

    def serve(self, team: _Team | None, place: int = 0) -> None:
        self.team = team
        self._assign(0, self.address, team.address if team else 0, place)


class _Team:
    """One caller, and the words through which it deals tasks to the workers that serve it."""

    def __init__(self, cores: int) -> None:
        self.address, self.words = _shared_words(scheduling.RANGES + cores * scheduling.SPACING)
        self.words[scheduling.THREADS] = 1
        self.words[scheduling.YIELD] = _yield_address()
        self._cores = cores
        self._scratch_bytes = -1

    def reserve_scratch(self, size: int) -> None:
        """Make room for the tasks' scratch.

        Any worker may join, so each has a part. A part costs nothing until it is touched.
        """
        if size > self._scratch_bytes:
            self._scratch_bytes = size + -size % 4096
            self._scratch = HostMemory(self._scratch_bytes * self._cores)
            self.words[scheduling.SCRATCH] = self._scratch.address
            self.words[scheduling.SCRATCH_BYTES] = self._scratch_bytes


class ThreadPool:
    """Keeps `cores` threads busy, callers included.

    A caller alone gets every worker. Whenever another starts, the workers are dealt out again,
    even in mid-run. A plan's tasks are fixed, so the size of its team changes no bit.
    """

    def __init__(self, jit: Jit, cores: int) -> None:
        self._jit, self._cores = jit, cores
        self._lead = _Entry(jit.load(Kernel(scheduling.lead)).address)
        self._assign = _Brief(jit.load(Kernel(scheduling.assign)).address)
        self._begin()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._lock = threading.Lock()
        self._workers = [_Worker(number, self._assign) for number in range(1, self._cores)]
        self._asleep = set(self._workers)
        self._running: list[_Team] = []
        self._idle: list[_Team] = []
        # The running teams that could use workers, and how many threads in all.
        self._wanting: list[tuple[_Team, int]] = []
        # The spare cores, and the teams that could use some, when the workers were last dealt.
        self._dealt: tuple[int, list[tuple[_Team, int]]] = 0, []

    def run(self, launches: int, count: int, scratch_bytes: int, most_threads: int) -> None:
        """Run a table of launches, at the address that `scheduling.lead` is to read."""
        team = None
        try:
            with self._lock:
                team = self._idle.pop() if self._idle else _Team(self._cores)
                self._running.append(team)
                team.reserve_scratch(scratch_bytes)
                team.words[scheduling.RUNNING] = 1
                if most_threads > 1:
                    self._wanting.append((team, most_threads))
                if self._wanting or self._dealt[1]:
                    self._deal_workers()
            self._lead(0, team.address, launches, count)
        finally:
            with self._lock:
                if team in self._running:
                    team.words[scheduling.RUNNING] = 0
                    self._running.remove(team)
                    if most_threads > 1:
                        self._wanting = [pair for pair in self._wanting if pair[0] is not team]
                    self._idle.append(team)

    def is_crowded(self) -> bool:
        """Whether a caller that started now would have too few cores to share its work."""
        return 2 * (len(self._running) + 1) > self._cores

    def is_awake(self) -> bool:
        """Whether all workers are spinning, and nobody else has work for them."""
        return not self._asleep and not self._running

    def team_sizes(self) -> list[int]:
        """How many threads each running caller has, itself included."""
        with self._lock:
            return [team.words[scheduling.THREADS] for team in self._running]

    def _deal_workers(self) -> None:
        """Share the cores that no caller occupies evenly, up to what each team can use."""
        spare = max(self._cores - len(self._running), 0)
        if (spare, self._wanting) != self._dealt:
            self._deal(spare, [*self._wanting])
        if self._asleep:
            self._wake_workers()

    def _deal(self, spare: int, wanted: list[tuple[_Team, int]]) -> None:
        given = 0
        for team, _ in self._dealt[1]:
            if all(team is not other for other, _ in wanted):
                team.words[scheduling.THREADS] = 1
        for index, (team, most) in enumerate(sorted(wanted, key=lambda pair: pair[1])):
            share = min(most - 1, (spare - given) // (len(wanted) - index))
            team.words[scheduling.THREADS] = 1 + share
            for place, worker in enumerate(self._workers[given : given + share], 1):
                worker.serve(team, place)
            given += share
        for worker in self._workers[given:]:
            if worker.team:
                worker.serve(None)
        self._dealt = spare, wanted

    def _wake_workers(self) -> None:
        for worker in [worker for worker in self._asleep if worker.team]:
            self._asleep.remove(worker)
            if worker.is_started:
                worker.alarm.release()
                continue
            follow = _Entry(self._jit.load(Kernel(scheduling.follow)).address)
            worker.is_started = True
            threading.Thread(None, self._work, "recaffe", (worker, follow), daemon=True).start()

    def _work(self, worker: _Worker, follow: Callable[..., None]) -> None:
        while True:
            follow(0, worker.address, worker.number, 0)
            with self._lock:
                if worker.team in self._running:
                    continue
                self._asleep.add(worker)
            worker.alarm.acquire()


def _shared_words(count: int) -> tuple[int, memoryview]:
    """Memory that native loops poll, and its address."""
    memory = HostMemory(count * 8)
    # Workers may be spinning on it while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    return memory.address, memory.bytes[: memory.nbytes].view(np.int64).data


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
