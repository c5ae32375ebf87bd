"""A CUDA GPU: its memory, its stream and its copies."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Backend, Memory, address_of
from recaffe.backends.cuda.memory import Allocation
from recaffe.backends.cuda.overflow import RecentRuns
from recaffe.backends.cuda.trials import StepTrials
from recaffe.backends.gpu import staging
from recaffe.backends.gpu.dialect import CUDA
from recaffe.backends.gpu.kernel import Launch, Target
from recaffe.backends.gpu.maps import map_launch
from recaffe.graph.passes.layout import Buffer
from recaffe.graph.scalar import COPY
from recaffe.graph.tensor import ITEM_SIZES
from recaffe.graph.views import View

if TYPE_CHECKING:
    from recaffe.backends.cuda.runtime import Runtime

# Each precision's type for operands that are floats, and the compute capability that it needs.
PRECISIONS = {
    "float32": ("float32", 0),
    "tf32": ("float32", 80),
    "fp16": ("float16", 0),
    "bf16": ("bfloat16", 80),
    "int8": ("float16", 80),
}
# kDLCUDA in dlpack.h.
_DLPACK_CUDA = 2
# The bus takes no longer over half of this than a further launch takes.
_LEAST_HALVED_BYTES = 4 << 20


class CudaDevice(Backend):
    asynchronous = True

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.stream = runtime, runtime.stream
        self.name = f"cuda:{runtime.index}"
        self.dlpack_device = _DLPACK_CUDA, runtime.index
        self.precisions = [n for n, (_, least) in PRECISIONS.items() if runtime.capability >= least]
        # Tensor cores came with capability 7.0.
        narrow = ["bf16", "tf32"] if "bf16" in self.precisions else ["fp16"]
        self.faster_precisions = narrow * (runtime.capability >= 70)
        self.target = Target(CUDA, runtime.units)
        self.trials = StepTrials(self, runtime)
        self.recent_runs = RecentRuns(self._clone)
        self._widening_launch = functools.lru_cache(16)(self._new_widening_launch)

    def properties(self) -> dict[str, object]:
        runtime = self.runtime
        return {
            "Name": runtime.model,
            "Major revision number": runtime.capability // 10,
            "Minor revision number": runtime.capability % 10,
            "Total global memory": runtime.total_bytes,
            "Number of multiprocessors": runtime.units,
            "Precisions": ", ".join(self.precisions),
            **runtime.versions,
        }

    def allocate(self, size: int) -> Allocation:
        with self.runtime.current():
            return self.runtime.allocate(size)

    def memory(self) -> Memory:
        with self.runtime.current():
            return self.runtime.memory()

    def synchronize(self) -> None:
        self.runtime.synchronize()

    def upload(self, target: View, source: NDArray[Any]) -> None:
        if target.dtype == "bfloat16":
            wide = self.empty(target.shape)
            self.upload(wide, source)
            self.copy(wide, target)
            return
        array = np.ascontiguousarray(source, target.dtype)
        if array.size != target.size:
            array = np.ascontiguousarray(np.broadcast_to(array, target.shape))
        with self.runtime.current():
            self.recent_runs.preserve(target.memory)
            self.runtime.upload(address_of(target), array.reshape(-1).view(np.uint8))

    def upload_for_fp16(self, target: View, source: NDArray[Any]) -> None:
        if source.nbytes < _LEAST_HALVED_BYTES or not staging.can_halve(source):
            self.upload(target, source)
            return
        with self.runtime.current():
            halves, floats = self.empty(target.shape, "float16"), np.ascontiguousarray(source)
            self.runtime.upload(address_of(halves), floats.reshape(-1).view(np.uint8), halves=True)
            self.recent_runs.preserve(target.memory)
            # The plan stays that for float32, which smaller arrays and earlier calls need.
            places = {view.dtype: address_of(view) for view in (halves, target)}
            self.runtime.start([self._widening_launch(target.size)], lambda v: places[v.dtype])

    def _new_widening_launch(self, count: int) -> Launch:
        floats = View(Buffer(4 * count), 0, (count,), (1,))
        launch = map_launch(self.target, COPY, [floats._replace(dtype="float16")], [floats])
        self.runtime.load([launch])
        return launch

    def download(self, source: View, target: NDArray[Any]) -> None:
        if target.dtype.name in ITEM_SIZES:
            self.start_download(source, target)()
            return
        known = np.empty(source.shape, "int32" if source.dtype == "int32" else "float32")
        self.download(source, known)
        target[...] = known

    def start_download(self, source: View, target: NDArray[Any]) -> Callable[[], None]:
        if not source.size:
            return lambda: None
        if source.dtype != (dtype := target.dtype.name) or not source.is_dense():
            source, scattered = self.empty(source.shape, dtype), source
            self.copy(scattered, source)
        with self.runtime.current():
            arrive = self.runtime.start_download(
                target.reshape(-1).view(np.uint8), address_of(source)
            )
            check = self.recent_runs.start_check()

        def wait() -> None:
            arrive()
            check(target)

        return wait

    def copy(self, source: View, target: View) -> None:
        runtime = self.runtime
        if not source.size:
            return
        with runtime.current():
            if source.dtype == target.dtype and source.is_dense():
                runtime.copy(address_of(target), address_of(source), source.size * source.item_size)
            else:
                launches = [map_launch(self.target, COPY, [source], [target])]
                runtime.load(launches)
                runtime.start(launches, address_of)

    def export(self, view: View, owner: object, request: dict[str, Any]) -> Any:
        with self.runtime.current():
            return self.runtime.export(address_of(view), view, owner, request)

    def borrow(self, array: Any) -> View:
        with self.runtime.current():
            return self.runtime.borrow(array).view()

    def _clone(self, memory: Allocation) -> Allocation:
        copy = self.runtime.allocate(memory.nbytes)
        self.runtime.copy(copy.address, memory.address, memory.nbytes)
        return copy
