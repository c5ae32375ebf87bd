"""The flags that say which net to build."""

import argparse
import dataclasses

from recaffe.cli import devices
from recaffe.cli.flags import Parser, comma_list
from recaffe.net.net import Net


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


def build(flags: argparse.Namespace, phase: int, *, tune: bool = False) -> Net:
    device = devices.one_device(flags)
    options = dataclasses.replace(devices.options(flags), tune=tune)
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
