"""What LMDB and LevelDB readers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]


class Values(NamedTuple):
    """Several values without a Python object for each: value i is `buffer[starts[i]:ends[i]]`."""

    buffer: NDArray[np.uint8]
    starts: Indices
    ends: Indices

    def value(self, index: int) -> bytes:
        # NumPy copies without the GIL, so waiting for the disk stalls no other thread.
        return self.buffer[self.starts[index] : self.ends[index]].copy().tobytes()


class Database(ABC):
    """A read-only database whose records are numbered from 0 in key order.

    Any number of readers, threads and processes, forked or not, may read one at once.
    """

    path: Path
    backend: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def key(self, index: int) -> bytes: ...

    @abstractmethod
    def read(self, indices: Indices) -> Values: ...

    def value(self, index: int) -> bytes:
        return self.read(np.array([index], np.int64)).value(0)

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        """Every key and value. This is the convenient way; `read` is the fast one."""
        return ((self.key(index), self.value(index)) for index in range(len(self)))

    def describe(self, index: int) -> str:
        """A record's name in messages."""
        key = self.key(index).decode(errors="backslashreplace")
        return f"{self.path}, record {index} (key {key!r})"
