"""Asking a running solver to snapshot or stop, from code or by a signal."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping

# Requests are bits, so that several can wait at once and processes can pool theirs.
SNAPSHOT, STOP = 1, 2
EFFECTS = {"stop": STOP, "snapshot": SNAPSHOT, "none": 0}


@contextlib.contextmanager
def handling(handlers: Mapping[str, int], request: Callable[[int], None]) -> Iterator[None]:
    """Turn the signals of these names, where the system has them, into requests."""
    effects = {getattr(signal, n): effect for n, effect in handlers.items() if hasattr(signal, n)}
    if threading.current_thread() is not threading.main_thread():
        effects = {}
    before = {n: signal.signal(n, lambda number, _: request(effects[number])) for n in effects}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
