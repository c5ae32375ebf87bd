"""Convert a pair of IDX files into a database of random pairs of images, for a siamese net.

Each record has two channels, one an image. Its label is 1 if their classes are the same, else 0.
"""

import argparse

import numpy as np

from recaffe.cli import conversion
from recaffe.cli.flags import Parser, at_least
from recaffe.formats import datum, idx


def add_flags(parser: Parser) -> None:
    conversion.add_idx_arguments(parser)
    conversion.add_output_arguments(parser, backend="leveldb")
    parser.add_argument("--seed", type=at_least(0), help="draw the same pairs on every run")


def run(flags: argparse.Namespace) -> None:
    images, labels = idx.read_pair(flags.images, flags.labels)
    conversion.log_idx_shape(images.shape)
    pairs = np.random.default_rng(flags.seed).integers(len(images), size=(len(images), 2))
    alike = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    records = (datum.pack_array(images[pair], int(alike[i])) for i, pair in enumerate(pairs))
    conversion.write_numbered(
        flags.database, flags.backend, flags.overwrite, records, len(images), digits=8
    )
