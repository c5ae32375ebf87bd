"""What the three upgrade commands share."""

import argparse
import logging
import os
import sys
from collections.abc import Callable

from recaffe.cli.flags import Parser
from recaffe.errors import DefinitionError, FileError
from recaffe.formats.atomic import atomic_file

log = logging.getLogger(__name__)

_UNPARSABLE = 2  # the exit status of Caffe's upgraders


def add_flags(parser: Parser) -> None:
    parser.add_argument("source", metavar="IN", help="the file to upgrade")
    parser.add_argument("target", metavar="OUT", help="the file to write, which may be IN")


def upgrade_file(flags: argparse.Namespace, upgraded: Callable[[str], bytes], what: str) -> int:
    try:
        contents = upgraded(flags.source)
    except (DefinitionError, FileError) as error:
        if not os.path.isfile(flags.source):
            raise
        print(error, file=sys.stderr)
        return _UNPARSABLE
    with atomic_file(flags.target) as temporary:
        temporary.write_bytes(contents)
    log.info("Wrote upgraded %s to %s", what, flags.target)
    return 0
