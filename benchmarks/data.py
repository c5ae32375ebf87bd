"""What the data costs: decoding beside training, converting, and growth with the set's size.

python -m benchmarks.data [--records N] [--batch N] [--rounds N]
"""

from __future__ import annotations

import argparse
import importlib
import logging
import re
import shutil
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from benchmarks import nets, weights
from benchmarks.bench import CAFFE, RECAFFE, Bench, log, missing
from benchmarks.files import SGD, Files
from benchmarks.processes import Finished, Host, Worker, alternate, run
from benchmarks.report import Row, Table, megabytes, ratio

if TYPE_CHECKING:
    from benchmarks.worker import Step

_RESIZE = ("--resize_height=256", "--resize_width=256")
# The size and type of the files, the flags, and how many times `records` there are.
_CONVERSIONS = {
    "500x375 JPEG, resized to 256x256": ("500x375.jpg", _RESIZE, 1),
    "500x375 JPEG, resized and encoded": ("500x375.jpg", (*_RESIZE, "--encoded"), 1),
    "256x256 JPEG, kept encoded": ("256x256.jpg", ("--encoded",), 1),
    "32x32 PNG, ten times as many": ("32x32.png", (), 10),
}
_SMALL_NET = """
layer { name: "pool" type: "Pooling" bottom: "data" top: "pool"
        pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
        inner_product_param { num_output: 10 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
"""


def _write_list(folder: Path, kind: str, records: int) -> Path:
    """A list that cycles through 50 files with about the detail of photographs."""
    width, height = map(int, kind.split(".")[0].split("x"))
    random = np.random.default_rng(0)
    for index in range(50):
        if not (path := folder / f"{index}-{kind}").exists():
            coarse = Image.fromarray(random.integers(256, size=(24, 32, 3), dtype=np.uint8))
            smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
            pixels = (smooth + random.normal(0, 6, (height, width, 1))).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(path, quality=90)
    listing = folder / "list.txt"
    listing.write_text("".join(f"{i % 50}-{kind} {i % 10}\n" for i in range(records)))
    return listing


def convert(
    bench: Bench, host: Host, kind: str, records: int, flags: Sequence[str]
) -> tuple[Finished, Path]:
    folder = bench.files.folder
    shutil.rmtree(database := folder / "database", ignore_errors=True)
    arguments = f"{folder}/", _write_list(folder, kind, records), database, *flags
    return run(host, "convert_imageset", *arguments), database


def _data_layer(database: Path, batch: int) -> str:
    return (
        'layer { name: "data" type: "Data" top: "data" top: "label" '
        f'data_param {{ source: "{database.as_posix()}" backend: LMDB batch_size: {batch} }} '
        "transform_param { crop_size: 227 mirror: true mean_value: 128 scale: 0.0135 } }"
    )


def _trainer(bench: Bench, name: str, net: str, factory: str, **keywords: Any) -> Worker:
    solver = bench.files.folder / f"{name}.prototxt"
    solver.write_text(
        f'net_param {{ {net} }}\nlr_policy: "fixed" base_lr: {SGD["lr"]} random_seed: 1\n'
        f"momentum: {SGD['momentum']} weight_decay: {SGD['weight_decay']}\n",
        "utf-8",
    )
    return Worker(bench.host(RECAFFE), f"benchmarks.data:{factory}", {"solver": solver, **keywords})


def training_step(solver: str) -> Step:
    """A worker's step. A net with inputs is given its one batch here, and never again."""
    trainer = importlib.import_module("caffe").get_solver(solver)
    blobs = trainer.net.blobs
    if trainer.net.inputs:
        blobs["data"].data[...] = weights.random_input(tuple(blobs["data"].shape))
        blobs["label"].data[...] = np.arange(blobs["label"].count) % 10

    def step() -> float:
        trainer.step(1)
        return float(blobs["loss"].data)

    return step


