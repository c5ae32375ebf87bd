"""Threads that share one model, beside as many single-threaded processes with a model each.

python -m benchmarks.callers --nets mobilenet,resnet50
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil

import recaffe
from benchmarks.files import Files, Job
from benchmarks.report import Row, Table
from recaffe.cli.flags import comma_list
from recaffe.cores import thread_count


def calls_a_second(call: Callable[[], object], seconds: float) -> float:
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        call()
        count += 1
    return count / elapsed


def on_threads(call: Callable[[], object], callers: int, seconds: float) -> float:
    rates: list[float] = []
    threads = [
        threading.Thread(target=lambda: rates.append(calls_a_second(call, seconds)))
        for _ in range(callers)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sum(rates)


def streamed(model: recaffe.Model, x: np.ndarray, seconds: float) -> float:
    started = time.perf_counter()
    more = itertools.takewhile(
        lambda _: time.perf_counter() < started + seconds, itertools.repeat(x)
    )
    return sum(1 for _ in model.stream(more)) / (time.perf_counter() - started)


def serve(pipe: Connection, model: Path, weights: Path, data: Path) -> None:
    """A process with one thread, which answers a number of seconds with its rate."""
    loaded, x = recaffe.load(model, weights, threads=1), np.load(data)
    loaded(x)
    while seconds := pipe.recv():
        pipe.send(calls_a_second(lambda: loaded(x), seconds))


def compare(files: Files, name: str, callers: int, rounds: int, seconds: float) -> Row:
    job = Job(name, train=False)
    paths = files.model(job), files.caffemodel(name), files.data(job)
    process, x = psutil.Process(), np.load(paths[2])
    before = process.memory_info().rss
    model = recaffe.load(*paths[:2])
    model(x)
    alone = process.memory_info().rss
    on_threads(lambda: model(x), callers, max(seconds, 0.1 * callers))
    each_further = (process.memory_info().rss - alone) / max(callers - 1, 1)

    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in range(callers):
            ours, theirs = multiprocessing.Pipe()
            worker = multiprocessing.get_context("spawn").Process(
                target=serve, args=(theirs, *paths)
            )
            worker.start()
            stack.callback(worker.kill)
            pipes.append(ours)

        def on_processes() -> float:
            for pipe in pipes:
                pipe.send(seconds)
            return float(sum(pipe.recv() for pipe in pipes))

        on_processes()
        turns = [
            (
                on_processes(),
                on_threads(lambda: model(x), callers, seconds),
                streamed(model, x, seconds),
            )
            for _ in range(rounds)
        ]
    processes, threads, stream = map(statistics.median, zip(*turns, strict=True))
    shares = [turn[1] / turn[0] for turn in turns]
    return {
        "Processes": processes,
        "Threads": threads,
        "Stream": stream,
        "Threads / processes": statistics.median(shares),
        "Lowest": min(shares),
        "Highest": max(shares),
        "First caller, MB": (alone - before) / 1e6,
        "Each further, MB": each_further / 1e6,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.callers", description=__doc__)
    parser.add_argument("--nets", type=comma_list, default="mobilenet,resnet50")
    parser.add_argument("--callers", type=int, default=thread_count())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.0, help="of a turn")
    flags = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        files = Files(Path(folder))
        rows = {
            name: compare(files, name, flags.callers, flags.rounds, flags.seconds)
            for name in flags.nets
        }
    title = f"Images a second with {flags.callers} callers"
    print(Table(title, list(rows[flags.nets[0]]), rows).markdown())


if __name__ == "__main__":
    main()
