"""One net in one precision: its contenders are made, compared and timed in turns."""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple
from unittest import mock

import recaffe
from benchmarks.engines import on_gpu
from benchmarks.engines.on_gpu import Engine
from benchmarks.files import Files, Job
from benchmarks.report import Row
from recaffe import backends
from recaffe.backends import pipeline
from recaffe.backends.base import Options
from recaffe.errors import RecaffeError
from tests.support.numbers import relative_error

log = logging.getLogger("benchmarks")

# Of the largest probability, or of the first loss.
TOLERANCES = {"float32": 1e-3, "tf32": 0.05, "fp16": 0.05, "bf16": 0.2, "int8": 0.5}
# Each engine drops other values, which moves the loss.
_DROPOUT_TOLERANCE = 0.1

# Engines by the kind of their input.
Engines = dict[str, Engine]


class Outcome(NamedTuple):
    # Milliseconds by the kind of input, and then by contender.
    times: dict[str, Row]
    failures: list[str]


class Race:
    def __init__(
        self, flags: argparse.Namespace, files: Files, suite: str, job: Job, precision: str
    ) -> None:
        self._flags, self._files, self._suite = flags, files, suite
        self.job, self.precision = job, precision
        self._failures: list[str] = []

    def run(self, alone: Callable[[], AbstractContextManager[object]]) -> Outcome:
        """Everything that needs an idle machine happens inside `alone()`."""
        prepared: dict[str, Callable[[], Engines]] = {}
        for label, prepare in self._contenders():
            try:
                prepared[label] = prepare()
            except (RecaffeError, RuntimeError) as error:
                self._fail(label, error)
        with alone():
            started = time.perf_counter()
            times = self._finish(prepared)
            seconds = time.perf_counter() - started
            log.info(
                "%s %s %s, in %.0f s: %s", self._suite, self.job, self.precision, seconds, times
            )
            # The next race may need the device's memory.
            prepared.clear()
            gc.collect()
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()
        return Outcome(times, self._failures)

    def _finish(self, prepared: dict[str, Callable[[], Engines]]) -> dict[str, Row]:
        kinds: dict[str, Engines] = {}
        for label, finish in prepared.items():
            for kind, engine in finish().items():
                kinds.setdefault(kind, {})[label] = engine
        return {kind: self._time(self._agreeing(each)) for kind, each in kinds.items()}

    def _contenders(self) -> Iterator[tuple[str, Callable[[], Callable[[], Engines]]]]:
        flags, precision = self._flags, self.precision
        if self._suite != "stream" and precision != "int8":
            # Without tensor cores, cuDNN is often faster with channels first.
            layouts = ["nchw", "nhwc"] if precision == "float32" else ["nhwc"]
            for mode in flags.pytorch:
                from benchmarks.engines.pytorch_gpu import prepare

                for layout in layouts[:1] if mode == "compiled" else layouts:
                    settings = precision, layout == "nhwc", mode == "compiled"
                    start = partial(prepare, self._files, self.job, *settings)
                    yield f"PyTorch {mode} {layout}", start
        for device in flags.devices:
            if precision not in getattr(backends.select(device), "precisions", [precision]):
                log.warning("%s is left out: it has no %s", device, precision)
                continue
            for variant in flags.variants:
                yield f"{device} {variant}", partial(self._ours, device, variant)

    def _ours(self, device: str, variant: str) -> Callable[[], Engines]:
        files, job, precision = self._files, self.job, self.precision
        cache = files.folder / ("tuned" if variant == "tuned" else "untuned")
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, RECAFFE_CACHE=str(cache)))
            for name in ("fuse", "fold_affine") if variant == "unfused" else ():
                stack.enter_context(mock.patch.object(pipeline, name, lambda f, *_: f))
            if job.train:
                engines = on_gpu.training(
                    files, job, device, Options(precision, variant == "tuned")
                )
                return lambda: engines
            if variant == "tuned":
                recaffe.tune(files.model(job), device=device, precision=precision)
            make = on_gpu.streams if self._suite == "stream" else on_gpu.calls
            engines = make(files, job, device, precision)
        if self._suite == "stream" or precision == "int8":
            # There is no peer to be compared with.
            for kind, exact in make(files, job, device, "float32").items():
                self._agrees(device, engines[kind], "float32", exact)
        return lambda: engines

    def _agreeing(self, engines: Engines) -> Engines:
        judge = next(iter(engines.items()))
        return {label: each for label, each in engines.items() if self._agrees(label, each, *judge)}

    def _agrees(self, label: str, engine: Engine, judge: str, standard: Engine) -> bool:
        drops = self.job.train and any(layer.type == "Dropout" for layer in self.job.layers)
        error = relative_error(engine.result, standard.result)
        if engine is not standard:
            log.info("%s %s: %s is off %s by %.1e", self.job, self.precision, label, judge, error)
        if error <= max(TOLERANCES[self.precision], _DROPOUT_TOLERANCE * drops):
            return True
        self._fail(label, f"its output is off that of {judge} by {error:.2g}")
        return False

    def _time(self, engines: Engines) -> Row:
        flags = self._flags
        counts = {
            label: max(round(flags.seconds / _seconds(engine, 4)), 4)
            for label, engine in engines.items()
        }
        rounds = [
            {label: _seconds(engine, counts[label]) for label, engine in engines.items()}
            for _ in range(flags.rounds)
        ]
        for engine in engines.values() if flags.profile else ():
            _log_profile(engine)
        return {label: 1e3 * statistics.median(each[label] for each in rounds) for label in engines}

    def _fail(self, label: str, error: object) -> None:
        self._failures.append(f"{label} ({self.job}, {self.precision}) failed: {error}")
        log.error(self._failures[-1])


def _seconds(engine: Engine, count: int) -> float:
    # The threads of the engine before are still spinning, and this one's are asleep.
    time.sleep(0.02)
    engine.run(2)
    started = time.perf_counter()
    engine.run(count)
    return (time.perf_counter() - started) / count


def _log_profile(engine: Engine) -> None:
    microseconds: Counter[str] = Counter()
    for launch in engine.launches():
        stage = launch.origins[0].stage if launch.origins else ""
        microseconds[f"{stage} {launch.kernel.split(' ')[0]}"] += round(1e6 * launch.seconds)
    if microseconds:
        log.info("  microseconds: %s", dict(microseconds.most_common()))
