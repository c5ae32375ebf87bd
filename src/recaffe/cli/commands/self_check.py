"""Compare a device with the reference on a spread of layers, and time three nets.

The report is made to be pasted into a bug. The exit status is 1 if anything failed.
"""

import argparse
import sys

from recaffe.cli.flags import Parser
from recaffe.cli.shared import devices
from recaffe.workflows.self_check.report import self_check

QUIET = True


def add_flags(parser: Parser) -> None:
    parser.add_switch("timings", "time the nets", default=True)
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> int:
    device = devices.one_device(flags)
    found = self_check(device, precision=flags.precision, timings=flags.timings, file=sys.stdout)
    return 0 if found.passed else 1
