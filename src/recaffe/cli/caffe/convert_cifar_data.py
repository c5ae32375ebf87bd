"""Convert CIFAR-10's binary version into cifar10_train_BACKEND and cifar10_test_BACKEND."""

import argparse
from pathlib import Path

from recaffe.cli.flags import Parser
from recaffe.cli.shared import conversion
from recaffe.formats.databases import BACKENDS
from recaffe.workflows.databases.classic_sets import convert_cifar_data


def add_flags(parser: Parser) -> None:
    parser.add_argument("input", metavar="INDIR", type=Path, help="the folder of .bin files")
    parser.add_argument("output", metavar="OUTDIR", type=Path, help="where the databases go")
    parser.add_argument("backend", metavar="BACKEND", choices=BACKENDS, help="lmdb or leveldb")
    conversion.add_overwrite_flag(parser)


def run(flags: argparse.Namespace) -> None:
    settings = conversion.output_settings(flags)
    convert_cifar_data(flags.input, flags.output, **settings)
