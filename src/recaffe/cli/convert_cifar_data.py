"""Convert CIFAR-10's binary version into cifar10_train_BACKEND and cifar10_test_BACKEND."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from recaffe.cli import conversion
from recaffe.cli.flags import Parser
from recaffe.errors import FileError
from recaffe.formats import datum
from recaffe.formats.databases import BACKENDS, check_destination
from recaffe.formats.files import read_bytes, reading

log = logging.getLogger(__name__)

RECORDS_PER_FILE = 10_000
_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])


def add_flags(parser: Parser) -> None:
    parser.add_argument("input", metavar="INDIR", type=Path, help="the folder of .bin files")
    parser.add_argument("output", metavar="OUTDIR", type=Path, help="where the databases go")
    parser.add_argument("backend", metavar="BACKEND", choices=BACKENDS, help="lmdb or leveldb")
    conversion.add_overwrite_flag(parser)


def run(flags: argparse.Namespace) -> None:
    training = [flags.input / f"data_batch_{number}.bin" for number in range(1, 6)]
    sets = [
        ("Training", flags.output / f"cifar10_train_{flags.backend}", training),
        (
            "Testing",
            flags.output / f"cifar10_test_{flags.backend}",
            [flags.input / "test_batch.bin"],
        ),
    ]
    for _, database, files in sets:
        check_destination(database, flags.overwrite)
        for file in files:
            _check(file)
    for title, database, files in sets:
        log.info("Writing %s data", title)
        total = len(files) * RECORDS_PER_FILE
        conversion.write_numbered(
            database, flags.backend, flags.overwrite, _records(files), total, digits=5
        )


def _check(file: Path) -> None:
    if not file.exists() and file.with_suffix("").exists():
        raise FileError(f"{file.parent} holds CIFAR-10's Python version. Get the binary version.")
    with reading(file, "CIFAR-10 file"):
        size = file.stat().st_size
    expected = RECORDS_PER_FILE * _RECORD.itemsize
    if size != expected:
        raise FileError(
            f"{file} is {'truncated' if size < expected else 'too long'}: {RECORDS_PER_FILE:,} "
            f"images take {expected:,} bytes, and it holds {size:,}. Download it again."
        )


def _records(files: list[Path]) -> Iterator[bytes]:
    for number, file in enumerate(files, 1):
        if len(files) > 1:
            log.info("Training Batch %d", number)
        records = np.frombuffer(read_bytes(file, "CIFAR-10 file"), _RECORD)
        yield from map(datum.pack_array, records["image"], records["label"].tolist())
