"""Running engines in processes of their own, one at a time, and measuring them from outside."""

from __future__ import annotations

import json
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

CHECKOUT = Path(__file__).resolve().parents[1]


class EngineError(Exception):
    """An engine crashed or gave a wrong result."""


@dataclass(frozen=True)
class Host:
    """Where an engine lives: its interpreter, the folder of its commands, and its environment."""

    python: Path
    tools: Path
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int | None
    log: str


def peak_bytes(pid: int) -> int | None:
    """The most resident memory that a live process has had, or None where /proc is missing.

    `ru_maxrss` will not do: a child inherits its parent's.
    """
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(match[1]) * 1024
    return None


def _failure(status: int, log: str) -> EngineError:
    last_lines = "\n".join(log.split("*** Check failure")[0].splitlines()[-8:])
    return EngineError(f"exit status {status}\n{last_lines}")


def run(host: Host, tool: str | Path, *arguments: object, cwd: Path = CHECKOUT) -> Finished:
    """Run one of a host's commands to its end."""
    command = [str(host.tools / tool), *map(str, arguments)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start, peak = time.perf_counter(), None
        try:
            process = subprocess.Popen(
                command, cwd=cwd, env=host.environment, stdout=log, stderr=log
            )
        except OSError as error:
            raise EngineError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            while process.poll() is None:
                peak = peak_bytes(process.pid) or peak
                time.sleep(0.02)
        finally:
            process.kill()
            process.wait()
        seconds = time.perf_counter() - start
        log.seek(0)
        if process.returncode:
            raise _failure(process.returncode, log.read())
        return Finished(seconds, peak, log.read())


class Worker:
    """A step, built by `factory` ("module:function") from `keywords` in another process.

    Between rounds the process is stopped, so that its thread pool cannot spin on a rival's cores.
    """

    def __init__(self, host: Host, factory: str, keywords: Mapping[str, Any]) -> None:
        self.rounds: list[list[float]] = []
        self.peak_bytes: int | None = None
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._log, self._result = folder / "log", folder / "result.npy"
            arguments = factory, json.dumps(keywords, default=str), str(self._result)
            start = time.perf_counter()
            self._process = subprocess.Popen(
                [str(host.python), "-m", "benchmarks.worker", *arguments],
                cwd=CHECKOUT,
                env=host.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(self._log.open("w")),
                text=True,
            )
            stack.enter_context(suppress(BrokenPipeError))
            stack.enter_context(self._process)
            stack.callback(self._process.kill)
            self._reply()
            self.startup_seconds = time.perf_counter() - start
            self.first_result = np.load(self._result)
            self._resources = stack.pop_all()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    @property
    def seconds(self) -> float:
        """The time of one call: the median of the rounds' medians."""
        return statistics.median(map(statistics.median, self.rounds))

    def round(self, seconds: float) -> None:
        """Repeat the step for `seconds`, and at least once."""
        self.rounds.append(self._ask(seconds))

    def rebuild(self, keywords: Mapping[str, Any]) -> None:
        """Replace the step by the factory's for other keywords, and run it once."""
        start = time.perf_counter()
        self._ask(keywords)
        self.startup_seconds = time.perf_counter() - start
        self.rounds, self.first_result = [], np.load(self._result)

    def _ask(self, request: object) -> list[float]:
        if sys.platform != "win32":
            self._process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # The missing reply reports the cause.
            print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> list[float]:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            raise _failure(self._process.wait(), self._log.read_text(errors="replace"))
        if sys.platform != "win32":
            self._process.send_signal(signal.SIGSTOP)
        self.peak_bytes = peak_bytes(self._process.pid)
        times: list[float] = json.loads(line)
        return times


def alternate(workers: Sequence[Worker], rounds: int, seconds: float) -> dict[Worker, EngineError]:
    """Give each worker `rounds` turns, so that all meet the same load. Returns the failures."""
    failed: dict[Worker, EngineError] = {}
    for turn in range(rounds):
        for worker in workers[:: -1 if turn % 2 else 1]:
            if worker not in failed:
                try:
                    worker.round(seconds)
                except EngineError as error:
                    failed[worker] = error
    return failed
