"""A team of processes with a CUDA GPU each, through CuPy's binding of NCCL."""

from __future__ import annotations

import importlib
import pickle
from typing import Any, Protocol, cast

import numpy as np

from recaffe.backends.base import Backend
from recaffe.errors import DeviceError
from recaffe.graph.views import View
from recaffe.solver.parallel.team import Team, Value

# ncclAvg and ncclBfloat16 in nccl.h, since NCCL 2.10. Older releases of CuPy do not name them.
_AVERAGE, _BFLOAT16 = 4, 9
_NARROW = "y = isnan(x) ? 0x7FC0 : (__float_as_uint(x) + 0x8000u) >> 16"
_WIDEN = "y = __uint_as_float((unsigned int) x << 16)"


class _Cuda(Protocol):
    """What we need of the CUDA back end, beside the `address` of each allocation."""

    # The cupy.cuda.Stream on which it works.
    stream: Any


def _library() -> Any:
    try:
        nccl = importlib.import_module("cupy.cuda.nccl")
    except ImportError:
        nccl = None
    if nccl is None or not nccl.available:
        raise DeviceError(
            "Exchanging between GPUs needs CuPy and NCCL: install recaffe[cuda] and the "
            "nvidia-nccl package for the same CUDA release. Or start the processes with mpiexec."
        )
    return nccl


def is_available() -> bool:
    try:
        _library()
    except DeviceError:
        return False
    return True


def new_id() -> Any:
    """The name of a new team. The process that makes it must live until all have joined."""
    return _library().get_unique_id()


def check_device(name: str) -> None:
    if not name.startswith("cuda"):
        raise DeviceError(
            f"NCCL joins CUDA GPUs, and {name} is not one. Start the processes with mpiexec."
        )


class NcclTeam(Team):
    """GPUs that exchange through NCCL.

    Exchanges run on a stream of their own, so that neither backward nor the host waits.
    """

    def __init__(self, backend: Backend, team_id: Any, rank: int, size: int) -> None:
        check_device(backend.name)
        self.rank, self.size = rank, size
        self._nccl = _library()
        self._cupy = cupy = importlib.import_module("cupy")
        self._compute = cast(_Cuda, backend).stream
        self._device = cupy.cuda.Device(int(backend.name.partition(":")[2] or 0))
        with self._device:
            self._stream = cupy.cuda.Stream(non_blocking=True)
            try:
                self._ranks = self._nccl.NcclCommunicator(size, team_id, rank)
            except self._nccl.NcclError as error:
                raise DeviceError(
                    f"{backend.name} cannot join the other GPUs: {error}. Each rank needs a GPU "
                    "of its own; NCCL_DEBUG=WARN says more."
                ) from None
        self._narrow = cupy.ElementwiseKernel("float32 x", "uint16 y", _NARROW, "to_bf16")
        self._widen = cupy.ElementwiseKernel("uint16 x", "float32 y", _WIDEN, "from_bf16")

    def gather(self, value: Value) -> list[Value]:
        own = pickle.dumps(value)
        longest = max(self._lengths(own))
        # Unpickling stops before the padding.
        return [pickle.loads(part) for part in self._gather_bytes(own.ljust(longest, b"\0"))]

    def broadcast(self, value: Value) -> Value:
        own = b"" if self.rank else pickle.dumps(value)
        length = self._lengths(own)[0]
        with self._device, self._stream:
            array = self._cupy.asarray(np.frombuffer(own.ljust(length, b"\0"), np.uint8))
            address = array.data.ptr
            self._ranks.broadcast(
                address, address, length, self._nccl.NCCL_UINT8, 0, self._stream.ptr
            )
            received: Value = pickle.loads(self._to_host(array).tobytes())
        return received

    def average(self, backend: Backend, bucket: View, bf16: bool, last: bool) -> None:
        cupy, stream, count = self._cupy, self._stream, bucket.size
        address = bucket.memory.address + 4 * bucket.offset
        with self._device, stream:
            stream.wait_event(self._compute.record())
            if bf16 and count:
                memory = cupy.cuda.UnownedMemory(address, 4 * count, bucket, self._device.id)
                wide = cupy.ndarray((count,), np.float32, cupy.cuda.MemoryPointer(memory, 0))
                narrow = self._narrow(wide)
                address = narrow.data.ptr
                self._ranks.allReduce(address, address, count, _BFLOAT16, _AVERAGE, stream.ptr)
                self._widen(narrow, wide)
            else:
                kind = self._nccl.NCCL_FLOAT32
                self._ranks.allReduce(address, address, count, kind, _AVERAGE, stream.ptr)
            if last:
                self._compute.wait_event(stream.record())

    def _lengths(self, own: bytes) -> list[int]:
        parts = self._gather_bytes(len(own).to_bytes(8, "little"))
        return [int.from_bytes(part, "little") for part in parts]

    def _gather_bytes(self, own: bytes) -> list[bytes]:
        with self._device, self._stream:
            sent = self._cupy.asarray(np.frombuffer(own, np.uint8))
            received = self._cupy.empty((self.size, len(own)), np.uint8)
            self._ranks.allGather(
                sent.data.ptr, received.data.ptr, len(own), self._nccl.NCCL_UINT8, self._stream.ptr
            )
            return [row.tobytes() for row in self._to_host(received)]

    def _to_host(self, array: Any) -> Any:
        self._stream.synchronize()
        return array.get()
