"""Convert a list of images into a database, on all cores.

Each line of LIST is a file under ROOT, a space and a label: `cats/tom.jpg 0`.
"""

import argparse

from recaffe.cli.flags import Parser, at_least
from recaffe.cli.shared import conversion
from recaffe.vision import decode
from recaffe.workflows.databases.imageset import ImageJob, convert_imageset


def add_flags(parser: Parser) -> None:
    parser.add_argument("root", metavar="ROOT", help="the folder that the names are relative to")
    parser.add_argument("list", metavar="LIST", help="the list of names and labels")
    conversion.add_output_arguments(parser)
    parser.add_switch("gray", "store one channel, not three")
    parser.add_switch("shuffle", "store the images in a random order")
    parser.add_argument("--seed", type=at_least(0), help="shuffle the same way on every run")
    for side in ("width", "height"):
        parser.add_argument(
            f"--resize_{side}", type=int, default=0, metavar="N", help=f"resize to this {side}"
        )
    parser.add_switch("check_size", "fail unless all images have one size")
    parser.add_switch("encoded", "store image files, which are smaller than pixels")
    parser.add_argument(
        "--encode_type",
        type=lambda text: text.lower().lstrip("."),
        choices=["", *decode.ENCODINGS],
        metavar="TYPE",
        help="store image files of this type: jpg, png, webp...",
    )
    parser.add_switch("strict", "fail at an image that cannot be read, rather than skip it")


def run(flags: argparse.Namespace) -> None:
    convert_imageset(flags.root, flags.list, flags.database, **conversion.settings(flags, ImageJob))
