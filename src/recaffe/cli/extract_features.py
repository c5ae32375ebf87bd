"""Run a net that reads its own data, and store blobs in databases, one record for each item."""

import argparse
import contextlib
import logging
import os

from recaffe.cli import devices
from recaffe.cli.conversion import add_overwrite_flag
from recaffe.cli.flags import Parser, at_least, comma_list
from recaffe.cli.progress import progress
from recaffe.errors import UsageError
from recaffe.formats import datum
from recaffe.formats.databases import BACKENDS, create_database
from recaffe.formats.schema import pb
from recaffe.net.net import Net

log = logging.getLogger(__name__)


def add_flags(parser: Parser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help="the caffemodel")
    parser.add_argument("model", metavar="NET", help="a definition with a data layer")
    parser.add_argument("blobs", metavar="BLOBS", type=comma_list, help="the blobs, as a,b")
    parser.add_argument("databases", metavar="DBS", type=comma_list, help="a database for each")
    parser.add_argument("batches", metavar="BATCHES", type=at_least(1), help="how many to run")
    parser.add_argument("backend", metavar="BACKEND", choices=BACKENDS, help="lmdb or leveldb")
    parser.add_argument(
        "mode",
        metavar="CPU|GPU",
        nargs="?",
        choices=("CPU", "GPU"),
        help="as in Caffe; GPU is -gpu ID",
    )
    parser.add_argument("id", metavar="ID", nargs="?", default="0", help="the GPU's number")
    add_overwrite_flag(parser)
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    names, paths = flags.blobs, flags.databases
    if not names or not len(names) == len(paths) == len({os.path.realpath(p) for p in paths}):
        raise UsageError(f"Give a database of its own to each of the {len(names)} blob(s).")
    flags.gpu = flags.id if flags.mode == "GPU" else flags.gpu
    device, options = devices.one_device(flags), devices.options(flags)
    net = Net(flags.model, pb.TEST, device=device, options=options, onlookers=False)
    if net.inputs:
        raise UsageError(
            f"{flags.model} has an Input layer, which nothing would fill. Give a definition with "
            "a data layer, such as ImageData."
        )
    blobs = net.keep(names)
    for blob in blobs:
        if not 1 <= len(blob.shape) <= 4:
            raise UsageError(
                f"{blob.name!r} is {blob.shape}; a record holds three axes of an item."
            )
    net.load_weights(flags.weights)

    log.info("Extracting Features")
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(create_database(path, flags.backend, flags.overwrite))
            for path in paths
        ]
        advance = stack.enter_context(progress("Extracting", flags.batches))
        for _ in range(flags.batches):
            net.forward()
            net.raise_faults()
            for blob, writer in zip(blobs, writers, strict=True):
                for item in blob.data_cell.peek(blob.shape):
                    record = datum.pack_array(item.reshape((*item.shape, 1, 1, 1)[:3]))
                    writer.put(b"%010d" % writer.count, record)
            advance(1)
    for name, writer in zip(names, writers, strict=True):
        log.info("Extracted features of %d query images for feature blob %s", writer.count, name)
    log.info("Successfully extracted the features!")
