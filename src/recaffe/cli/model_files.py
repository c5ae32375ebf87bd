"""The arguments of the commands that take `MODEL WEIGHTS` and run no solver."""

import argparse
import os

from recaffe.cli import models
from recaffe.cli.flags import Parser
from recaffe.errors import UsageError
from recaffe.formats.files import PathLike
from recaffe.formats.models import read_definition
from recaffe.formats.schema import pb
from recaffe.graph.ops import Shape
from recaffe.inspection.inputs import resize_inputs
from recaffe.inspection.mistakes import find_mistakes
from recaffe.inspection.survey import Survey
from recaffe.net.net import Net


def add_flags(parser: Parser, *, trained: bool) -> None:
    """A `trained` net needs its weights, and is always in the TEST phase."""
    parser.add_argument("model", metavar="MODEL", help="the net's prototxt, or a Darknet .cfg")
    parser.add_argument(
        "weights",
        metavar="WEIGHTS",
        nargs=None if trained else "?",
        help="its caffemodel or .weights",
    )
    parser.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        metavar="[INPUT=]N,C,H,W",
        help="another shape for an input (default: the first); may be repeated",
    )
    if not trained:
        parser.add_argument(
            "--phase", choices=("TRAIN", "TEST"), help="default: TRAIN if the net has a loss"
        )
    models.add_state_flags(parser)


def _named_shape(text: str) -> tuple[str, Shape]:
    name, _, sizes = text.rpartition("=")
    words = [word.strip() for word in sizes.split(",")]
    if not all(word.isdecimal() and 0 < int(word) < 1 << 31 for word in words):
        raise argparse.ArgumentTypeError(f"give sizes such as data=1,3,224,224, not {text!r}")
    return name, tuple(map(int, words))


def survey(flags: argparse.Namespace) -> Survey:
    found = Survey(
        flags.model,
        flags.weights,
        phase=getattr(pb, flags.phase) if flags.phase else None,
        level=flags.level,
        stages=flags.stage,
        shapes=dict(flags.shape or ()),
    )
    find_mistakes(found)
    return found


def trained_net(flags: argparse.Namespace) -> Net:
    definition = read_definition(flags.model)
    resize_inputs(definition.layer, dict(flags.shape or ()), flags.model)
    net = Net(definition, pb.TEST, flags.level, flags.stage, device="reference", origin=flags.model)
    net.load_weights(flags.weights)
    return net


def protect_inputs(flags: argparse.Namespace, *outputs: PathLike) -> None:
    for output in filter(os.path.exists, outputs):
        for given in filter(None, (flags.model, flags.weights)):
            if os.path.exists(given) and os.path.samefile(given, output):
                raise UsageError(f"{output} is one of the inputs; choose another name to write.")
