"""Convert a pair of IDX files into a database of random pairs of images, for a siamese net.

Each record has two channels, one an image. Its label is 1 if their classes are the same, else 0.
"""

import argparse

from recaffe.cli.flags import Parser, at_least
from recaffe.cli.shared import conversion
from recaffe.workflows.databases.classic_sets import convert_mnist_siamese_data


def add_flags(parser: Parser) -> None:
    conversion.add_idx_arguments(parser)
    conversion.add_output_arguments(parser, backend="leveldb")
    parser.add_argument("--seed", type=at_least(0), help="draw the same pairs on every run")


def run(flags: argparse.Namespace) -> None:
    settings = conversion.output_settings(flags)
    convert_mnist_siamese_data(
        flags.images, flags.labels, flags.database, seed=flags.seed, **settings
    )
