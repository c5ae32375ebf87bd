"""The arguments of the commands that take `MODEL WEIGHTS` and run no solver."""

import argparse
from typing import Any

from recaffe.cli.flags import Parser
from recaffe.cli.shared import models
from recaffe.formats.caffe.schema import pb
from recaffe.graph.ops import Shape
from recaffe.inspection.mistakes import find_mistakes
from recaffe.inspection.survey import Survey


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


def keywords(flags: argparse.Namespace) -> dict[str, Any]:
    """The optional flags, as the functions behind these commands take them."""
    return {"shapes": dict(flags.shape or ()), "level": flags.level, "stages": flags.stage}


def survey(flags: argparse.Namespace) -> Survey:
    phase = getattr(pb, flags.phase) if flags.phase else None
    found = Survey(flags.model, flags.weights, phase=phase, **keywords(flags))
    find_mistakes(found)
    return found
