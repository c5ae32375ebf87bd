"""Time a net's passes, its layers, and the kernels into which they were fused.

With -gpu it first tunes them, as `recaffe tune` does.
"""

import argparse
import logging
from collections import defaultdict
from collections.abc import Sequence

from recaffe.backends.base import Timing
from recaffe.cli.flags import Parser, at_least
from recaffe.cli.shared import models
from recaffe.formats.caffe.schema import pb
from recaffe.graph.tensor import Origin
from recaffe.inspection.timing import measure, measure_training

log = logging.getLogger(__name__)

_MOST_NAMES = 4


def add_flags(parser: Parser) -> None:
    models.add_flags(parser)
    parser.add_argument("--phase", choices=("TRAIN", "TEST"), default="TRAIN", help="its phase")
    parser.add_argument("--iterations", type=at_least(1), default=50, help="passes to time")


def run(flags: argparse.Namespace) -> None:
    net = models.build(flags, getattr(pb, flags.phase), tune=bool(flags.gpu))
    count = flags.iterations
    log.info("Performing Forward")
    net.forward()
    log.info("Initial loss: %g", net.loss())
    forward, launches = measure(net, net.forward, count)
    both = forward
    log.info("Performing Backward")
    if any(wired.needs_backward for wired in net.layers):
        both, step = measure_training(net, count)
        launches += [launch for launch in step if _first(launch).stage == "backward"]

    log.info("*** Benchmark begins ***")
    log.info("Testing for %d iterations.", count)
    for number, milliseconds in enumerate(both, 1):
        log.info("Iteration: %d forward-backward time: %g ms.", number, milliseconds)
    log.info("Average time per layer: ")
    by_layer: dict[Origin, float] = defaultdict(float)
    for launch in launches:
        by_layer[_first(launch)] += 1000 * launch.seconds
    for wired in net.layers:
        for stage in ("forward", "backward"):
            log.info(
                "%10s\t%s: %g ms.", wired.name, stage, by_layer.pop(Origin(wired.name, stage), 0)
            )
    log.info("Average Forward pass: %g ms.", sum(forward) / count)
    # Training runs both as one program, so backward is what that takes beyond a forward.
    log.info("Average Backward pass: %g ms.", max(sum(both) - sum(forward), 0) / count)
    log.info("Average Forward-Backward: %g ms.", sum(both) / count)
    log.info("Total Time: %g ms.", sum(both))
    log.info("*** Benchmark ends ***")
    print(_table(launches))


def _first(launch: Timing) -> Origin:
    return launch.origins[0] if launch.origins else Origin("", "forward")


def _table(launches: Sequence[Timing]) -> str:
    total = sum(launch.seconds for launch in launches) or 1
    rows = [("Pass", "Layers", "Kernel", "ms", "Share", "GFLOP/s")]
    for launch in launches:
        names = list(dict.fromkeys(origin.layer for origin in launch.origins))
        if len(names) > _MOST_NAMES:
            names[_MOST_NAMES - 1 :] = [f"{len(names) - _MOST_NAMES + 1} more"]
        seconds = launch.seconds
        speed = f"{launch.flops / seconds / 1e9:.1f}" if launch.flops and seconds else "-"
        figures = f"{1000 * seconds:.3f}", f"{seconds / total:.1%}", speed
        rows.append((_first(launch).stage, " + ".join(names), launch.kernel, *figures))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<<>>>", widths, strict=True))
    return "\n".join(line.format(*row) for row in rows)
