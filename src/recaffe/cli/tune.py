"""Time the kernels that could compute each layer of a net, and keep the fastest for later runs.

No weights are needed. The winners belong to the device, the precision and the net's input sizes.
They are kept in the cache folder, which $RECAFFE_CACHE can move.
"""

import argparse
import contextlib
import time

from recaffe.backends import cache
from recaffe.cli import devices, models
from recaffe.cli.flags import Parser
from recaffe.errors import DivergenceError
from recaffe.formats.schema import pb

QUIET = True


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="the net's definition")
    add("--phase", choices=("TRAIN", "TEST"), help="default: TEST, and TRAIN if the net has a loss")
    add("--calibration", metavar="FILE", help="for int8")
    models.add_state_flags(parser)
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    started, tuned = time.perf_counter(), []
    for phase in [flags.phase] if flags.phase else ["TEST", "TRAIN"]:
        net = models.build(flags, getattr(pb, phase), tune=True)
        # Compiling a pass tunes it. What untrained weights make of the numbers does not matter.
        with contextlib.suppress(DivergenceError):
            if net.training:
                net.runner.forward_backward()
            else:
                net.forward()
            net.backend.synchronize()
        tuned.append(phase)
        if not net.losses or flags.precision == "int8":
            break
    print(
        f"Tuned {' and '.join(tuned)} of {flags.model} for {net.backend.name} in "
        f"{time.perf_counter() - started:.1f} s. The cache is {cache.folder()}."
    )
