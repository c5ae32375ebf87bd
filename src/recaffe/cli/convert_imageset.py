"""Convert a list of images into a database, on all cores.

Each line of LIST is a file under ROOT, a space and a label: `cats/tom.jpg 0`.
"""

import argparse
import logging
import math
import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.cli import conversion
from recaffe.cli.flags import Parser, at_least
from recaffe.cli.progress import progress
from recaffe.data.processes import map_on_processes
from recaffe.data.threads import map_on_threads
from recaffe.errors import DataError, FileError
from recaffe.formats import datum, images
from recaffe.formats.databases import MAX_KEY_BYTES, create_database
from recaffe.formats.files import read_bytes
from recaffe.formats.lists import Entry, ImageList, find_file

log = logging.getLogger(__name__)

# Fewer images than this are done before worker processes would have started.
IMAGES_WORTH_PROCESSES = 500
_JOB_BYTES = 1 << 20


def add_flags(parser: Parser) -> None:
    parser.add_argument("root", metavar="ROOT", help="the folder that the names are relative to")
    parser.add_argument("list", metavar="LIST", help="the list of names and labels")
    conversion.add_output_arguments(parser)
    parser.add_switch("gray", "store one channel, not three")
    parser.add_switch("shuffle", "store the images in a random order")
    parser.add_argument("--seed", type=at_least(0), help="shuffle the same way on every run")
    for side in ("width", "height"):
        parser.add_argument(
            f"--resize_{side}", type=int, default=0, metavar="N", help=f"resize to this {side}"
        )
    parser.add_switch("check_size", "fail unless all images have one size")
    parser.add_switch("encoded", "store image files, which are smaller than pixels")
    parser.add_argument(
        "--encode_type",
        type=lambda text: text.lower().lstrip("."),
        choices=["", *images.ENCODINGS],
        metavar="TYPE",
        help="store image files of this type: jpg, png, webp...",
    )
    parser.add_switch("strict", "fail at an image that cannot be read, rather than skip it")


class Record(NamedTuple):
    value: bytes
    shape: tuple[int, ...]


def run(flags: argparse.Namespace) -> None:
    convert(flags, ImageList(flags.list, flags.root), Converter(flags))


def convert(flags: argparse.Namespace, listing: ImageList, converter: "Converter") -> None:
    order = np.arange(len(listing))
    if flags.shuffle:
        log.info("Shuffling data")
        np.random.default_rng(flags.seed).shuffle(order)
    elif listing.is_sorted_by_class():
        log.warning(
            "%s is sorted by class, so batches will hold one class each and training will go "
            "badly. For a training set, pass --shuffle.",
            flags.list,
        )
    log.info("A total of %d images.", len(listing))
    if flags.encode_type and not flags.encoded:
        log.info("encode_type specified, assuming encoded=true.")
    results = _convert_all(converter, listing, order)
    with create_database(flags.database, flags.backend, flags.overwrite) as writer:
        for key, value in _usable(results, listing, flags):
            writer.put(key, value)
            if writer.count % 1000 == 0:
                log.info("Processed %d files.", writer.count)
        if not writer.count:
            raise DataError(
                f"None of the {len(listing)} images in {flags.list} could be read, so no database "
                f"was made. Is {flags.root!r} the folder that their names are relative to?"
            )
    if writer.count % 1000:
        log.info("Processed %d files.", writer.count)
    if skipped := len(listing) - writer.count:
        message = "Skipped %d of %d images, as logged above. --strict makes that an error."
        log.warning(message, skipped, len(listing))


