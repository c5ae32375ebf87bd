"""Run a net that reads its own data, and store blobs in databases, one record for each item."""

import argparse

from recaffe.cli.flags import Parser, at_least, comma_list
from recaffe.cli.shared import devices
from recaffe.cli.shared.conversion import add_overwrite_flag, output_settings
from recaffe.errors import UsageError
from recaffe.formats.databases import BACKENDS
from recaffe.workflows.databases.features import extract_features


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
    if len(flags.blobs) != len(flags.databases):
        raise UsageError(f"Give a database of its own to each of the {len(flags.blobs)} blob(s).")
    flags.gpu = flags.id if flags.mode == "GPU" else flags.gpu
    extract_features(
        flags.model,
        flags.weights,
        list(zip(flags.blobs, flags.databases, strict=True)),
        flags.batches,
        device=devices.one_device(flags),
        precision=flags.precision,
        **output_settings(flags),
    )
