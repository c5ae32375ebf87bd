"""The mean image of a database."""

import logging
import math

import numpy as np
from numpy.typing import NDArray

from recaffe.data.database import DatabaseImages
from recaffe.data.datum import describe_shape
from recaffe.data.threads import map_on_threads
from recaffe.errors import DataError
from recaffe.formats.caffe.blobs import write_blob
from recaffe.formats.files import PathLike
from recaffe.progress import progress

log = logging.getLogger(__name__)

_VALUES_PER_JOB = 4 << 20


def compute_image_mean(
    database: PathLike, output: PathLike | None = None, *, show_progress: bool = False
) -> NDArray[np.float64]:
    """Return the mean as (channels, height, width), and write it to any `output` binaryproto."""
    records = DatabaseImages(database)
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
    with progress(str(database), count, show_progress) as advance:
        for part in map_on_threads(add_up, range(0, count, step)):
            mean += part / count
            before, done = done, min(done + step, count)
            advance(done - before)
            if done // 10_000 > before // 10_000:
                log.info("Processed %d files.", done // 10_000 * 10_000)
    if count % 10_000:
        log.info("Processed %d files.", count)
    if output:
        log.info("Write to %s", output)
        write_blob(output, mean[None].astype(np.float32), legacy=True)
    return mean
