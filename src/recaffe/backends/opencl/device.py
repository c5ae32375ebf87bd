"""One OpenCL device: its queue, its memory and its built kernels."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from recaffe.backends.base import Backend, Memory
from recaffe.backends.gpu.dialect import OPENCL
from recaffe.backends.gpu.kernel import Target
from recaffe.backends.gpu.maps import map_launch
from recaffe.backends.gpu.overflow import Overflow
from recaffe.backends.opencl.executable import Lowered, OpenClExecutable
from recaffe.backends.opencl.failures import explained
from recaffe.backends.opencl.hardware import Hardware
from recaffe.backends.opencl.memory import Allocator, DeviceMemory
from recaffe.backends.opencl.programs import Programs
from recaffe.backends.opencl.transfers import StagedTransfers, Transfers
from recaffe.errors import DeviceError
from recaffe.graph.scalar import COPY
from recaffe.graph.views import View, dense_strides

LEAST_GROUP_SIZE = 64
_FP16 = {"float": "storage", "half": "arithmetic", "tensor": "arithmetic on tensor cores"}
_INT8 = {None: "no", "dot": "dot products", "byte tensor": "tensor cores"}


class OpenClDevice(Backend):
    """An OpenCL device, with its queue and its memory.

    `hardware` may claim less than the device has.
    """

    asynchronous = True

    def __init__(self, name: str, device: cl.Device, hardware: Hardware | None = None) -> None:
        self.name, self.device = name, device
        self.hardware = hardware = hardware or Hardware.of(device)
        if hardware.group_size < LEAST_GROUP_SIZE:
            raise DeviceError(
                f"{name} ({device.name}) runs {hardware.group_size} work-items in a group, and our "
                f"kernels need {LEAST_GROUP_SIZE}; choose another device"
            )
        self.identity = f"{device.name}\n{device.platform.version}\n{device.driver_version}"
        self.precisions = ["float32", "fp16", *["int8"] * bool(hardware.int8_engine)]
        self.largest_buffer, self.shares_memory = hardware.largest_buffer, hardware.shares_memory
        with explained(name):
            self._context = context = cl.Context([device])
            self.queue = cl.CommandQueue(context)
            self.transfers = (Transfers if hardware.shares_memory else StagedTransfers)(self.queue)
        self.programs = Programs(name, context, self.identity, hardware.prologue)
        self._allocator = Allocator(name, context, hardware)
        self._caller = threading.local()
        self._process = os.getpid()
        atexit.register(self._drain)

    @property
    def unchecked(self) -> set[Overflow]:
        """The alarms of the FP16 programs that this thread has run since it last looked."""
        alarms: set[Overflow] = vars(self._caller).setdefault("alarms", set())
        return alarms

    @functools.cached_property
    def timed_queue(self) -> cl.CommandQueue:
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self._context, properties=profiling)

    def properties(self) -> dict[str, object]:
        device = self.device
        return {
            "Name": device.name.strip(),
            "Kind": "CPU" if self.hardware.is_cpu else "GPU",
            "Driver": f"{device.platform.name} {device.driver_version}",
            "Total global memory": device.global_mem_size,
            "Largest buffer": device.max_mem_alloc_size,
            "Total shared memory per block": device.local_mem_size,
            "Maximum threads per block": device.max_work_group_size,
            "Number of multiprocessors": device.max_compute_units,
            "Shares the host's memory": "Yes" if self.hardware.shares_memory else "No",
            "FP16": _FP16[self.hardware.fp16_engine],
            "int8": _INT8[self.hardware.int8_engine],
        }

    def allocate(self, size: int) -> DeviceMemory:
        return self._allocator.allocate(size)

    def memory(self) -> Memory:
        return Memory(self._allocator.total - self._allocator.used, self._allocator.total)

    def upload(self, target: View, source: NDArray[Any]) -> None:
        self._check_process()
        if target.size:
            array = np.ascontiguousarray(np.broadcast_to(source, target.shape), target.dtype)
            with explained(self.name):
                self.transfers.write(*_place(target), _bytes(array))

    def share(self, array: NDArray[Any]) -> View | None:
        self._check_process()
        memory = self._allocator.share(array) if self.shares_memory else None
        if memory is None:
            return None
        # After an interruption, kernels may still be reading when the view is dropped.
        weakref.finalize(memory, self._drain, array).atexit = False
        return View(memory, 0, array.shape, dense_strides(array.shape), array.dtype.name)

    def download(self, source: View, target: NDArray[Any]) -> None:
        self._check_process()
        self._check_alarms()
        if not source.size:
            return
        source, array = self._dense(source), _of_type(target, source.dtype)
        with explained(self.name):
            self.transfers.read(*_place(source), _bytes(array))
        if array is not target:
            target[...] = array

    def start_download(self, source: View, target: NDArray[Any]) -> Callable[[], None]:
        self._check_process()
        if not source.size:
            return super().start_download(source, target)
        checks = self._start_checks()
        source, array = self._dense(source), _of_type(target, source.dtype)
        with explained(self.name):
            arrive = self.transfers.start_read(*_place(source), _bytes(array))

        def wait() -> None:
            with explained(self.name):
                arrive()
            for check in checks:
                check()
            if array is not target:
                target[...] = array

        return wait

    def copy(self, source: View, target: View) -> None:
        if source.size:
            smallest = Target(OPENCL, self.hardware.units, LEAST_GROUP_SIZE)
            launch = map_launch(smallest, COPY, [source], [target])
            executable = OpenClExecutable(self, [Lowered([launch])])
            executable.bind(())
            executable.run(None)

    def spoil(self, view: View) -> None:
        """Fill a view's whole allocation with bits that are NaN in every float type."""
        with explained(self.name):
            buffer = view.memory.buffer
            cl.enqueue_fill_buffer(
                self.queue, buffer, np.array([-1], np.int32), 0, buffer.size // 4 * 4
            )

    def synchronize(self) -> None:
        self._check_process()
        with explained(self.name):
            self.queue.finish()
        self._check_alarms()

    def _dense(self, view: View) -> View:
        if view.is_dense():
            return view
        dense = self.empty(view.shape, view.dtype)
        self.copy(view, dense)
        return dense

    def _start_checks(self) -> list[Callable[[], None]]:
        alarms = vars(self._caller).pop("alarms", ())
        return [overflow.start_check() for overflow in alarms]

    def _check_alarms(self) -> None:
        for check in self._start_checks():
            check()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self.name} was opened before this process forked, and OpenCL drivers do not "
                "survive that. Start workers with multiprocessing's 'spawn', or fork first"
            )

    def _drain(self, *_in_use: object) -> None:
        """Wait for the queue.

        Drivers crash when they are unloaded, or memory is freed, with kernels under way.
        """
        if os.getpid() == self._process:
            with contextlib.suppress(cl.Error):
                self.queue.finish()


def _of_type(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    return array if array.dtype == dtype else np.empty(array.shape, dtype)


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _place(view: View) -> tuple[cl.Buffer, int]:
    return view.memory.buffer, view.memory.start + view.offset * view.item_size
