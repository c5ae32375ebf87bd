"""Time a net's passes, its layers, and the kernels into which they were fused.

With -gpu it first tunes them, as `recaffe tune` does.
"""

import argparse
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from recaffe.backends.base import Timing
from recaffe.cli import models
from recaffe.cli.flags import Parser, at_least
from recaffe.formats.schema import pb
from recaffe.graph.tensor import Origin
from recaffe.net.net import Net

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
    if any(site.needs_backward for site in net.sites):
        _give_outputs_gradients(net)
        both, step = measure(net, lambda: _forward_backward(net), count)
        launches += [launch for launch in step if _first(launch).stage == "backward"]

    log.info("*** Benchmark begins ***")
    log.info("Testing for %d iterations.", count)
    for number, milliseconds in enumerate(both, 1):
        log.info("Iteration: %d forward-backward time: %g ms.", number, milliseconds)
    log.info("Average time per layer: ")
    by_layer: dict[Origin, float] = defaultdict(float)
    for launch in launches:
        by_layer[_first(launch)] += 1000 * launch.seconds
    for site in net.sites:
        for stage in ("forward", "backward"):
            log.info(
                "%10s\t%s: %g ms.", site.name, stage, by_layer.pop(Origin(site.name, stage), 0)
            )
    log.info("Average Forward pass: %g ms.", sum(forward) / count)
    # Training runs both as one program, so backward is what that takes beyond a forward.
    log.info("Average Backward pass: %g ms.", max(sum(both) - sum(forward), 0) / count)
    log.info("Average Forward-Backward: %g ms.", sum(both) / count)
    log.info("Total Time: %g ms.", sum(both))
    log.info("*** Benchmark ends ***")
    print(_table(launches))


def _forward_backward(net: Net) -> None:
    net.clear_weight_diffs()
    net.runner.forward_backward()


def _give_outputs_gradients(net: Net) -> None:
    """Under force_backward, the work on an output with no gradient would be optimised away."""
    for name in net.outputs:
        blob = net.blobs[name]
        if net.definition.force_backward and blob not in net.losses:
            blob.diff_cell.assign(np.ones(blob.shape, np.float32))


def measure(net: Net, one_pass: Callable[[], None], count: int) -> tuple[list[float], list[Timing]]:
    """The milliseconds of each undisturbed pass, and the mean cost of each launch in one."""

    def milliseconds() -> float:
        started = time.perf_counter()
        one_pass()
        net.backend.synchronize()
        return 1000 * (time.perf_counter() - started)

    # The first pass compiles, and the second may still touch new memory.
    times = [milliseconds() for _ in range(count + 2)][2:]
    timings: list[Timing] = []
    net.runner.timings = timings
    for _ in range(count):
        one_pass()
    net.runner.timings = None
    groups: dict[tuple[tuple[Origin, ...], str], list[Timing]] = defaultdict(list)
    for timing in timings:
        groups[timing.origins, timing.kernel].append(timing)
    return times, [
        Timing(*key, sum(t.seconds for t in group) / count, sum(t.flops for t in group) // count)
        for key, group in groups.items()
    ]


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