class Converter:
    def __init__(self, flags: argparse.Namespace) -> None:
        size = (flags.resize_height, flags.resize_width)
        if min(size) <= 0 < max(size):
            log.warning("Not resizing: that needs both --resize_height and --resize_width.")
        self.decoder = images.Decoder(1 if flags.gray else 3, size if min(size) > 0 else None)
        self.flags = flags

    def __call__(self, entries: list[Entry]) -> list[Record | str]:
        """Each image's record, or the reason that it has none."""
        return [self._convert(entry) for entry in entries]

    def _convert(self, entry: Entry) -> Record | str:
        path = find_file(self.flags.root, entry.name)
        if path is None:
            return "there is no such file"
        try:
            return self.record(entry, read_bytes(path, "image"), path)
        except (DataError, FileError) as error:
            return str(error).removeprefix(f"{path}: ").removesuffix(".")

    def record(self, entry: Entry, contents: bytes, path: str) -> Record:
        decoded = self.decoder.decode_fully(contents, path)
        return self.pack(entry, contents, path, decoded, bool(self.decoder.size))

    def pack(
        self, entry: Entry, contents: bytes, path: str, decoded: images.Decoded, resized: bool
    ) -> Record:
        if self.flags.encoded or self.flags.encode_type:
            value = datum.pack_file(self._encode(contents, decoded, path, resized), entry.label)
        else:
            value = datum.pack_array(decoded.pixels, entry.label)
        return Record(value, decoded.pixels.shape)

    def _encode(self, contents: bytes, decoded: images.Decoded, path: str, resized: bool) -> bytes:
        asked = self.flags.encode_type
        if resized:
            own = os.path.splitext(path)[1][1:].lower()
            return images.encode(
                decoded.pixels, asked or (own if own in images.ENCODINGS else "png")
            )
        same_type = not asked or images.ENCODINGS[asked][0] == decoded.stored_format
        if same_type and (decoded.stored_channels == 1) == self.flags.gray:
            return contents
        return images.encode(decoded.pixels, asked or "png")


def _convert_all(
    converter: Converter, listing: ImageList, order: NDArray[np.int64]
) -> Iterator[tuple[Entry, Record | str]]:
    started: deque[Entry] = deque()
    largest = 0

    def jobs() -> Iterator[list[Entry]]:
        # Small images go many to a job, to spread its cost, and large ones singly, to save memory.
        indices = iter(order)
        while job := list(islice(indices, min(1 + _JOB_BYTES // largest, 128) if largest else 1)):
            entries = [listing[index] for index in job]
            started.extend(entries)
            yield entries

    spread = map_on_processes if len(order) >= IMAGES_WORTH_PROCESSES else map_on_threads
    for records in spread(converter, jobs()):
        for record in records:
            if isinstance(record, Record):
                largest = max(largest, math.prod(record.shape))
            yield started.popleft(), record


def _usable(
    results: Iterator[tuple[Entry, Record | str]], listing: ImageList, flags: argparse.Namespace
) -> Iterator[tuple[bytes, bytes]]:
    """Keys and values, less the images that are skipped."""
    first: tuple[Entry, tuple[int, ...]] | None = None
    mixed = False
    with progress(flags.database, len(listing)) as advance:
        for position, (entry, record) in enumerate(results):
            advance(1)
            if isinstance(record, str):
                if flags.strict:
                    raise DataError(f"{listing.describe(entry)}: {record}.")
                log.error("Could not open or find file %s: %s.", listing.describe(entry), record)
                continue
            first = first or (entry, record.shape)
            # Detection sets are resized as they are read.
            if record.shape != first[1] and not mixed and (flags.check_size or not entry.partner):
                mixed = True
                message = (
                    f"{listing.describe(entry)} is {datum.describe_shape(record.shape)}, but "
                    f"{first[0].name} is {datum.describe_shape(first[1])}. Mixed sizes have no "
                    "mean image, and train only if cropped or resized. "
                    "Pass --resize_height and --resize_width."
                )
                if flags.check_size:
                    raise DataError(message)
                log.warning("%s", message)
            key = f"{position:08d}_{entry.name}".replace("\\", "/").encode()
            # The number alone makes a key unique, so a very long name can be cut.
            yield key[:MAX_KEY_BYTES], record.value
