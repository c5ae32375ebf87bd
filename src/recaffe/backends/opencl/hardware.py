"""What the choice of kernels depends on."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import pyopencl as cl

# What multiplies in a product: float32 units, float16 units, or NVIDIA's tensor cores.
Engine = Literal["float", "half", "tensor"]

_LARGEST_GROUP = 256
_INTEL, NVIDIA = 0x8086, 0x10DE
# Intel counts execution units, of which about this many share a work-group's local memory.
_INTEL_UNITS_TOGETHER = 8
# A unit of Intel's Gen9, at its peak, does this many flops in 30 ms.
_LAUNCH_FLOPS_A_UNIT = 4e9


class Hardware(NamedTuple):
    units: int
    group_size: int
    local_bytes: int
    memory_bytes: int
    largest_buffer: int
    # The engine for FP16. With "float", FP16 is only a way to store numbers.
    fp16_engine: Engine
    is_cpu: bool
    is_nvidia: bool
    # The most work for one launch, as `watchdog` counts it.
    longest_launch: float
    # Whether events have times in nanoseconds. Apple's are in ticks, and sometimes zero.
    times_events: bool

    @classmethod
    def of(cls, device: cl.Device) -> Hardware:
        is_cpu, is_nvidia = bool(device.type & cl.device_type.CPU), device.vendor_id == NVIDIA
        extensions = device.extensions.split()
        is_nvidia = is_nvidia and "cl_nv_device_attribute_query" in extensions
        engine: Engine = "half" if "cl_khr_fp16" in extensions and not is_cpu else "float"
        if is_nvidia and device.compute_capability_major_nv >= 8:
            engine = "tensor"
        together = _INTEL_UNITS_TOGETHER if device.vendor_id == _INTEL and not is_cpu else 1
        threads = min(device.max_work_group_size, device.max_work_item_sizes[0], _LARGEST_GROUP)
        units = max(device.max_compute_units // together, 1)
        has_watchdog = device.kernel_exec_timeout_nv if is_nvidia else not is_cpu
        return cls(
            units=units,
            group_size=1 << threads.bit_length() - 1,
            local_bytes=device.local_mem_size,
            memory_bytes=device.global_mem_size,
            largest_buffer=device.max_mem_alloc_size,
            fp16_engine=engine,
            is_cpu=is_cpu,
            is_nvidia=is_nvidia,
            longest_launch=units * _LAUNCH_FLOPS_A_UNIT if has_watchdog else math.inf,
            times_events=device.platform.name != "Apple",
        )

    @property
    def prologue(self) -> str:
        """What every program starts with."""
        lines = {
            "#define NVIDIA": self.is_nvidia,
            "#define WATCHDOG": self.longest_launch < math.inf,
            "#pragma OPENCL EXTENSION cl_khr_fp16 : enable": self.fp16_engine == "half",
            # A CPU's compiler takes minutes over the unrolled loops, and gains little.
            "#define UNROLL": self.is_cpu,
        }
        return "".join(f"{line}\n" for line, applies in lines.items() if applies)
