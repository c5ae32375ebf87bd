"""What the converters share."""

import argparse
from dataclasses import MISSING, fields
from typing import Any

from recaffe.cli.flags import Parser
from recaffe.formats.databases import BACKENDS


def add_overwrite_flag(parser: Parser) -> None:
    parser.add_switch("overwrite", "replace an existing database, once the new one is complete")


def add_output_arguments(parser: Parser, backend: str = "lmdb") -> None:
    parser.add_argument("database", metavar="DB", help="the database to create")
    parser.add_argument("--backend", choices=BACKENDS, default=backend, help="its kind")
    add_overwrite_flag(parser)


def add_idx_arguments(parser: Parser) -> None:
    parser.add_argument("images", metavar="IMAGES", help="an IDX file of images, gzipped or not")
    parser.add_argument("labels", metavar="LABELS", help="the IDX file of their labels")


def output_settings(flags: argparse.Namespace) -> dict[str, Any]:
    return {"backend": flags.backend, "overwrite": flags.overwrite, "show_progress": True}


def settings(flags: argparse.Namespace, job: type) -> dict[str, Any]:
    """The flags that are optional fields of a dataclass."""
    names = [field.name for field in fields(job) if field.default is not MISSING]
    return {name: getattr(flags, name) for name in names if name in flags} | output_settings(flags)
