"""The process that hosts one engine. Real Caffe runs it too, so it keeps to Python 3.8.

    python -m benchmarks.worker MODULE:FACTORY JSON_KEYWORDS RESULT.npy

The factory returns a step: a function of no arguments that returns an array. The worker saves the
first result, then answers each line of input, a number of seconds, with the times of its calls.
A line of JSON keywords instead builds another step.
"""

from __future__ import annotations

import importlib
import itertools
import json
import os
import sys
import time
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Callable

    Step = Callable[[], Any]


def time_calls(step: Step, seconds: float) -> list[float]:
    """Call `step` until `seconds` have passed, and at least once."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        result = step()
        times.append(time.perf_counter() - start)
    if not np.isfinite(result).all():
        raise FloatingPointError("the result is not finite")
    return times


def serve(factory: str, keywords: str, result_file: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever an engine prints goes to the log, not into the replies.
    module, function = factory.split(":")
    new_step = getattr(importlib.import_module(module), function)
    for line in itertools.chain([keywords], sys.stdin):
        request, times = json.loads(line), []
        if isinstance(request, dict):
            step = new_step(**request)
            np.save(result_file, step())
        else:
            times = time_calls(step, request)
        print(json.dumps(times), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
