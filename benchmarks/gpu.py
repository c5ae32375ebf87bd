"""Time recaffe's GPU back ends beside PyTorch with cuDNN, taking turns in one process.

Inference goes from an ordinary array on the host to another. PyTorch has pinned staging and folded
BatchNorm, and is replayed as a CUDA graph, with and without torch.compile. TF32 is off unless that
is the precision. A training step's batch is already on the device. Caches start empty. Markdown
goes to standard output, and the exit status is 1 if an engine failed or disagrees with its rivals.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import nets
from benchmarks.files import Files, Job
from benchmarks.gpu_race import TOLERANCES, Outcome, Race, log
from benchmarks.report import Row, Table, ratio
from recaffe import glog
from recaffe.cli.flags import comma_list
from recaffe.errors import RecaffeError

BATCHES = {"caffenet": 256, "vgg16": 32, "volume3d": 8}
USUAL_BATCH = 64
SUITES = {
    "infer": "Host to host",
    "latency": "Host to host at batch 1",
    "stream": "Streamed from uint8 on the host",
    "train": "Training step",
}
VARIANTS = ("untuned", "tuned", "unfused")
_FIRST_RESULT = """
import sys, caffe
caffe.Net(sys.argv[1], caffe.TEST, weights=sys.argv[2], device=sys.argv[3]).forward()
"""


def _races(flags: argparse.Namespace, files: Files, suite: str) -> Iterator[Race]:
    for name in flags.nets:
        batch = 1 if suite == "latency" else flags.batch or BATCHES.get(name, USUAL_BATCH)
        job = Job(name, suite == "train", batch)
        # Written here, so that two processes never write one file.
        files.caffemodel(name), files.model(job), files.data(job), files.calibration_data(job)
        if job.train:
            files.solver(job), files.label(job)
        yield from (Race(flags, files, suite, job, precision) for precision in flags.precisions)


def _side_by_side(races: Sequence[Race]) -> list[Outcome]:
    """Each race compiles in a process of its own. When all have, they are timed one at a time.

    None ends before the last is timed: one busy core stalls all of PyTorch's copying threads.
    """
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(races), _start_logging) as pool:
        gate = manager.Barrier(len(races)), manager.Lock()
        return pool.starmap(_take_turn, [(race, *gate) for race in races], 1)


def _take_turn(race: Race, barrier: Any, lock: Any) -> Outcome:
    has_waited = False

    def alone() -> Any:
        nonlocal has_waited
        has_waited = True
        barrier.wait()
        return lock

    try:
        return race.run(alone)
    except Exception as error:
        log.exception("%s, %s failed", race.job, race.precision)
        if not has_waited:
            barrier.wait()
        return Outcome({}, [f"{race.job}, {race.precision} failed: {error}"])


def _tables(suite: str, results: Sequence[tuple[Race, Outcome]]) -> Iterator[Table]:
    times: dict[str, Row] = {}
    rates: dict[str, Row] = {}
    for race, outcome in results:
        for kind, row in outcome.times.items():
            name, images = f"{race.job}, {race.precision} {kind}".strip(), race.job.batch or 1
            times[name], rates[name] = row, {x: ratio(1e3 * images, t) for x, t in row.items()}
    labels = list(dict.fromkeys(label for row in times.values() for label in row))
    own = [label for label in labels if not label.startswith("PyTorch")]
    if suite == "stream":
        yield Table(f"{SUITES[suite]}: images a second (net, batch)", labels, rates)
        return
    yield Table(f"{SUITES[suite]}: milliseconds (net, batch)", labels, times)
    speeds: dict[str, Row] = {}
    for name, row in times.items():
        if peers := [value for label, value in row.items() if value and label not in own]:
            speeds[name] = {label: ratio(min(peers), row.get(label)) for label in own}
    if speeds:
        yield Table(f"{SUITES[suite]}: speed over PyTorch's best", own, speeds).with_summary()


def _first_results(devices: Sequence[str], files: Files, failures: list[str]) -> Table:
    job, rows = Job("resnet50", False), {}
    paths = files.model(job), files.caffemodel(job.name)
    for number, device in enumerate(devices):
        # Drivers keep machine code in caches of their own.
        names = "RECAFFE_CACHE", "CUDA_CACHE_PATH", "POCL_CACHE_DIR"
        caches = {name: str(files.folder / f"{name}-{number}") for name in names}
        row: Row = {}
        for state in ("Empty cache", "Warm cache"):
            command = [sys.executable, "-c", _FIRST_RESULT, *map(str, paths), device]
            started = time.perf_counter()
            done = subprocess.run(command, env=os.environ | caches, capture_output=True)
            if done.returncode:
                failures.append(f"{device}, {state}: {done.stderr.decode(errors='replace')[-500:]}")
            else:
                row[state] = time.perf_counter() - started
        rows[device] = row
    title = "Seconds for a new process to give ResNet-50's first result"
    return Table(title, ["Empty cache", "Warm cache"], rows)


def _start_logging() -> None:
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    glog.LOGGER.setLevel(logging.WARNING)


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
    add_list("--variants", "untuned", VARIANTS)
    add_list("--pytorch", "graphs,compiled", ["graphs", "compiled"])
    add = parser.add_argument
    add("--batch", type=int, help=f"default: {USUAL_BATCH}, but {BATCHES}")
    add("--rounds", type=int, default=3, help="turns for each engine (default: %(default)s)")
    add("--seconds", type=float, default=0.1, help="of a turn (default: %(default)s)")
    add("--profile", action="store_true", help="log where a training step's time goes")
    add("--side-by-side", action="store_true", help="compile all rows at once, then time each")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as folder:
        files, failures = Files(Path(folder)), list[str]()
        suites = {s: [*_races(flags, files, s)] for s in flags.suites if s != "start"}
        races = [race for each in suites.values() for race in each]
        if flags.side_by_side and races:
            outcomes = dict(zip(races, _side_by_side(races), strict=True))
        else:
            outcomes = {race: race.run(contextlib.nullcontext) for race in races}
        for suite, each in suites.items():
            for table in _tables(suite, [(race, outcomes[race]) for race in each]):
                print(table.markdown(), flush=True)
        if "start" in flags.suites:
            print(_first_results(flags.devices, files, failures).markdown())
    failures += [failure for outcome in outcomes.values() for failure in outcome.failures]
    for failure in failures:
        print(f"- {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    _start_logging()
    try:
        sys.exit(main())
    except RecaffeError as problem:
        sys.exit(str(problem))
