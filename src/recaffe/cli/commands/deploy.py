"""Write the deploy definition of a training definition.

The TEST phase's data layers become Input layers, SoftmaxWithLoss becomes Softmax, and labels,
other losses, auxiliary heads, fillers and rate multipliers go. The training's weights fit it.
"""

import argparse
import sys

from recaffe.cli.flags import Parser, at_least
from recaffe.cli.shared import models
from recaffe.cli.shared.images import shape
from recaffe.convert.deploy import deploy

QUIET = True


def add_flags(parser: Parser) -> None:
    parser.add_argument("model", metavar="TRAIN_VAL", help="the training definition")
    parser.add_argument("out", metavar="OUT", nargs="?", help="the file to write (default: stdout)")
    parser.add_argument("--batch", type=at_least(1), default=1, help="the inputs' batch size")
    parser.add_argument(
        "--shape", type=shape, metavar="C,H,W", help="one input item's (default: from the data)"
    )
    models.add_state_flags(parser)


def run(flags: argparse.Namespace) -> None:
    state = {"level": flags.level, "stages": flags.stage}
    text = deploy(flags.model, flags.out, shape=flags.shape, batch=flags.batch, **state)
    if flags.out is None:
        sys.stdout.write(text)
