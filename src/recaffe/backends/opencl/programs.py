"""Building kernels: many to a program, and once for all processes."""

from __future__ import annotations

import hashlib
import threading
import warnings
from collections.abc import Iterable, Sequence

import pyopencl as cl

from recaffe import cache
from recaffe.backends.gpu.dialect import OPENCL
from recaffe.backends.gpu.kernel import Launch
from recaffe.backends.opencl.driver import KernelObject
from recaffe.errors import DeviceError

_OPTIONS = ["-cl-std=CL1.2", "-w"]
_LOG_LINES = 20


class GroupTooLarge(DeviceError):
    """A kernel needs so many registers that the device cannot run a whole group of it."""

    def __init__(self, device: str, launch: Launch, largest: int) -> None:
        super().__init__(
            f"{device} runs only {largest} work-items in a group of our {launch.label} kernel, "
            f"which needs {launch.group_size}; update the driver, or choose another device"
        )
        self.asked = launch.group_size


class Programs:
    """Builds a device's kernels, and caches them on the disk.

    Kernels are built when the first is needed, together with all that were announced. The cache has
    an entry for each program's binary, and one for each kernel that names it.
    """

    def __init__(self, name: str, context: cl.Context, identity: str, prologue: str) -> None:
        self._name, self._context, self._prologue = name, context, prologue
        (self._device,) = context.devices
        header = hashlib.sha256((prologue + OPENCL.program([])).encode()).hexdigest()
        self._prefix = f"{identity}\n{_OPTIONS}\n{header}\n"
        self._announced: dict[str, Launch] = {}
        self._built: dict[str, cl.Program] = {}
        self._lock = threading.Lock()

    def announce(self, launches: Iterable[Launch]) -> None:
        with self._lock:
            self._announced.update({x.name: x for x in launches if x.name not in self._built})

    def kernel(self, launch: Launch) -> KernelObject:
        """A new kernel object for a launch, with arguments of its own."""
        with self._lock:
            if launch.name not in self._built:
                wanted, self._announced = self._announced | {launch.name: launch}, {}
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", cl.CompilerWarning)
                    if missing := [x for x in wanted.values() if not self._load(x.name)]:
                        self._build(missing)
        kernel = KernelObject(self._built[launch.name], launch.name)
        if (largest := kernel.largest_group(self._device)) < launch.group_size:
            raise GroupTooLarge(self._name, launch, largest)
        return kernel

    def _load(self, name: str) -> bool:
        names = None if name in self._built else cache.load("opencl", self._prefix + name)
        binary = names and cache.load("opencl", f"{self._prefix}binary of {names.decode()}")
        if names and binary:
            try:
                program = cl.Program(self._context, [self._device], [binary]).build(_OPTIONS)
            except cl.Error:
                return False
            self._built.update(dict.fromkeys(names.decode().split(), program))
        return name in self._built

    def _build(self, launches: Sequence[Launch]) -> None:
        source = self._prologue + OPENCL.program(launches)
        # Wrapping the bare program keeps PyOpenCL from caching it a second time.
        program = cl.Program(cl._cl._Program(self._context, source))
        try:
            program.build(_OPTIONS)
        except cl.Error as error:
            lines = [line for line in str(error).splitlines() if line and "Warning:" not in line]
            log = "\n".join(lines[:_LOG_LINES])
            raise DeviceError(
                f"the driver of {self._name} could not build our kernels. Update the driver, or "
                f"choose another device, and report this:\n{log}"
            ) from None
        names = " ".join(launch.name for launch in launches)
        if cache.store("opencl", f"{self._prefix}binary of {names}", program.binaries[0]):
            for launch in launches:
                cache.store("opencl", self._prefix + launch.name, names.encode())
        self._built.update(dict.fromkeys(names.split(), program))
