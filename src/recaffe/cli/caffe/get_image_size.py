"""List the sizes of images, for SSD's `name_size_file`.

Each line of LIST is an image under ROOT and its annotation, as for convert_annoset.
"""

import argparse
import logging

from recaffe.cli.flags import Parser
from recaffe.workflows.databases.image_sizes import get_image_size

log = logging.getLogger(__name__)


def add_flags(parser: Parser) -> None:
    parser.add_argument("root", metavar="ROOT", help="the folder that the list's names are in")
    parser.add_argument("list", metavar="LIST", help="lines of an image and its annotation")
    parser.add_argument("output", metavar="OUT", help="the file to write: name, height and width")
    parser.add_argument(
        "--name_id_file", metavar="FILE", help="lines of a name and the id to write in its place"
    )


def run(flags: argparse.Namespace) -> None:
    count = get_image_size(flags.root, flags.list, flags.output, flags.name_id_file or None)
    log.info("Processed %d files.", count)
