"""Converting MNIST's IDX files and CIFAR-10's binary files into databases."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from recaffe.data import datum
from recaffe.errors import FileError
from recaffe.formats.databases import check_destination, create_database
from recaffe.formats.datasets import idx
from recaffe.formats.files import PathLike, read_bytes, reading
from recaffe.progress import progress

log = logging.getLogger(__name__)

RECORDS_PER_FILE = 10_000
_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])


def convert_mnist_data(
    images: PathLike,
    labels: PathLike,
    database: PathLike,
    *,
    backend: str = "lmdb",
    overwrite: bool = False,
    show_progress: bool = False,
) -> int:
    """Store a pair of IDX files, gzipped or not, and return the number of records."""
    pixels, classes = idx.open_pair(images, labels)
    _log_shape(pixels.shape)
    pairs = zip(chain.from_iterable(pixels.blocks()), classes.read().data, strict=True)
    records = (datum.pack_array(image[None], label) for image, label in pairs)
    return _write(database, backend, overwrite, show_progress, records, pixels.shape[0], digits=8)


def convert_mnist_siamese_data(
    images: PathLike,
    labels: PathLike,
    database: PathLike,
    *,
    backend: str = "leveldb",
    overwrite: bool = False,
    seed: int | None = None,
    show_progress: bool = False,
) -> int:
    """Store random pairs of images as two channels, labelled 1 if their classes are the same."""
    pixels, classes = idx.read_pair(images, labels)
    _log_shape(pixels.shape)
    pairs = np.random.default_rng(seed).integers(len(pixels), size=(len(pixels), 2))
    alike = classes[pairs[:, 0]] == classes[pairs[:, 1]]
    records = (datum.pack_array(pixels[pair], int(alike[i])) for i, pair in enumerate(pairs))
    return _write(database, backend, overwrite, show_progress, records, len(pixels), digits=8)


def convert_cifar_data(
    folder: PathLike,
    output: PathLike,
    *,
    backend: str = "lmdb",
    overwrite: bool = False,
    show_progress: bool = False,
) -> int:
    """Make cifar10_train_BACKEND and cifar10_test_BACKEND in `output`, and count their records."""
    training = [Path(folder, f"data_batch_{number}.bin") for number in range(1, 6)]
    sets = [
        ("Training", Path(output, f"cifar10_train_{backend}"), training),
        ("Testing", Path(output, f"cifar10_test_{backend}"), [Path(folder, "test_batch.bin")]),
    ]
    for _, database, files in sets:
        check_destination(database, overwrite)
        for file in files:
            _check(file)
    count = 0
    for title, database, files in sets:
        log.info("Writing %s data", title)
        records, total = _records(files), len(files) * RECORDS_PER_FILE
        count += _write(database, backend, overwrite, show_progress, records, total, digits=5)
    return count


def _log_shape(shape: tuple[int, ...]) -> None:
    log.info("A total of %d items.", shape[0])
    log.info("Rows: %d Cols: %d", *shape[1:])


def _write(
    path: PathLike,
    backend: str,
    overwrite: bool,
    show_progress: bool,
    records: Iterable[bytes],
    total: int,
    digits: int,
) -> int:
    """Write `total` records under their zero-padded numbers."""
    with (
        create_database(path, backend, overwrite) as writer,
        progress(str(path), total, show_progress) as advance,
    ):
        for index, record in enumerate(records):
            writer.put(b"%0*d" % (digits, index), record)
            advance(1)
    log.info("Processed %d files.", writer.count)
    return writer.count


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
