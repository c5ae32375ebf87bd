"""The flags that say which net to build."""

import argparse

from recaffe.backends.base import Options
from recaffe.cli.flags import Parser, comma_list
from recaffe.cli.shared import devices
from recaffe.net.net import Net
from recaffe.runtime.nets import open_model, open_net


def add_state_flags(parser: Parser) -> None:
    parser.add_argument("--level", type=int, help="for the layers' min_level and max_level rules")
    parser.add_argument(
        "--stage",
        type=comma_list,
        default="",
        metavar="A,B",
        help="for their stage and not_stage rules",
    )


def add_flags(parser: Parser) -> None:
    parser.add_argument("--model", required=True, metavar="FILE", help="the net's definition")
    add_state_flags(parser)
    devices.add_flags(parser)
    parser.add_argument(
        "--calibration", metavar="FILE", help="for int8 (default: WEIGHTS.calibration)"
    )


def build(
    flags: argparse.Namespace, phase: int, weights: str | None = None, *, tune: bool = False
) -> Net:
    """The net that the flags of `add_flags` describe."""
    device, options = devices.one_device(flags), Options(flags.precision, tune)
    file = open_model(flags.model, flags.level, flags.stage)
    return open_net(
        file, weights, phase, device=device, options=options, calibration=flags.calibration
    )
