"""Time the kernels that could compute each layer of a net, and keep the fastest for later runs.

No weights are needed. The winners belong to the device, the precision and the net's input sizes.
They are kept in the cache folder, which $RECAFFE_CACHE can move.
"""

import argparse
import time

from recaffe import backends, cache
from recaffe.cli.flags import Parser
from recaffe.cli.shared import devices, models
from recaffe.workflows.tune import tune

QUIET = True


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="the net's definition")
    add("--phase", choices=("TRAIN", "TEST"), help="default: TEST, and TRAIN if the net has a loss")
    add("--calibration", metavar="FILE", help="for int8")
    models.add_state_flags(parser)
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    started, device = time.perf_counter(), devices.one_device(flags)
    given = {name: getattr(flags, name) for name in ("phase", "precision", "calibration", "level")}
    tuned = tune(flags.model, device=device, stages=flags.stage, **given)
    print(
        f"Tuned {' and '.join(tuned)} of {flags.model} for {backends.select(device).name} in "
        f"{time.perf_counter() - started:.1f} s. The cache is {cache.folder()}."
    )
