"""Turn a training log, ours or Caffe's, into the tables LOG.train and LOG.test."""

import argparse
import csv
from pathlib import Path

from recaffe.cli.flags import Parser
from recaffe.formats.atomic import atomic_file
from recaffe.formats.tables import as_text
from recaffe.solver.training_log import COLUMNS, read_log


def add_flags(parser: Parser) -> None:
    parser.add_argument("log", metavar="LOG", type=Path, help="the log of `caffe train`")
    parser.add_argument("folder", metavar="DIR", type=Path, nargs="?", default=".", help="output")
    parser.add_argument("--delimiter", type=_character, default=",", help=r"such as ; or \t")
    parser.add_switch("verbose", "name the files that are written")


def run(flags: argparse.Namespace) -> None:
    log = read_log(flags.log)
    for kind, rows in (("train", log.train), ("test", log.test)):
        path = flags.folder / f"{flags.log.name}.{kind}"
        columns = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
        with atomic_file(path) as staged, open(staged, "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, columns, delimiter=flags.delimiter)
            writer.writerow({name: as_text(name) for name in columns})
            writer.writerows(rows)
        if flags.verbose:
            print(f"Wrote {path}")


def _character(text: str) -> str:
    text = "\t" if text == r"\t" else text
    if len(text) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError("must be one character, and not a quote")
    return text
