"""Timing a net's passes, and each kernel in them."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from recaffe.backends.base import Timing
from recaffe.graph.tensor import Origin
from recaffe.net.net import Net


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


def measure_training(net: Net, count: int) -> tuple[list[float], list[Timing]]:
    """As `measure`, for forward and backward as one program, without the update."""
    # Under force_backward, the work on an output with no gradient would be optimised away.
    for name in net.outputs:
        blob = net.blobs[name]
        if net.definition.force_backward and blob not in net.losses:
            blob.diff_memory.assign(np.ones(blob.shape, np.float32))

    def one_pass() -> None:
        net.clear_weight_diffs()
        net.runner.forward_backward()

    return measure(net, one_pass, count)
