"""One GPU through CuPy: its memory, its stream, its kernels and its graphs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from cupy import cuda
from numpy.typing import NDArray

from recaffe.backends.base import Memory, OutOfMemory
from recaffe.backends.cuda import cublas, cudnn, cudnn_api, driver, nvrtc
from recaffe.backends.cuda.launch import Addresses, Call, Launch
from recaffe.backends.cuda.memory import Allocation, Borrowed
from recaffe.backends.cuda.transfers import Transfers
from recaffe.backends.gpu.dialect import CUDA
from recaffe.errors import DeviceError
from recaffe.graph.views import View


class Runtime:
    def __init__(self, index: int) -> None:
        self.index, self._lock = index, threading.RLock()
        facts = cuda.runtime.getDeviceProperties(index)
        self.model: str = facts["name"].decode()
        self.units: int = facts["multiProcessorCount"]
        self.capability: int = 10 * facts["major"] + facts["minor"]
        self.total_bytes: int = facts["totalGlobalMem"]
        self.versions = {
            "CUDA driver": str(cuda.runtime.driverGetVersion()),
            "NVRTC": nvrtc.version(),
            "cuBLAS": str(cublas.version()),
            "cuDNN": str(cudnn_api.version()),
        }
        try:
            with self.current():
                # It keeps step with the default stream, which CuPy and PyTorch use.
                self.stream = cuda.Stream()
                self._recorder = cuda.Stream(non_blocking=True)
                self._transfers = Transfers(self.stream)
                self.cublas, self.cudnn = cublas.Cublas(), cudnn.Cudnn()
        except cuda.runtime.CUDARuntimeError as error:
            raise DeviceError(
                f"cuda:{index} cannot be opened ({error}). See in nvidia-smi what else is using "
                "it. A forked process cannot use its parent's GPU: start it with spawn"
            ) from None
        self._pool = cuda.MemoryPool()
        self._kernels: dict[str, Any] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's device, and lock out other threads. The other methods need it."""
        with self._lock, cuda.Device(self.index):
            yield

    def memory(self) -> Memory:
        return Memory(cuda.runtime.memGetInfo()[0] + self._pool.free_bytes(), self.total_bytes)

    def allocate(self, size: int) -> Allocation:
        try:
            pointer = self._pool.malloc(size)
        except cuda.memory.OutOfMemoryError:
            free, held = self.memory().available, self._pool.used_bytes()
            message = (
                f"cuda:{self.index} is out of memory: {size / 2**30:.2f} GiB more were needed, and "
                f"{free / 2**30:.2f} of its {self.total_bytes / 2**30:.1f} GiB are free"
            )
            raise OutOfMemory(message, held + size, held + free) from None
        return Allocation(pointer.ptr, size, pointer)

    def upload(self, target: int, source: NDArray[np.uint8], halves: bool = False) -> None:
        self._transfers.send(target, source, halves)

    def start_download(self, target: NDArray[np.uint8], source: int) -> Callable[[], None]:
        return self._transfers.fetch(target, source)

    def copy(self, target: int, source: int, size: int) -> None:
        cuda.runtime.memcpyAsync(target, source, size, cuda.runtime.memcpyDefault, self.stream.ptr)

    def synchronize(self) -> None:
        self.stream.synchronize()

    def export(self, address: int, view: View, owner: object, request: dict[str, Any]) -> Any:
        """A DLPack capsule of a dense view."""
        memory = cuda.UnownedMemory(address, view.size * view.item_size, owner, self.index)
        with self.stream:
            array = cupy.ndarray(view.shape, view.dtype, cuda.MemoryPointer(memory, 0))
            return array.__dlpack__(**request)

    def borrow(self, array: Any) -> Borrowed:
        """Another library's array, where it lies. Our stream waits for whatever fills it."""
        with self.stream:
            seen = cupy.from_dlpack(array)
        return Borrowed(seen.data.ptr, seen.shape, seen.strides, seen.dtype.name, seen)

    def load(self, launches: Iterable[Launch]) -> None:
        """Compile the kernels that are new, each by itself so that the cache serves any net."""
        new = {x.name: x for x in launches if not (isinstance(x, Call) or x.name in self._kernels)}
        if not new:
            return
        build = functools.partial(nvrtc.machine_code, capability=self.capability)
        with ThreadPoolExecutor() as threads:
            codes = threads.map(build, [CUDA.program([launch]) for launch in new.values()])
            for name, code in zip(new, codes, strict=True):
                module = cuda.Module()
                module.load(code)
                self._kernels[name] = kernel = module.get_function(name)
                if size := new[name].shared_bytes:
                    limit = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    cuda.driver.funcSetAttribute(kernel.ptr, limit, size)

    def start(self, launches: Iterable[Launch], address: Addresses, stream: Any = None) -> None:
        stream = stream or self.stream
        for launch in launches:
            if isinstance(launch, Call):
                launch.start(address, stream.ptr)
                continue
            values = [np.uint64(address(x)) if isinstance(x, View) else x for x in launch.arguments]
            sizes = launch.groups, (launch.group_size,)
            self._kernels[launch.name](*sizes, tuple(values), launch.shared_bytes, stream)

    def record(
        self, work: Sequence[Sequence[Launch]], address: Addresses, after: Sequence[Sequence[int]]
    ) -> Callable[[], None]:
        """A function that runs each item of `work` once those that `after` names are done."""

        def issue(stream: Any) -> None:
            ends: list[list[int]] = []
            for launches, earlier in zip(work, after, strict=True):
                driver.capture_after(stream.ptr, [*{n: 0 for i in earlier for n in ends[i]}])
                self.start(launches, address, stream)
                ends.append(driver.captured_last(stream.ptr))

        return self._capture(issue)

    def record_timed(
        self, work: Sequence[Sequence[Launch]], address: Addresses
    ) -> Callable[[], list[float]]:
        """A function that runs the items of `work` in turn, and returns the seconds of each."""
        events = [cuda.Event() for _ in range(len(work) + 1)]

        def issue(stream: Any) -> None:
            for launches, event in zip([(), *work], events, strict=True):
                self.start(launches, address, stream)
                driver.capture_timestamp(stream.ptr, event.ptr)

        def run() -> list[float]:
            replay()
            self.synchronize()
            return [cuda.get_elapsed_time(*pair) / 1e3 for pair in itertools.pairwise(events)]

        replay = self._capture(issue)
        return run

    def _capture(self, issue: Callable[[Any], None]) -> Callable[[], None]:
        self._recorder.begin_capture()
        try:
            issue(self._recorder)
        finally:
            graph = self._recorder.end_capture()
        return functools.partial(graph.launch, self.stream)
