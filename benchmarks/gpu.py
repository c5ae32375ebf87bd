"""Time recaffe's GPU back ends beside PyTorch with cuDNN, taking turns in one process.

Data is already on the device. PyTorch is replayed as a CUDA graph, in the faster of its layouts,
with TF32 off unless that is the precision. Caches start empty. Markdown goes to standard output,
and the exit status is 1 if an engine failed or its probabilities are not its rivals'.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks import nets
from benchmarks.engines import on_gpu
from benchmarks.files import Files, Job
from benchmarks.report import Row, Table, megabytes, ratio
from recaffe import backends
from recaffe.backends import pipeline
from recaffe.backends.base import Options
from recaffe.cli.flags import comma_list
from recaffe.errors import RecaffeError
from tests.support.numbers import relative_error

log = logging.getLogger("benchmarks")

BATCHES = {"caffenet": 256, "vgg16": 32, "volume3d": 8}
USUAL_BATCH = 64
SUITES = {"infer": "Inference", "train": "Training step", "latency": "Inference at batch 1"}
VARIANTS = ("untuned", "tuned", "unfused")
TOLERANCES = {"float32": 1e-3, "tf32": 0.05, "fp16": 0.05, "bf16": 0.2}
_FIRST_RESULT = """
import sys, caffe
caffe.Net(sys.argv[1], caffe.TEST, weights=sys.argv[2], device=sys.argv[3]).forward()
"""


class Race:
    def __init__(self, flags: argparse.Namespace, folder: Path) -> None:
        self.flags, self.files = flags, Files(folder)
        self.failures: list[str] = []

    def suite(self, suite: str) -> Iterator[Table]:
        times: dict[str, Row] = {}
        memory: dict[str, Row] = {}
        for name in self.flags.nets:
            batch = 1 if suite == "latency" else self.flags.batch or BATCHES.get(name, USUAL_BATCH)
            job = Job(name, suite == "train", batch)
            times[str(job)], memory[str(job)] = self._race(job)
            log.info("%s, %s: %s", SUITES[suite], job, times[str(job)])
        labels = list(dict.fromkeys(label for row in times.values() for label in row))
        own = [label for label in labels if not label.startswith("PyTorch")]
        yield Table(f"{SUITES[suite]}: milliseconds (net, batch)", labels, times)
        speeds: dict[str, Row] = {
            name: {x: ratio(row.get(f"PyTorch {x.split()[1]}"), row.get(x)) for x in own}
            for name, row in times.items()
        }
        if own != labels:
            title = f"{SUITES[suite]}: speed over PyTorch's at the same precision"
            yield Table(title, own, speeds).with_summary()
        yield Table(f"{SUITES[suite]}: device memory taken, MB", own, memory)

    def first_results(self) -> Iterator[Table]:
        job, rows = Job("resnet50", False), {}
        paths = self.files.model(job), self.files.caffemodel(job.name)
        for number, device in enumerate(self.flags.devices):
            # Drivers keep machine code in caches of their own.
            names = "RECAFFE_CACHE", "CUDA_CACHE_PATH", "POCL_CACHE_DIR"
            caches = {name: str(self.files.folder / f"{name}-{number}") for name in names}
            row: Row = {}
            for state in ("Empty cache", "Warm cache"):
                command = [sys.executable, "-c", _FIRST_RESULT, *map(str, paths), device]
                started = time.perf_counter()
                done = subprocess.run(command, env=os.environ | caches, capture_output=True)
                if done.returncode:
                    self._fail(f"{device}, {state}", done.stderr.decode(errors="replace")[-500:])
                else:
                    row[state] = time.perf_counter() - started
            rows[device] = row
        title = "Seconds for a new process to give ResNet-50's first result"
        yield Table(title, ["Empty cache", "Warm cache"], rows)

    def _race(self, job: Job) -> tuple[Row, Row]:
        flags = self.flags
        entries: list[tuple[str, on_gpu.Engine]] = []
        memory: Row = {}
        for label, start in self._contenders(job):
            gc.collect()
            device, started = label.split()[0], time.perf_counter()
            before = _available(device)
            try:
                entries.append((label, start()))
            except RecaffeError as error:
                self._fail(f"{label} ({job})", error)
                continue
            log.info("%s (%s) was ready in %.1f s", label, job, time.perf_counter() - started)
            gc.collect()
            memory[label] = megabytes(before - _available(device))
            if flags.profile:
                _log_profile(entries[-1][1])
        if not job.train:
            entries = [entry for entry in entries if self._agrees(job, *entry, *entries[0])]
        counts = [max(round(flags.seconds / _seconds(engine, 1)), 2) for _, engine in entries]
        rounds = [
            [_seconds(engine, count) for (_, engine), count in zip(entries, counts, strict=True)]
            for _ in range(flags.rounds)
        ]
        times: Row = {}
        for (label, _), seconds in zip(entries, zip(*rounds, strict=True), strict=True):
            milliseconds = 1e3 * statistics.median(seconds)
            times[label] = min(milliseconds, times.get(label) or milliseconds)
        return times, memory

    def _contenders(self, job: Job) -> Iterator[tuple[str, Callable[[], on_gpu.Engine]]]:
        flags = self.flags
        for precision in flags.precisions:
            for layout in flags.pytorch if precision in flags.pytorch_precisions else ():
                last, compiled = "nhwc" in layout, "compiled" in layout
                start = partial(on_gpu.pytorch, self.files, job, precision, last, compiled)
                yield f"PyTorch {precision}{' compiled' * compiled}", start
            for device in flags.devices:
                for variant in flags.variants:
                    start = partial(self._ours, job, device, precision, variant)
                    yield f"{device} {precision} {variant}", start

    def _ours(self, job: Job, device: str, precision: str, variant: str) -> on_gpu.Engine:
        cache = self.files.folder / ("tuned" if variant == "tuned" else "untuned")
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, RECAFFE_CACHE=str(cache)))
            for name in ("fuse", "fold_affine") if variant == "unfused" else ():
                stack.enter_context(mock.patch.object(pipeline, name, lambda f, *_: f))
            return on_gpu.ours(self.files, job, device, Options(precision, variant == "tuned"))

    def _agrees(
        self, job: Job, label: str, engine: on_gpu.Engine, judge: str, standard: on_gpu.Engine
    ) -> bool:
        error = relative_error(engine.result, standard.result)
        if error <= max(TOLERANCES[name.split()[1]] for name in (label, judge)):
            return True
        self._fail(f"{label} ({job})", f"its output is off that of {judge} by {error:.2g}")
        return False

    def _fail(self, what: str, error: object) -> None:
        self.failures.append(f"{what} failed: {error}")
        log.error(self.failures[-1])


def _seconds(engine: on_gpu.Engine, count: int) -> float:
    started = time.perf_counter()
    engine.run(count)
    return (time.perf_counter() - started) / count


def _available(device: str) -> int:
    memory = None if device == "PyTorch" else backends.select(device).memory()
    return memory.available if memory else 0


def _log_profile(engine: on_gpu.Engine) -> None:
    microseconds: Counter[str] = Counter()
    for launch in engine.launches():
        stage = launch.origins[0].stage if launch.origins else ""
        microseconds[f"{stage} {launch.kernel.split(' ')[0]}"] += round(1e6 * launch.seconds)
    if microseconds:
        log.info("  microseconds: %s", dict(microseconds.most_common()))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)

    def add_list(name: str, default: str, known: Sequence[str] = ()) -> None:
        def parse(text: str) -> list[str]:
            names = comma_list(text)
            if unknown := [name for name in names if known and name not in known]:
                raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
            return names

        described = f"comma-separated{', of ' * bool(known)}{', '.join(known)} (default: {default})"
        parser.add_argument(name, type=parse, default=default, help=described)

    add_list("--suites", "infer,train", [*SUITES, "start"])
    add_list("--devices", "opencl:0")
    add_list("--nets", "caffenet,googlenet,resnet50,mobilenet", nets.NAMES)
    add_list("--precisions", "float32", [*TOLERANCES])
    add_list("--variants", "untuned,tuned", VARIANTS)
    add_list("--pytorch", "nchw,nhwc", ["nchw", "nhwc", "nchw-compiled", "nhwc-compiled"])
    add_list("--pytorch-precisions", ",".join(TOLERANCES), [*TOLERANCES])
    add = parser.add_argument
    add("--batch", type=int, help=f"default: {USUAL_BATCH}, but {BATCHES}")
    add("--rounds", type=int, default=3, help="turns for each engine (default: %(default)s)")
    add("--seconds", type=float, default=0.1, help="of a turn (default: %(default)s)")
    add("--profile", action="store_true", help="log where our time goes")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as folder:
        race = Race(flags, Path(folder))
        for suite in flags.suites:
            for table in race.first_results() if suite == "start" else race.suite(suite):
                print(table.markdown(), flush=True)
    for failure in race.failures:
        print(f"- {failure}")
    return 1 if race.failures else 0


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        sys.exit(main())
    except RecaffeError as problem:
        sys.exit(str(problem))
