"""What the commands that convert a model share: its target, and its check."""

import argparse
from typing import Any

from recaffe.cli.flags import Parser, comma_list
from recaffe.convert.bvlc import TARGETS
from recaffe.convert.check import TOLERANCE


def add_output_flags(parser: Parser, default: str, ends: str) -> None:
    add = parser.add_argument
    written = "writes OUT.prototxt and OUT.caffemodel"
    add("prefix", metavar="OUT", nargs="?", help=f"{written} (default: {default})")
    add("--outputs", type=comma_list, default="", metavar="A,B", help=ends)
    add("--target", choices=TARGETS, default=TARGETS[0], help="bvlc has only Caffe 1.0's layers")
    add(
        "--allow",
        type=comma_list,
        default="",
        metavar="A,B",
        help="for bvlc: more types of layer, or pooling's round_mode or ceil_mode",
    )
    add_check_flags(parser)


def add_check_flags(parser: Parser) -> None:
    parser.add_switch("check", "compare the result with the source on one input", default=True)
    parser.add_argument(
        "--tolerance", type=float, default=TOLERANCE, help="the largest relative error that passes"
    )


def keywords(flags: argparse.Namespace) -> dict[str, Any]:
    """Those flags, as the functions behind these commands take them."""
    names = ("outputs", "target", "allow", "check", "tolerance")
    return {name: getattr(flags, name) for name in names if name in flags}


def print_check(error: float | None) -> None:
    print("Not checked" if error is None else f"Relative error against the source: {error:.1e}")
