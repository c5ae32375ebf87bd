"""Convert MNIST, Fashion-MNIST or any pair of IDX files into a database."""

import argparse
from itertools import chain

from recaffe.cli import conversion
from recaffe.cli.flags import Parser
from recaffe.formats import datum, idx


def add_flags(parser: Parser) -> None:
    conversion.add_idx_arguments(parser)
    conversion.add_output_arguments(parser)


def run(flags: argparse.Namespace) -> None:
    images, labels = idx.open_pair(flags.images, flags.labels)
    conversion.log_idx_shape(images.shape)
    pairs = zip(chain.from_iterable(images.blocks()), labels.read().data, strict=True)
    records = (datum.pack_array(image[None], label) for image, label in pairs)
    conversion.write_numbered(
        flags.database, flags.backend, flags.overwrite, records, images.shape[0], digits=8
    )