def training_memory(solver: str, steps: int) -> Step:
    """A worker's step, which gives the most memory it used, mapped files aside. Linux only."""
    step = training_step(solver)

    def anonymous_bytes() -> int:
        step()
        return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    return lambda: max(anonymous_bytes() for _ in range(steps))


def overlap(bench: Bench, records: int, batch: int) -> Table:
    _, database = convert(bench, bench.host(RECAFFE), "256x256.jpg", records, ["--encoded"])
    constant = nets.definition("caffenet", train=True, batch=batch)
    title, _, *layers = constant.splitlines()
    decoded = "\n".join([title, _data_layer(database, batch), *layers])
    with (
        _trainer(bench, "constant", constant, "training_step") as first,
        _trainer(bench, "decoded", decoded, "training_step") as second,
    ):
        for error in alternate([first, second], bench.rounds or 5, bench.seconds).values():
            raise error
    row: Row = {
        "Constant input": 1e3 * first.seconds,
        "LMDB of 256x256 JPEGs": 1e3 * second.seconds,
    }
    row["Speed, % of constant"] = 100 * first.seconds / second.seconds
    return Table("A training step: milliseconds", list(row), {f"CaffeNet, {batch}": row})


def conversion(bench: Bench, records: int) -> Table:
    rows: dict[str, Row] = {}
    for title, (kind, flags, times) in _CONVERSIONS.items():
        log.info(title)
        seconds = defaultdict(list)
        for _ in range(bench.rounds or 2):
            for contender in bench.present(RECAFFE, CAFFE):
                done, _ = convert(bench, bench.host(contender), kind, times * records, flags)
                seconds[contender.label].append(done.seconds)
        row = rows[title] = {label: statistics.median(all_) for label, all_ in seconds.items()}
        row["Peer / recaffe"] = ratio(row.get(CAFFE.label), row[RECAFFE.label])
    title = f"convert_imageset, {records:,} images: seconds"
    return Table(title, [RECAFFE.label, CAFFE.label, "Peer / recaffe"], rows)


def growth(bench: Bench, records: int, batch: int) -> Table:
    rows: dict[str, Row] = defaultdict(dict)
    columns = {f"{count:,} records": count for count in (records, 10 * records)}
    for column, count in columns.items():
        log.info(column)
        done, database = convert(bench, bench.host(RECAFFE), "256x256.jpg", count, ["--encoded"])
        rows["Conversion, seconds"][column] = done.seconds
        rows["Conversion's peak memory, main process, MB"][column] = megabytes(done.peak_bytes)
        if sys.platform == "linux":
            net, steps = _data_layer(database, batch) + _SMALL_NET, -(-count // batch)
            with _trainer(bench, "epoch", net, "training_memory", steps=steps) as worker:
                peak = megabytes(int(worker.first_result))
            rows["An epoch's peak memory, mapped pages aside, MB"][column] = peak
    for row in rows.values():
        small, large = row.values()
        row["Ratio"] = ratio(large, small)
    return Table("Ten times the 256x256 JPEGs", [*columns, "Ratio"], dict(rows))


def tables(bench: Bench, records: int, batch: int) -> Iterator[Table]:
    with bench.attempt("Conversion"):
        yield conversion(bench, records)
    with bench.attempt("Growth"):
        yield growth(bench, records, batch)
    with bench.attempt("Training"):
        yield overlap(bench, records, batch)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.data", description=__doc__)
    parser.add_argument("--records", type=int, default=2000, help="default: %(default)s")
    parser.add_argument("--batch", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=2, help="of a turn at training")
    flags = parser.parse_args(arguments)
    if reason := missing("caffe"):
        log.warning("%s is left out: %s", CAFFE.label, reason)
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as folder:
        engines = ["recaffe"] if reason else ["recaffe", "caffe"]
        bench = Bench(Files(Path(folder)), engines, rounds=flags.rounds, seconds=flags.seconds)
        for table in tables(bench, flags.records, flags.batch):
            print(table.markdown(), flush=True)
    return 1 if bench.failures else 0


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    # Unwind when terminated, or stopped workers would be left behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
