"""Convert MNIST, Fashion-MNIST or any pair of IDX files into a database."""

import argparse

from recaffe.cli.flags import Parser
from recaffe.cli.shared import conversion
from recaffe.workflows.databases.classic_sets import convert_mnist_data


def add_flags(parser: Parser) -> None:
    conversion.add_idx_arguments(parser)
    conversion.add_output_arguments(parser)


def run(flags: argparse.Namespace) -> None:
    settings = conversion.output_settings(flags)
    convert_mnist_data(flags.images, flags.labels, flags.database, **settings)
