"""Calling one model from several threads at once, as a server would."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchmarks.worker import Step

CALLS_A_CALLER = 6


def from_callers(call: Step, callers: int) -> Step:
    """A step of `CALLS_A_CALLER` calls for each caller. Whoever is free makes the next."""
    threads = ThreadPoolExecutor(callers)

    def step() -> Any:
        calls = iter(range(callers * CALLS_A_CALLER))
        results = threads.map(lambda _: [call() for _ in calls][-1:], range(callers))
        return max(results, key=len)[0]

    return step
