"""Storing a net's blobs in databases, one record for each item."""

import contextlib
import logging
import os
from collections.abc import Sequence

from recaffe.backends.base import Options
from recaffe.data import datum
from recaffe.errors import UsageError
from recaffe.formats.databases import create_database
from recaffe.formats.files import PathLike
from recaffe.progress import progress
from recaffe.runtime.nets import open_model, open_net

log = logging.getLogger(__name__)


def extract_features(
    model: PathLike,
    weights: PathLike,
    databases: Sequence[tuple[str, PathLike]],
    batches: int,
    *,
    backend: str = "lmdb",
    overwrite: bool = False,
    device: str | None = None,
    precision: str = "float32",
    show_progress: bool = False,
) -> None:
    """Run a net that reads its own data. `databases` pairs each blob's name with its database."""
    names, paths = [name for name, _ in databases], [path for _, path in databases]
    if not names or len(paths) != len({os.path.realpath(path) for path in paths}):
        raise UsageError(f"Give a database of its own to each of the {len(names)} blob(s).")
    net = open_net(open_model(model), device=device, options=Options(precision))
    if net.inputs:
        raise UsageError(
            f"{model} has an Input layer, which nothing would fill. Give a definition with "
            "a data layer, such as ImageData."
        )
    blobs = net.keep(names)
    for blob in blobs:
        if not 1 <= len(blob.shape) <= 4:
            raise UsageError(
                f"{blob.name!r} is {blob.shape}; a record holds three axes of an item."
            )
    net.load_weights(weights)

    log.info("Extracting Features")
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(create_database(path, backend, overwrite)) for path in paths]
        advance = stack.enter_context(progress("Extracting", batches, show_progress))
        for _ in range(batches):
            net.forward()
            net.raise_faults()
            for blob, writer in zip(blobs, writers, strict=True):
                for item in blob.peek():
                    record = datum.pack_array(item.reshape((*item.shape, 1, 1, 1)[:3]))
                    writer.put(b"%010d" % writer.count, record)
            advance(1)
    for name, writer in zip(names, writers, strict=True):
        log.info("Extracted features of %d query images for feature blob %s", writer.count, name)
    log.info("Successfully extracted the features!")
