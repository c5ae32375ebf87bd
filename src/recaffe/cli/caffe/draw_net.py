"""Draw a net's layers and blobs with Graphviz.

The image's extension chooses its format: png, svg, pdf, or raw for Graphviz's own text.
"""

import argparse

from recaffe.cli.flags import Parser
from recaffe.errors import DefinitionError
from recaffe.formats.caffe.drawing import DIRECTIONS, draw_net_to_file
from recaffe.formats.caffe.schema import pb
from recaffe.formats.readers import read_model

_PHASES = {"TRAIN": pb.TRAIN, "TEST": pb.TEST, "ALL": None}


def add_flags(parser: Parser) -> None:
    parser.add_argument("net", metavar="NET", help="the net's prototxt")
    parser.add_argument("image", metavar="IMAGE", help="the picture to write")
    parser.add_argument("--rankdir", choices=DIRECTIONS, default="LR", help="the way data flows")
    parser.add_argument("--phase", choices=list(_PHASES), default="ALL", help="the layers to draw")
    parser.add_switch("display_lrm", "show learning-rate multipliers")


def run(flags: argparse.Namespace) -> None:
    net = read_model(flags.net).definition
    print(f"Drawing net to {flags.image}")
    try:
        draw_net_to_file(net, flags.image, flags.rankdir, _PHASES[flags.phase], flags.display_lrm)
    except ValueError as error:
        raise DefinitionError(f"{flags.net}: {error}") from None
