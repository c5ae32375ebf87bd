"""Compute the mean image of a database, for `transform_param { mean_file }`."""

import argparse
import logging

from recaffe.cli.flags import Parser
from recaffe.formats.databases import BACKENDS
from recaffe.workflows.databases.mean import compute_image_mean

log = logging.getLogger(__name__)


def add_flags(parser: Parser) -> None:
    parser.add_argument("database", metavar="DB", help="an LMDB or LevelDB of images of one size")
    parser.add_argument("output", metavar="OUT", nargs="?", help="the .binaryproto file to write")
    parser.add_argument("--backend", choices=BACKENDS, help="unused: the database's files tell")


def run(flags: argparse.Namespace) -> None:
    mean = compute_image_mean(flags.database, flags.output, show_progress=True)
    log.info("Number of channels: %d", len(mean))
    for channel, plane in enumerate(mean):
        log.info("mean_value channel [%d]: %g", channel, plane.mean())
