"""The flags that say which net to build."""

import argparse

from recaffe.cli import devices
from recaffe.cli.flags import Parser, comma_list
from recaffe.net.net import Net


def add_state_flags(parser: Parser) -> None:
    parser.add_argument("--level", type=int, help="the net's level")
    parser.add_argument("--stage", type=comma_list, default="", metavar="A,B", help="its stages")


def add_flags(parser: Parser) -> None:
    parser.add_argument("--model", required=True, metavar="FILE", help="the net's definition")
    add_state_flags(parser)
    devices.add_flags(parser)
    parser.add_argument(
        "--calibration", metavar="FILE", help="for int8 (default: WEIGHTS.calibration)"
    )


def build(flags: argparse.Namespace, phase: int) -> Net:
    device, options = devices.one_device(flags), devices.options(flags)
    return Net(
        flags.model,
        phase,
        flags.level,
        flags.stage,
        device=device,
        options=options,
        calibration=flags.calibration,
        onlookers=False,
    )
