"""Launches as one table of words, whose addresses are filled in later."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.cpu.kernels.launch import Call, Launch, Relocatable, apart
from recaffe.codegen.jit import Jit
from recaffe.graph.views import View

# The slot of addresses that point into the table itself.
_TABLE = -1


class Table:
    """A plan's launches as the words that native code reads.

    It begins with a block's address and a number of tasks for each launch. The word at each of
    `positions` is an offset, to which the address of its slot must be added.
    """

    def __init__(self, jit: Jit, launches: Sequence[Launch]) -> None:
        self._jit, self.count = jit, len(launches)
        self._copy_bytes = 0
        self._words: list[int] = []
        self._written: dict[int, int] = {}
        self._addresses: list[int] = []
        self._append([item for launch in launches for item in (launch.call, launch.tasks)])
        most = max((launch.scratch_bytes for launch in launches), default=0)
        self.scratch_bytes = most + self._copy_bytes
        self.words = np.array(self._words, np.int64)
        self.positions, self.slots = np.array(self._addresses, np.intp).reshape(-1, 2).T
        del self._words, self._written, self._addresses

    def bound(self, bases: Sequence[int]) -> NDArray[np.int64]:
        """A copy of the words that can be run, given the address of each slot."""
        words = self.words.copy()
        words[self.positions] += np.array([*bases, words.ctypes.data])[self.slots]
        return words

    def _append(self, items: Sequence[Any]) -> int:
        """Write the items' words side by side, and return where, in bytes."""
        words = self._words
        start = len(words)
        words += items
        for position, item in enumerate(items, start):
            kind = type(item)
            if kind is int:
                continue
            if kind is float:
                words[position] = _float_bits(item)
            elif kind is View:
                words[position] = item.memory.offset + item.offset * item.item_size
                self._addresses += position, item.memory.slot
            elif kind in (Call, list, Relocatable):
                if id(item) not in self._written:
                    self._written[id(item)] = self._append(self._contents(item))
                words[position] = self._written[id(item)]
                self._addresses += position, _TABLE
        return start * 8

    def _contents(self, item: Call | list[Any] | Relocatable) -> list[Any]:
        if isinstance(item, Call):
            address, names = self._jit.load(item.kernel)
            return [address, *[item.arguments[name] for name in names]]
        if isinstance(item, Relocatable):
            inner = Table(self._jit, item.launches)
            self._copy_bytes = max(self._copy_bytes, apart(inner.words.nbytes))
            addresses = np.stack([inner.positions, inner.slots], 1).ravel().tolist()
            return [
                inner.count,
                len(inner.words),
                len(inner.slots),
                *inner.words.tolist(),
                *addresses,
            ]
        return item


def _float_bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(struct.unpack("i", np.float32(value).tobytes())[0])
