"""Compute the mean image of a database, for `transform_param { mean_file }`."""

import argparse
import logging
import math

import numpy as np
from numpy.typing import NDArray

from recaffe.cli.flags import Parser
from recaffe.cli.progress import progress
from recaffe.data.database import DatabaseImages
from recaffe.data.threads import map_on_threads
from recaffe.errors import DataError
from recaffe.formats.blobs import write_blob
from recaffe.formats.databases import BACKENDS
from recaffe.formats.datum import describe_shape

log = logging.getLogger(__name__)

_VALUES_PER_JOB = 4 << 20


def add_flags(parser: Parser) -> None:
    parser.add_argument("database", metavar="DB", help="an LMDB or LevelDB of images of one size")
    parser.add_argument("output", metavar="OUT", nargs="?", help="the .binaryproto file to write")
    parser.add_argument("--backend", choices=BACKENDS, help="unused: the database's files tell")


def run(flags: argparse.Namespace) -> None:
    records = DatabaseImages(flags.database)
    count, shape = len(records), records.shape
    step = min(max(1, _VALUES_PER_JOB // math.prod(shape)), 1000)

    def add_up(start: int) -> NDArray[np.float64]:
        indices = np.arange(start, min(start + step, count))
        if (raw := records.read_raw(indices)) is not None:
            return np.asarray(raw[0].sum(axis=0, dtype=np.uint32), np.float64)
        total = np.zeros(shape)
        for index, (image, _) in zip(indices.tolist(), records.read(indices), strict=True):
            if image.shape != shape:
                raise DataError(
                    f"{records.describe(index)} is {describe_shape(image.shape)}, but the first "
                    f"record is {describe_shape(shape)}, so there is no mean image. Convert with "
                    "--resize_height and --resize_width, or use mean_value."
                )
            total += image
        return total

    log.info("Starting iteration")
    mean, done = np.zeros(shape), 0
    with progress(flags.database, count) as advance:
        for part in map_on_threads(add_up, range(0, count, step)):
            mean += part / count
            before, done = done, min(done + step, count)
            advance(done - before)
            if done // 10_000 > before // 10_000:
                log.info("Processed %d files.", done // 10_000 * 10_000)
    if count % 10_000:
        log.info("Processed %d files.", count)
    if flags.output:
        log.info("Write to %s", flags.output)
        write_blob(flags.output, mean[None].astype(np.float32), legacy=True)
    log.info("Number of channels: %d", len(mean))
    for channel, plane in enumerate(mean):
        log.info("mean_value channel [%d]: %g", channel, plane.mean())
