"""Data-parallel training: two one-core ranks against one, and what that implies for a cluster.

python -m benchmarks.scaling [--net NAME] [--batch N] [--steps N] [--rounds N]
python -m benchmarks.scaling --two-hosts    # LeNet on Fashion-MNIST, over TCP. Linux only.
"""

from __future__ import annotations

import argparse
import logging
import re
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import nets
from benchmarks.bench import RECAFFE, Bench, log
from benchmarks.files import SGD, Files
from benchmarks.processes import run
from benchmarks.report import Row, Table, megabytes
from benchmarks.scenarios import last_accuracy, set_up_lenet

TWO_HOSTS = Path(__file__).with_name("two_hosts.sh")
# The first step compiles, and the second still touches new memory.
_WARM_UP = 2
# The number of processes, and their flags. The copies show what sharing a machine costs by itself.
_ONE, _TWO = "One rank", "Two ranks"
_JOBS = {
    _ONE: (1, ()),
    "Two separate copies": (2, ("--nodistributed",)),
    _TWO: (2, ()),
    "Two ranks, bf16 gradients": (2, ("--gradient_precision=bf16",)),
}
_GIGABITS = (1, 10, 25, 100)
_NODES = (2, 8, 64)


def _write_solver(folder: Path, name: str, batch: int | None, steps: int) -> tuple[Path, int]:
    """A solver on generated input, and its batch size."""
    layers = nets.layers(name, True, batch)
    shapes = "".join(
        f"shape {{ dim: {list(shape)} }} " for shape in (layers[0].shape, nets.label_shape(layers))
    )
    source = (
        'layer { name: "data" type: "DummyData" top: "data" top: "label" dummy_data_param { '
        + shapes
        + 'data_filler { type: "uniform" min: -1 } data_filler { type: "constant" } } }'
    )
    title, _, *rest = nets.definition(name, train=True, batch=batch).splitlines()
    net = "\n".join([title, source, *rest])
    (solver := folder / "solver.prototxt").write_text(
        f'net_param {{ {net} }}\nlr_policy: "fixed" base_lr: {SGD["lr"]} random_seed: 1\n'
        f"momentum: {SGD['momentum']} weight_decay: {SGD['weight_decay']}\n"
        f"max_iter: {_WARM_UP + steps} display: 1 snapshot_after_train: false\n"
    )
    return solver, layers[0].shape[0]


def estimated_efficiency(seconds: float, size: int, gigabits: float, nodes: int) -> float:
    """A ring sends 2(n - 1)/n of the bytes down each link. None of that is taken as hidden."""
    return seconds / (seconds + 2 * (nodes - 1) / nodes * 8 * size / (gigabits * 1e9))


def scaling(bench: Bench, name: str, batch: int | None, steps: int) -> Iterator[Table]:
    host = bench.host(RECAFFE)
    solver, batch = _write_solver(bench.files.folder, name, batch, steps)
    times, logs = defaultdict(list), {}
    for turn in range(bench.rounds or 3):
        for title in list(_JOBS)[:: -1 if turn % 2 else 1]:
            log.info(title)
            count, flags = _JOBS[title]
            words = host.tools / "caffe", "train", f"--solver={solver}", *flags
            logs[title] = run(host, "mpiexec", "-n", count, *words).log
            speeds = re.findall(r"Iteration (\d+) \((\S+) iter/s", logs[title])
            times[title] += [1 / float(speed) for step, speed in speeds if int(step) >= _WARM_UP]
    seconds = {title: statistics.median(times[title]) for title in _JOBS}
    rows: dict[str, Row] = {
        title: {
            "Step, ms": 1e3 * step,
            "Images a second": _JOBS[title][0] * batch / step,
            "Efficiency, %": 100 * seconds[_ONE] / step,
        }
        for title, step in seconds.items()
    }
    yield Table(f"{name}, batch {batch} and one core a rank", list(rows[_ONE]), rows)

    size = int(re.findall(r"average (\d+) bytes", logs[_TWO])[0])
    estimates: dict[str, Row] = {
        f"{gigabits} Gbit/s": {
            f"{nodes} nodes": 100 * estimated_efficiency(seconds[_ONE], size, gigabits, nodes)
            for nodes in _NODES
        }
        for gigabits in _GIGABITS
    }
    yield Table(
        f"Estimated efficiency, %, for steps of {seconds[_ONE]:.3g} s and {size / 1e6:.3g} MB",
        [f"{nodes} nodes" for nodes in _NODES],
        estimates,
    )


def two_hosts(bench: Bench, iterations: int) -> Iterator[Table]:
    """BVLC's LeNet example, with each rank in a network namespace of its own."""
    host, folder = bench.host(RECAFFE), set_up_lenet(bench, RECAFFE, iterations)
    words = host.tools / "caffe", "train", "--solver=examples/mnist/lenet_solver.prototxt"
    done = run(host, TWO_HOSTS, host.tools / "mpiexec", *words, cwd=folder)
    row: Row = {
        "Test accuracy": last_accuracy(done.log),
        "Seconds": done.seconds,
        "Sent by a rank, MB": megabytes(int(re.findall(r"Bytes sent: (\d+)", done.log)[0])),
    }
    yield Table("LeNet on Fashion-MNIST", list(row), {f"Two hosts, {iterations:,} iterations": row})


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    add = parser.add_argument
    add("--net", choices=nets.NAMES, default="resnet50", help="default: %(default)s")
    add("--batch", type=int, help="of each rank (default: the net's own)")
    add("--steps", type=int, help="timed in each turn (default: 5, or 10,000 on two hosts)")
    add("--rounds", type=int, help="turns for each job (default: 3)")
    add("--two-hosts", action="store_true", help="train LeNet across two network namespaces")
    flags = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as folder:
        bench = Bench(Files(Path(folder)), ["recaffe"], rounds=flags.rounds, threads=1)
        with bench.attempt("Training"):
            if flags.two_hosts:
                tables = two_hosts(bench, flags.steps or 10_000)
            else:
                tables = scaling(bench, flags.net, flags.batch, flags.steps or 5)
            for table in tables:
                print(table.markdown(), flush=True)
    return 1 if bench.failures else 0


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    # Unwind when terminated, or stopped workers would be left behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
