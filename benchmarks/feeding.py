"""Training as `caffe train` runs it, from an LMDB of 256x256 records, beside the synthetic step.

Records are raw or JPEG, and are cropped, mirrored and centred by a mean image. The synthetic step
has its batch on the device already. They take turns, and start-up is left out.
"""

from __future__ import annotations

import argparse
import itertools
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.files import Files, Job
from benchmarks.gpu import BATCHES, USUAL_BATCH
from benchmarks.report import Row, Table
from recaffe import glog
from recaffe.backends.base import Options
from recaffe.cli.flags import comma_list
from recaffe.data import datum
from recaffe.errors import RecaffeError
from recaffe.formats.caffe.blobs import write_blob
from recaffe.formats.caffe.prototxt import read_net, read_solver
from recaffe.formats.caffe.schema import pb
from recaffe.formats.databases import create_database
from recaffe.solver.solver import Solver
from recaffe.vision.decode import encode
from recaffe.vision.resize import resize

_SHAPE = (3, 256, 256)
_PICTURES = 64
_DISPLAY = 20
# Enough to empty the queue of batches that filled while another had its turn.
_WARM_STEPS = 12


def _write_databases(folder: Path, records: int) -> dict[str, Path]:
    random = np.random.default_rng(0)
    # Blotches under fine grain, which compress about as photographs do.
    blotches = random.integers(20, 236, (_PICTURES, 3, 24, 24), np.uint8)
    grain = random.integers(0, 16, (_PICTURES, 1, *_SHAPE[1:]), np.uint8)
    pictures = np.array([resize(x, *_SHAPE[1:]) for x in blotches]) + grain
    write_blob(folder / "mean.binaryproto", pictures.mean(0, keepdims=True))
    kinds = {
        "Raw": [datum.pack_array(x, label) for label, x in enumerate(pictures)],
        "JPEG": [datum.pack_file(encode(x, "jpg"), label) for label, x in enumerate(pictures)],
    }
    for kind, values in kinds.items():
        with create_database(folder / kind) as writer:
            for number, value in zip(range(records), itertools.cycle(values)):
                writer.put(b"%08d" % number, value)
        print(f"{kind} records have {statistics.mean(map(len, values)) / 1e3:.0f} kB.\n")
    return {kind: folder / kind for kind in kinds}


def _solver(files: Files, job: Job, database: Path | None, device: str, precision: str) -> Solver:
    settings = read_solver(files.solver(job))
    settings.display = _DISPLAY
    settings.ClearField("net")
    settings.net_param.CopyFrom(read_net(files.model(job)))
    batch, _, side, _ = job.layers[0].shape
    if database:
        layer = pb.LayerParameter(name="data", type="Data", top=["data", "label"])
        layer.data_param.source, layer.data_param.batch_size = str(database), batch
        transform = layer.transform_param
        transform.crop_size, transform.mirror, transform.scale = side, True, 1 / 64
        transform.mean_file = str(files.folder / "mean.binaryproto")
        settings.net_param.layer[0].CopyFrom(layer)
    solver = Solver(settings, device=device, options=Options(precision), exposes_blobs=False)
    if not database:
        solver.net.blobs["data"].assign(np.load(files.data(job)))
        solver.net.blobs["label"].assign(np.load(files.label(job)))
    return solver


def _race(solvers: dict[str, Solver], batch: int, steps: int, rounds: int) -> Row:
    def rate(solver: Solver) -> float:
        solver.step(_WARM_STEPS)
        started = time.perf_counter()
        solver.step(steps)
        solver.net.backend.synchronize()
        return steps * batch / (time.perf_counter() - started)

    for solver in solvers.values():
        solver.step(steps)
    turns = [{name: rate(solver) for name, solver in solvers.items()} for _ in range(rounds)]
    rates = {name: statistics.median(turn[name] for turn in turns) for name in solvers}
    shares = {f"{name}, %": 100 * rates[name] / rates["Synthetic"] for name in [*solvers][1:]}
    return {**rates, **shares}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.feeding", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda:0", help="default: %(default)s")
    add("--nets", type=comma_list, default="resnet50,caffenet", help="default: %(default)s")
    add("--precisions", type=comma_list, default="bf16", help="default: %(default)s")
    add("--batch", type=int, help=f"default: {USUAL_BATCH}, but {BATCHES}")
    add("--records", type=int, default=4096, help="in each database (default: %(default)s)")
    add("--steps", type=int, default=60, help="of a turn (default: %(default)s)")
    add("--rounds", type=int, default=3, help="turns for each (default: %(default)s)")
    flags = parser.parse_args(arguments)
    glog.LOGGER.setLevel(logging.WARNING)
    rows: dict[str, Row] = {}
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as folder:
        files = Files(Path(folder))
        sources = {"Synthetic": None, **_write_databases(files.folder, flags.records)}
        for name, precision in itertools.product(flags.nets, flags.precisions):
            batch = flags.batch or BATCHES.get(name, USUAL_BATCH)
            job = Job(name, True, batch)
            solvers = {
                kind: _solver(files, job, path, flags.device, precision)
                for kind, path in sources.items()
            }
            rows[f"{job}, {precision}"] = _race(solvers, batch, flags.steps, flags.rounds)
    title = "Images a second, and as a share of the synthetic step's (net, batch)"
    print(Table(title, list(next(iter(rows.values()))), rows).markdown())
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RecaffeError as problem:
        sys.exit(str(problem))
