"""volume3d on whole scans at batch 1: time, peak memory, and whether the far corner is right.

At 448 cubed the first blob has more than 2^31 elements. The last of them lie in the far corner,
whose output is compared with the reference back end's for that corner alone. The exit status is 1
if that differs, or if a job fails or takes more than 20 GB.
"""

from __future__ import annotations

import argparse
import logging
import signal
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import recaffe
from benchmarks.bench import RECAFFE, TOLERANCES, Bench
from benchmarks.files import Files, Job
from benchmarks.processes import EngineError, run
from benchmarks.report import Row, Table, megabytes
from benchmarks.weights import Array
from tests.support.numbers import relative_error

MOST_BYTES = 20 * 10**9
# In voxels: the corner's side, and the part next to its cut faces that sees beyond them.
_CORNER, _MARGIN = 80, 48


def corner_error(files: Files, job: Job, output: Array) -> float:
    volume = np.load(files.data(job), mmap_mode="r")
    size = volume.shape[-1]
    side = min(size, _CORNER)
    model, weights = files.model(replace(job, size=side)), files.caffemodel(job.name)
    expected = recaffe.load(model, weights, device="reference")(volume[..., -side:, -side:, -side:])
    sound = (side - _MARGIN if side < size else side) * output.shape[-1] // size
    part = (..., *[slice(-sound, None)] * 3)
    return relative_error(output[part], expected[part])


def _memory(peak: int | None) -> Row:
    return {"Peak memory, MB": megabytes(peak)}


def infer(bench: Bench, size: int) -> Row:
    job = Job("volume3d", False, 1, size)
    with bench.start(RECAFFE, job) as worker:
        worker.round(0)
    error = corner_error(bench.files, job, worker.first_result)
    if error > TOLERANCES["f32"]:
        raise EngineError(f"the far corner is off the reference's by {error:.2g}")
    return {"Seconds a pass": worker.seconds, **_memory(worker.peak_bytes)}


def train(bench: Bench, size: int) -> Row:
    """Through `caffe train`, which keeps no blob for exposes_blobs."""
    solver = bench.files.solver(Job("volume3d", True, 1, size))
    done = run(bench.host(RECAFFE), "caffe", "train", f"--solver={solver}")
    return {"Seconds to start and take three steps": done.seconds, **_memory(done.peak_bytes)}


def _side(text: str) -> int:
    if not text.isdecimal() or not int(text) or int(text) % 8:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive multiple of 8")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.volumes", description=__doc__)
    parser.add_argument("--infer", type=_side, default=448, help="the side (default: %(default)s)")
    parser.add_argument("--train", type=_side, default=256, help="the side (default: %(default)s)")
    parser.add_argument("--threads", type=int, help="default: all")
    flags = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as folder:
        bench = Bench(Files(Path(folder)), threads=flags.threads)
        for title, job, size in (
            ("inference", infer, flags.infer),
            ("training", train, flags.train),
        ):
            with bench.attempt(f"volume3d {title}"):
                row = job(bench, size)
                table = Table(f"volume3d {title}", list(row), {f"{size} cubed": row})
                print(table.markdown(), flush=True)
                if 1e6 * (row["Peak memory, MB"] or 0) > MOST_BYTES:
                    raise EngineError(f"it took more than {MOST_BYTES / 1e9:g} GB")
    return 1 if bench.failures else 0


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    # Unwind when terminated, or stopped workers would be left behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
