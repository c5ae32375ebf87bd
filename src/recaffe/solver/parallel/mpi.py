"""A team of MPI ranks, through mpi4py."""

from __future__ import annotations

import importlib
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Backend
from recaffe.backends.host import HostBackend, as_array
from recaffe.cores import usable_processors
from recaffe.errors import UsageError
from recaffe.graph.views import View
from recaffe.solver.parallel import cores
from recaffe.solver.parallel.team import Team, Value

# Where MPICH, Intel MPI, Open MPI, MVAPICH and srun tell a process how many were started.
_SIZE_VARIABLES = (
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
_SPIN_SECONDS, _NAP_SECONDS = 0.002, 0.0002
_LAST_WORDS_SECONDS = 1
# In elements: small enough that converting a piece stays in the cache.
_BF16_PIECE = 1 << 18


def launched_count() -> int:
    """How many processes a launcher started, of which this is one; 1 without a launcher."""
    values = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 1)


class MpiTeam(Team):
    """The ranks of MPI_COMM_WORLD. Joining also takes this rank's share of the machine's cores."""

    def __init__(self) -> None:
        count = launched_count()
        alone = "To run separate copies on purpose, add --nodistributed."
        try:
            self._mpi = mpi = importlib.import_module("mpi4py.MPI")
        except (ImportError, RuntimeError) as error:
            raise UsageError(
                f"This is one of {count} processes started by a launcher, but they cannot train "
                f'together without mpi4py and an MPI library: pip install "recaffe[mpi]", and '
                f"mpich if the machine has no MPI. {alone} ({str(error).splitlines()[0]})"
            ) from None
        self._world = world = mpi.COMM_WORLD
        self.rank, self.size = world.rank, world.size
        if self.size != count:
            raise UsageError(
                f"The launcher started {count} processes, but MPI sees {self.size}: mpi4py uses "
                f"{mpi.get_vendor()[0]}, which does not match the launcher. Use that library's own "
                f"mpiexec, or srun --mpi=pmi2. {alone}"
            )
        machine = world.Split_type(mpi.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank: int = machine.rank
        masks = machine.allgather(usable_processors())
        cores.claim(cores.share(masks, machine.rank), machine.size)
        machine.Free()
        # Most MPI libraries move data only inside their calls, so overlap takes a thread.
        threaded = mpi.Query_thread() >= mpi.THREAD_SERIALIZED
        self._thread = ThreadPoolExecutor(1, "recaffe-exchange") if threaded else None
        self._under_way: list[Future[None]] = []
        self._staged: list[tuple[View, NDArray[Any]]] = []

    def gather(self, value: Value) -> list[Value]:
        self._meet()
        return list(self._world.allgather(value))

    def broadcast(self, value: Value) -> Value:
        self._meet()
        received: Value = self._world.bcast(value)
        return received

    def average(self, backend: Backend, bucket: View, bf16: bool, last: bool) -> None:
        if isinstance(backend, HostBackend):
            array = as_array(bucket)
        else:
            array = np.empty(bucket.shape, np.float32)
            backend.download(bucket, array)
            self._staged.append((bucket, array))
        if self._thread and not last:
            self._under_way.append(self._thread.submit(self._average, array, bf16))
            return
        while self._under_way:
            self._under_way.pop(0).result()
        self._average(array, bf16)
        while self._staged:
            backend.upload(*self._staged.pop())

    def abort(self) -> None:
        """End every rank, wherever it is waiting."""
        # An abort can overtake our last words on their way through the launcher.
        time.sleep(_LAST_WORDS_SECONDS)
        self._world.Abort(1)

    def _average(self, array: NDArray[np.float32], bf16: bool) -> None:
        self._meet()
        with np.errstate(all="ignore"):
            if bf16:
                for start in range(0, array.size, _BF16_PIECE):
                    self._average_as_bf16(array[start : start + _BF16_PIECE])
            else:
                self._world.Allreduce(self._mpi.IN_PLACE, array)
                array *= np.float32(1 / self.size)

    def _average_as_bf16(self, array: NDArray[np.float32]) -> None:
        """Average over the ranks, sending bfloat16.

        MPI cannot add that, so each rank sums a slice in float32, and hands it round.
        """
        sent = np.zeros((self.size, -(-array.size // self.size)), np.uint16)
        sent.reshape(-1)[: array.size] = to_bf16(array)
        received = np.empty_like(sent)
        self._world.Alltoall(sent, received)
        self._world.Allgather(to_bf16(from_bf16(received).mean(axis=0)), sent)
        array[...] = from_bf16(sent.reshape(-1)[: array.size])

    def _meet(self) -> None:
        """Wait for the others. MPI's own waiting would spin on a core that has work to do."""
        request, patience = self._world.Ibarrier(), time.perf_counter() + _SPIN_SECONDS
        while not request.Test():
            if time.perf_counter() > patience:
                time.sleep(_NAP_SECONDS)


def to_bf16(array: NDArray[np.float32]) -> NDArray[np.uint16]:
    """The nearest bfloat16's bits."""
    bits = ((array.view(np.uint32) + np.uint32(0x8000)) >> 16).astype(np.uint16)
    bits[np.isnan(array)] = 0x7FC0  # Rounding up can carry a NaN over into zero.
    return bits


def from_bf16(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)
