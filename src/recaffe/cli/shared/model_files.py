"""The arguments of the commands that take `MODEL WEIGHTS` and run no solver."""

import argparse
from typing import Any

from recaffe.cli.flags import Parser
from recaffe.cli.shared import models
from recaffe.errors import UsageError
from recaffe.formats.caffe.schema import pb
from recaffe.formats.readers import holds_its_weights, is_weights_file
from recaffe.graph.ops import Shape
from recaffe.inspection.mistakes import find_mistakes
from recaffe.inspection.survey import Survey


def add_flags(parser: Parser, *, trained: bool) -> None:
    """Declare the flags that name a model.

    A `trained` net needs its weights, and is always in the TEST phase.
    """
    add_model_and_weights(parser)
    add_shape_flag(parser)
    if not trained:
        parser.add_argument(
            "--phase", choices=("TRAIN", "TEST"), help="default: TRAIN if the net has a loss"
        )
    models.add_state_flags(parser)


def add_model_and_weights(parser: Parser, model: str = "the net's prototxt") -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{model}, a Darknet .cfg or an .onnx file")
    parser.add_argument(
        "weights", metavar="WEIGHTS", nargs="?", help="its caffemodel or .weights; none for ONNX"
    )


def settle_weights(flags: argparse.Namespace, following: str | None = None) -> None:
    """Check that a trained model has weights. After ONNX, the next word is the `following` one."""
    later = getattr(flags, following) if following else None
    first = later[0] if isinstance(later, list) else later
    if flags.weights is None:
        if first and is_weights_file(first):
            raise UsageError(f"an argument is required after the weights, {first}; see --help")
        if not holds_its_weights(flags.model):
            raise UsageError(f"WEIGHTS is required, since {flags.model} holds none; see --help")
    elif following and holds_its_weights(flags.model) and not is_weights_file(flags.weights):
        if isinstance(later, list):
            later.insert(0, flags.weights)
            flags.weights = None
        elif later is None:
            setattr(flags, following, flags.weights)
            flags.weights = None


def add_shape_flag(parser: Parser) -> None:
    parser.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        metavar="[INPUT=]N,C,H,W",
        help="another shape for an input (default: the first); may be repeated",
    )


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
