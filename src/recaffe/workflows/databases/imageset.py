"""Converting a list of images into a database, on all cores."""

from __future__ import annotations

import logging
import math
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.data import datum
from recaffe.data.processes import map_on_processes
from recaffe.data.threads import map_on_threads
from recaffe.errors import DataError, FileError, UsageError
from recaffe.formats.databases import MAX_KEY_BYTES, create_database
from recaffe.formats.datasets.lists import Entry, ImageList, find_file
from recaffe.formats.files import PathLike, read_bytes
from recaffe.progress import progress
from recaffe.vision import decode

log = logging.getLogger(__name__)

# Fewer images than this are done before worker processes would have started.
IMAGES_WORTH_PROCESSES = 500
_JOB_BYTES = 1 << 20
_SMALL_FILE_BYTES = 32 << 10
# More thumbnails at once would need buffers that malloc takes from the system each time.
_STACKED_IMAGES = 16
# Windows would translate line ends, and elsewhere a pipe would wait for a writer.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


@dataclass(frozen=True)
class ImageJob:
    """What to convert, and how. The fields are the flags of the tool `convert_imageset`."""

    root: str
    list_file: PathLike
    database: PathLike
    backend: str = "lmdb"
    overwrite: bool = False
    gray: bool = False
    shuffle: bool = False
    seed: int | None = None
    resize_height: int = 0
    resize_width: int = 0
    check_size: bool = False
    encoded: bool = False
    encode_type: str | None = None
    strict: bool = False
    show_progress: bool = False

    def __post_init__(self) -> None:
        if self.encode_type and self.encode_type not in decode.ENCODINGS:
            known = ", ".join(decode.ENCODINGS)
            raise UsageError(f"encode_type is one of {known}, not {self.encode_type!r}")


class Record(NamedTuple):
    value: bytes
    shape: tuple[int, ...]


def convert_imageset(
    root: PathLike, list_file: PathLike, database: PathLike, **settings: Any
) -> int:
    """Store the images that a list names under `root`, and return how many were stored.

    The keywords are the tool's flags, such as `resize_height=256` and `shuffle=True`.
    """
    job = ImageJob(os.fspath(root), list_file, database, **settings)
    return write_images(ImageList(list_file, job.root), Converter(job))


def write_images(listing: ImageList, converter: Converter) -> int:
    """Make the converter's database of the listed images, and return how many it holds."""
    job = converter.job
    order = np.arange(len(listing))
    if job.shuffle:
        log.info("Shuffling data")
        np.random.default_rng(job.seed).shuffle(order)
    elif listing.is_sorted_by_class():
        log.warning(
            "%s is sorted by class, so batches will hold one class each and training will go "
            "badly. For a training set, pass --shuffle.",
            job.list_file,
        )
    log.info("A total of %d images.", len(listing))
    if job.encode_type and not job.encoded:
        log.info("encode_type specified, assuming encoded=true.")
    results = _convert_all(converter, listing, order)
    with create_database(job.database, job.backend, job.overwrite) as writer:
        for key, value in _usable(results, listing, job):
            writer.put(key, value)
            if writer.count % 1000 == 0:
                log.info("Processed %d files.", writer.count)
        if not writer.count:
            raise DataError(
                f"None of the {len(listing)} images in {job.list_file} could be read, so no "
                f"database was made. Is {job.root!r} the folder that their names are "
                "relative to?"
            )
    if writer.count % 1000:
        log.info("Processed %d files.", writer.count)
    if skipped := len(listing) - writer.count:
        message = "Skipped %d of %d images, as logged above. --strict makes that an error."
        log.warning(message, skipped, len(listing))
    return writer.count


