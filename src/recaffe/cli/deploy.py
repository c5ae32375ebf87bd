"""Write the deploy definition of a training definition.

The TEST phase's data layers become Input layers, SoftmaxWithLoss becomes Softmax, and labels,
other losses, auxiliary heads, fillers and rate multipliers go. The training's weights fit it.
"""

import argparse
import os
import sys

from recaffe.api.deploy import deploy_definition
from recaffe.cli import models
from recaffe.cli.flags import Parser, at_least
from recaffe.cli.images import shape
from recaffe.errors import UsageError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.prototxt import read_net, to_text
from recaffe.formats.schema import pb
from recaffe.net.net import Net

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
    deploy = deploy_definition(
        read_net(flags.model),
        flags.model,
        level=flags.level,
        stages=flags.stage,
        shape=flags.shape,
        batch=flags.batch,
    )
    Net(deploy, pb.TEST, device="reference", origin=flags.model)  # What would not build is refused.
    text = to_text(deploy)
    if flags.out is None:
        sys.stdout.write(text)
        return
    if os.path.exists(flags.out) and os.path.samefile(flags.out, flags.model):
        raise UsageError(f"{flags.out} is the training definition itself; choose another name.")
    with atomic_file(flags.out) as temporary:
        temporary.write_text(text, encoding="utf-8")
