"""What reading from LMDB adds to an epoch of examples/alexnet_fashion_mnist on a GPU.

The same steps run on constant input that is already on the device, and the two take turns.
Start-up is left out.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import alexnet, weights
from benchmarks.report import Row, Table
from recaffe.backends.base import Options
from recaffe.cli.flags import comma_list
from recaffe.cli.main import main as command
from recaffe.demo import datasets
from recaffe.errors import RecaffeError
from recaffe.formats.caffe.schema import pb
from recaffe.solver.solver import Solver
from tests.support import references

_BATCH = 128
_WARM_STEPS = 10


def _solvers(database: Path, device: str, options: Options) -> dict[str, Solver]:
    fed, constant = (alexnet._settings(str(database), _BATCH) for _ in range(2))
    reading = Solver(fed, device=device, options=options, exposes_blobs=False)
    shapes = {name: reading.net.blobs[name].shape for name in ("data", "label")}
    layer = pb.LayerParameter(name="input", type="Input", top=list(shapes))
    for shape in shapes.values():
        layer.input_param.shape.add(dim=shape)
    constant.net_param.layer[0].CopyFrom(layer)
    # At the example's rate, one batch would soon be fitted, and its gradients be zeros.
    constant.base_lr = 1e-6
    resting = Solver(constant, device=device, options=options, exposes_blobs=False)
    resting.net.blobs["data"].data_memory.assign(weights.random_input(shapes["data"]))
    resting.net.blobs["label"].data_memory.assign(np.arange(_BATCH, dtype=np.float32) % 10)
    return {"LMDB": reading, "Constant": resting}


def _race(solvers: dict[str, Solver], steps: int, rounds: int) -> Row:
    def seconds(solver: Solver, count: int) -> float:
        started = time.perf_counter()
        solver.step(count)
        solver.net.backend.synchronize()
        return time.perf_counter() - started

    for solver in solvers.values():
        seconds(solver, _WARM_STEPS)
    turns = [[seconds(solver, steps) for solver in solvers.values()] for _ in range(rounds)]
    fed, constant = map(statistics.median, zip(*turns, strict=True))
    return {"LMDB": fed, "Constant": constant, "Ratio": fed / constant}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.feeding", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", default=references.FASHION_MNIST, help="IDX files")
    add("--device", default="cuda:0", help="default: %(default)s")
    add("--precisions", type=comma_list, default="float32,bf16", help="default: %(default)s")
    add("--steps", type=int, default=469, help="of a turn (default: %(default)s, an epoch)")
    add("--rounds", type=int, default=3, help="turns for each (default: %(default)s)")
    flags = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as folder:
        database = Path(folder) / "train_lmdb"
        paths = [*datasets.find(flags.data)[:2], database]
        if status := command("convert_mnist_data", list(map(str, paths))):
            return status
        logging.disable(logging.INFO)
        rows = {
            name: _race(_solvers(database, flags.device, Options(name)), flags.steps, flags.rounds)
            for name in flags.precisions
        }
    title = f"AlexNet at 224x224: seconds for {flags.steps} batches of {_BATCH}"
    print(Table(title, ["LMDB", "Constant", "Ratio"], rows).markdown())
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RecaffeError as problem:
        sys.exit(str(problem))
