"""Asking a running solver to snapshot or stop, and keeping signals out of an iteration."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

# Requests are bits, so that several can wait at once and processes can pool theirs.
SNAPSHOT, STOP = 1, 2
EFFECTS = {"stop": STOP, "snapshot": SNAPSHOT, "none": 0}
# Those whose handlers commonly raise an exception, or take a snapshot.
_HELD = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]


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


class Hold:
    """Delays Python's signal handlers, inside `holding()`, until `deliver` or the block's end.

    Otherwise Ctrl-C could fall between an update and its count. A signal that comes again while it
    waits is delivered at once, so that an iteration that hangs can still be left.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: dict[int, FrameType | None] = {}

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        if self._handlers or threading.current_thread() is not threading.main_thread():
            yield
            return
        try:
            for number in _HELD:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._note)
            yield
        finally:
            handlers, self._handlers = self._handlers, {}
            for held, handler in handlers.items():
                # A callback may have set a handler of its own.
                if signal.getsignal(held) == self._note:
                    signal.signal(held, handler)
            self._call(handlers)

    def deliver(self) -> None:
        self._call(self._handlers)

    def _call(self, handlers: Mapping[int, Any]) -> None:
        while self._waiting and handlers:
            number, frame = self._waiting.popitem()
            handlers[number](number, frame)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number in self._waiting:
            self.deliver()
        else:
            self._waiting[number] = frame