class Converter:
    """Makes the record of each image. It is sent to the worker processes."""

    def __init__(self, job: ImageJob) -> None:
        size = (job.resize_height, job.resize_width)
        if min(size) <= 0 < max(size):
            log.warning("Not resizing: that needs both --resize_height and --resize_width.")
        self.decoder = decode.Decoder(1 if job.gray else 3, size if min(size) > 0 else None)
        self.job = job

    def __call__(self, entries: list[Entry]) -> list[Record | str]:
        """Each image's record, or the reason that it has none."""
        records = []
        for start in range(0, len(entries), _STACKED_IMAGES):
            part = entries[start : start + _STACKED_IMAGES]
            small = [_read_if_small(self.job.root + entry.name) for entry in part]
            decoded = self.decoder.decode_thumbnails(small)
            records += [self._convert(e, small[n], decoded.get(n)) for n, e in enumerate(part)]
        return records

    def _convert(
        self, entry: Entry, contents: bytes, decoded: decode.Decoded | None
    ) -> Record | str:
        path = self.job.root + entry.name if contents else find_file(self.job.root, entry.name)
        if path is None:
            return "there is no such file"
        try:
            contents = contents or read_bytes(path, "image")
            decoded = decoded or self.decoder.decode_fully(contents, path)
            return self.record(entry, contents, path, decoded)
        except (DataError, FileError) as error:
            return str(error).removeprefix(f"{path}: ").removesuffix(".")

    def record(self, entry: Entry, contents: bytes, path: str, decoded: decode.Decoded) -> Record:
        return self.pack(entry, contents, path, decoded, bool(self.decoder.size))

    def pack(
        self, entry: Entry, contents: bytes, path: str, decoded: decode.Decoded, resized: bool
    ) -> Record:
        if self.job.encoded or self.job.encode_type:
            value = datum.pack_file(self._encode(contents, decoded, path, resized), entry.label)
        else:
            value = datum.pack_array(decoded.pixels, entry.label)
        return Record(value, decoded.pixels.shape)

    def _encode(self, contents: bytes, decoded: decode.Decoded, path: str, resized: bool) -> bytes:
        asked = self.job.encode_type
        if resized:
            own = os.path.splitext(path)[1][1:].lower()
            return decode.encode(
                decoded.pixels, asked or (own if own in decode.ENCODINGS else "png")
            )
        same_type = not asked or decode.ENCODINGS[asked][0] == decoded.stored_format
        if same_type and (decoded.stored_channels == 1) == self.job.gray:
            return contents
        return decode.encode(decoded.pixels, asked or "png")


def _read_if_small(path: str) -> bytes:
    """A small file's contents, in the fewest system calls. Empty for anything else."""
    try:
        descriptor = os.open(path, _OPEN_FLAGS)
        try:
            contents = os.read(descriptor, _SMALL_FILE_BYTES)
            return b"" if os.read(descriptor, 1) else contents
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return b""


def _convert_all(
    converter: Converter, listing: ImageList, order: NDArray[np.int64]
) -> Iterator[tuple[Entry, Record | str]]:
    started: deque[Entry] = deque()
    largest = 0

    def jobs() -> Iterator[list[Entry]]:
        # Small images go many to a job, to spread its cost, and large ones singly, to save memory.
        indices = map(int, order)
        while part := list(islice(indices, min(1 + _JOB_BYTES // largest, 128) if largest else 1)):
            entries = [listing[index] for index in part]
            started.extend(entries)
            yield entries

    spread = map_on_processes if len(order) >= IMAGES_WORTH_PROCESSES else map_on_threads
    for records in spread(converter, jobs()):
        for record in records:
            if isinstance(record, Record):
                largest = max(largest, math.prod(record.shape))
            yield started.popleft(), record


def _usable(
    results: Iterator[tuple[Entry, Record | str]], listing: ImageList, job: ImageJob
) -> Iterator[tuple[bytes, bytes]]:
    """Keys and values, less the images that are skipped."""
    first: tuple[Entry, tuple[int, ...]] | None = None
    mixed = False
    # The workers start with the first result, and cannot fork once the bar has its thread.
    results = chain([next(results)], results)
    with progress(os.fspath(job.database), len(listing), job.show_progress) as advance:
        for position, (entry, record) in enumerate(results):
            advance(1)
            if isinstance(record, str):
                if job.strict:
                    raise DataError(f"{listing.describe(entry)}: {record}.")
                log.error("Could not open or find file %s: %s.", listing.describe(entry), record)
                continue
            first = first or (entry, record.shape)
            # Detection sets are resized as they are read.
            if record.shape != first[1] and not mixed and (job.check_size or not entry.partner):
                mixed = True
                message = (
                    f"{listing.describe(entry)} is {datum.describe_shape(record.shape)}, but "
                    f"{first[0].name} is {datum.describe_shape(first[1])}. Mixed sizes have no "
                    "mean image, and train only if cropped or resized. "
                    "Pass --resize_height and --resize_width."
                )
                if job.check_size:
                    raise DataError(message)
                log.warning("%s", message)
            key = f"{position:08d}_{entry.name}".replace("\\", "/").encode()
            # The number alone makes a key unique, so a very long name can be cut.
            yield key[:MAX_KEY_BYTES], record.value
