"""Time every layer alone beside real Caffe, forward and in training, at two sizes.

The exit status is 1 if a row disagrees with Caffe, is slower beyond the cost of a call, or grows
faster than its work at ten times the size. With --device, only agreement and growth are judged,
and without Caffe only growth.
"""

from __future__ import annotations

import argparse
import logging
import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.bench import CAFFE, RECAFFE, Bench, Contender, disagreements, log
from benchmarks.bench import missing as why_missing
from benchmarks.data import convert
from benchmarks.files import Files
from benchmarks.layer_cases import Case, cases
from benchmarks.processes import CHECKOUT, EngineError, Host, Worker, alternate
from benchmarks.report import Row, Table, ratio

# What Python may add to one pass, whatever the layer.
CALL_SECONDS = 100e-6
# Ten times the work may take this many times as long, since it also outgrows a cache.
MOST_GROWTH = 30
PASSES = {"forward": False, "training": True}
_THUMBNAILS = "convert_imageset of 32x32 PNGs"
_ROUNDS, _ROUND_SECONDS = 3, 0.004
# The seconds of each pass, by the engine's label.
Times = dict[str, dict[str, float]]


class Race:
    """One lasting worker for each engine. One that fails is replaced."""

    def __init__(self, hosts: Mapping[Contender, Host], stack: ExitStack) -> None:
        self._hosts, self._stack = hosts, stack
        self._workers: dict[Contender, Worker] = {}

    def time(self, case: Case) -> Times:
        times = {}
        for name, backward in PASSES.items():
            if backward and not case.has_backward:
                continue
            keywords = {
                "definition": case.definition,
                "classes": case.classes,
                "backward": backward,
            }
            engines = self._hosts if case.trains_in_caffe or not backward else [RECAFFE]
            workers = {each: self._rebuilt(each, keywords) for each in engines}
            failed = {} if case.is_random else disagreements(workers)
            for error in (
                failed | alternate([*workers.values()], _ROUNDS, _ROUND_SECONDS)
            ).values():
                raise error
            # Calls this short are either disturbed or not, so the least is the steadiest figure.
            times[name] = {each.label: min(map(min, w.rounds)) for each, w in workers.items()}
        return times

    def _rebuilt(self, contender: Contender, keywords: Mapping[str, object]) -> Worker:
        worker = self._workers.pop(contender, None) or self._stack.enter_context(
            Worker(self._hosts[contender], "benchmarks.engines.one_layer:passes", {})
        )
        try:
            worker.rebuild(keywords)
        except EngineError as error:
            raise EngineError(f"{contender.label}: {error}") from None
        self._workers[contender] = worker
        return worker


def _thumbnails(bench: Bench, hosts: Mapping[Contender, Host], count: int) -> Times:
    """`convert_imageset`, less what it takes for ten files, which is the cost of the call."""
    times = {}
    for contender, host in hosts.items():
        few, many = (convert(bench, host, "32x32.png", n, ())[0].seconds for n in (10, count))
        times[contender.label] = many - few
    return {"forward": times}


def complaints(small: Times, large: Times, against_caffe: bool = True) -> Iterator[str]:
    for calls, name in enumerate(large, 1):
        allowance = calls * CALL_SECONDS
        for size, times in ((1, small[name]), (10, large[name])):
            ours, theirs = times[RECAFFE.label], times.get(CAFFE.label)
            if against_caffe and theirs is not None and ours > theirs + allowance:
                yield f"{name} at size {size} takes {1e3 * ours:.3g} ms, Caffe {1e3 * theirs:.3g}"
        before, after = small[name][RECAFFE.label], large[name][RECAFFE.label]
        if after > MOST_GROWTH * before:
            yield f"{name} grows {after / before:.0f} times for 10 times the work"


def _row(small: Times, large: Times) -> Row:
    row: Row = {}
    for name, times in large.items():
        ours = times[RECAFFE.label]
        row[f"{name}, ms"] = 1e3 * ours
        row[f"{name}, speed-up"] = ratio(times.get(CAFFE.label), ours)
        row[f"{name}, growth"] = ours / small[name][RECAFFE.label]
    return row


def _hosts(bench: Bench, device: str, cache: Path | None) -> dict[Contender, Host]:
    ours = bench.host(RECAFFE)
    path = os.pathsep.join(filter(None, [str(CHECKOUT / "src"), os.environ.get("PYTHONPATH")]))
    settings = {"RECAFFE_DEVICE": device, "PYTHONPATH": path}
    if cache:
        settings["RECAFFE_CACHE"] = str(cache)
    hosts = {RECAFFE: replace(ours, environment={**ours.environment, **settings})}
    if reason := why_missing("caffe"):
        log.warning("Caffe is left out: %s", reason)
        return hosts
    return hosts | {CAFFE: bench.host(CAFFE)}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.layers", description=__doc__)
    parser.add_argument("rows", nargs="?", default="", help="a regular expression for their names")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, help="default: all")
    parser.add_argument("--cache", type=Path, help="keep compiled kernels in this folder")
    flags = parser.parse_args(arguments)
    columns = [f"{name}, {figure}" for name in PASSES for figure in ("ms", "speed-up", "growth")]
    table = Table("Each layer at the larger size, and its speed-up over Caffe", columns)
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as folder, ExitStack() as stack:
        bench = Bench(Files(Path(folder)), threads=flags.threads)
        hosts = _hosts(bench, flags.device, flags.cache)
        race = Race(hosts, stack)
        rows = {
            pair[0].name: map(race.time, pair) for pair in zip(cases(1), cases(10), strict=True)
        }
        rows[_THUMBNAILS] = map(partial(_thumbnails, bench, hosts), (4000, 40_000))
        for name in filter(re.compile(flags.rows).search, rows):
            with bench.attempt(name):
                small, large = rows[name]
                table.rows[name] = _row(small, large)
                if found := list(complaints(small, large, against_caffe=flags.device == "cpu")):
                    raise EngineError("; ".join(found))
    print(table.with_summary().markdown())
    print(f"{len(bench.failures)} row(s) failed.")
    return 1 if bench.failures else 0


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    # Unwind when terminated, or stopped workers would be left behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
