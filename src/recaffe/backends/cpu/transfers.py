"""Large copies to and from the caller's arrays, by the team. NumPy would make them on one core."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import address_of
from recaffe.backends.cpu.kernels.copy import copy_launch
from recaffe.backends.cpu.kernels.launch import Machine
from recaffe.backends.cpu.table import Table
from recaffe.backends.cpu.team import ThreadPool
from recaffe.codegen.jit import Jit
from recaffe.graph.passes.layout import Buffer
from recaffe.graph.views import View, dense_strides

# In elements. With fewer, starting the team costs more than it saves.
_LEAST_COPIED, _LEAST_REORDERED = 1 << 17, 1 << 15
# Kernels read whole vectors, and a caller's array has no slack at its end.
_WHOLE = 64


class Transfers:
    """Copies between arrays and views by kernels. Each method returns whether it did the copy."""

    def __init__(self, machine: Machine, jit: Jit, pool: ThreadPool) -> None:
        self._machine, self._pool = machine, pool
        self._table = functools.lru_cache(64)(functools.partial(copying_table, jit, machine))

    def upload(self, target: View, source: NDArray[Any]) -> bool:
        if source.size < _LEAST_COPIED or not self._has_team():
            return False
        if not (_is_plain(source, target) and target.dtype == "float32" and target.is_dense()):
            return False
        count = source.size - source.size % _WHOLE
        self._copy(View(None, 0, (count,), (1,)), source.ctypes.data, address_of(target))
        rest = target.memory.bytes[(target.offset + count) * 4 : (target.offset + target.size) * 4]
        rest.view(np.float32)[:] = source.reshape(-1)[count:]
        return True

    def download(self, source: View, target: NDArray[Any]) -> bool:
        if source.size < _LEAST_REORDERED or "float" not in source.dtype:
            return False
        is_same = source.dtype == "float32" and source.is_dense()
        if is_same and (source.size < _LEAST_COPIED or not self._has_team()):
            return False
        if not _is_plain(target, source) or not target.flags.writeable:
            return False
        self._copy(source._replace(memory=None, offset=0), address_of(source), target.ctypes.data)
        return True

    def _has_team(self) -> bool:
        return self._machine.threads > 2 and self._pool.is_awake()

    def _copy(self, source: View, origin: int, destination: int) -> None:
        table = self._table(source)
        words = table.bound([origin, destination])
        threads = self._machine.threads if self._has_team() else 1
        self._pool.run(words.ctypes.data, table.count, table.scratch_bytes, threads)


def copying_table(jit: Jit, machine: Machine, source: View) -> Table:
    """Copies a view like `source`, which begins at slot 0, to dense float32 at slot 1."""
    size = math.prod(source.shape) * 4
    target = View(Buffer(size, slot=1), 0, source.shape, dense_strides(source.shape))
    origin = source._replace(memory=Buffer(size, slot=0), offset=0)
    return Table(jit, [copy_launch(machine, origin, target)])


def _is_plain(array: NDArray[Any], view: View) -> bool:
    return array.dtype == np.float32 and array.flags.c_contiguous and array.shape == view.shape
