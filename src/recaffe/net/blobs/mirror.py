"""The host's copy of a blob's values, and the NumPy views of it that users hold."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DeviceError


@contextmanager
def host_room(count: int) -> Iterator[None]:
    """Explains a failure to allocate so many float32 values."""
    try:
        yield
    except MemoryError:
        raise DeviceError(
            f"out of memory: a blob of {count / 2**28:.1f} GiB does not fit in what this process "
            "may use. Check the layers' sizes, or raise the limit"
        ) from None


class _Loan:
    """The base of every view that the user is given, so it lives exactly as long as they do.

    A view cannot be watched itself: NumPy points a slice of it straight at its base.
    """

    __slots__ = ("__array_interface__", "__weakref__", "_buffer")

    def __init__(self, buffer: NDArray[Any], interface: dict[str, Any]) -> None:
        self._buffer = buffer
        self.__array_interface__ = interface


class HostMirror:
    """A flat buffer that knows whether anyone still has a view of it."""

    __slots__ = ("_interface", "buffer", "loan", "snapshot")

    def __init__(self) -> None:
        # The values as the device has them, so that merely looking at a weight repacks nothing.
        self.snapshot: NDArray[Any] | None = None
        self.replace(np.empty(0, np.float32))

    def replace(self, buffer: NDArray[Any]) -> None:
        """Take another buffer. Views of the old one keep it alive, but are no longer watched."""
        self.buffer = buffer
        self._interface: dict[str, Any] | None = None
        # Gives None once every view has been dropped.
        self.loan: Callable[[], _Loan | None] = _no_loan

    def reserve(self, size: int, dtype: str) -> None:
        if size > self.buffer.size or self.buffer.dtype != dtype:
            with host_room(size):
                self.replace(np.zeros(size, dtype))

    def lend(self, for_ever: bool = False) -> NDArray[Any]:
        """A watched view of the whole buffer. One lent `for_ever` never counts as dropped."""
        loan = self.loan()
        if loan is None:
            self._interface = self._interface or self.buffer.__array_interface__
            loan = _Loan(self.buffer, self._interface)
            self.loan = (lambda: loan) if for_ever else weakref.ref(loan)
        return np.asarray(loan)

    def is_as_in_snapshot(self, size: int) -> bool:
        before, now = self.snapshot, self.buffer[:size]
        return before is not None and np.array_equal(before.view(np.uint32), now.view(np.uint32))


def _no_loan() -> None:
    return None
