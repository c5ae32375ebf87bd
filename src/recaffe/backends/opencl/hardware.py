"""What the choice of kernels depends on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import pyopencl as cl

from recaffe.backends.opencl import driver

# What multiplies in a product: float32 units, float16 units, integer dot products, or NVIDIA's
# tensor cores, on halves or on bytes.
Engine = Literal["float", "half", "dot", "tensor", "byte tensor"]

_LARGEST_GROUP = 256
_INTEL, NVIDIA = 0x8086, 0x10DE
# Intel counts execution units, of which about this many share a work-group's local memory.
_INTEL_UNITS_TOGETHER = 8
# A unit of Intel's Gen9, at its peak, does this many flops in 30 ms.
_LAUNCH_FLOPS_A_UNIT = 4e9
# From cl_ext.h: two queries that PyOpenCL lacks, and a bit of the second's answer.
SUB_GROUP_SIZES_INTEL, FEATURE_CAPABILITIES_INTEL, _DP4A_INTEL = 0x4108, 0x4256, 1


class Hardware(NamedTuple):
    units: int
    group_size: int
    # The size of the sub-groups that products should use, or 0 if they use local memory.
    lanes: int
    local_bytes: int
    memory_bytes: int
    largest_buffer: int
    shares_memory: bool
    # With "float", FP16 is only a way to store numbers.
    fp16_engine: Engine
    int8_engine: Engine | None
    is_cpu: bool
    is_nvidia: bool
    # The most work for one launch, as `watchdog` counts it.
    longest_launch: float
    # Whether events have times in nanoseconds. Apple's are in ticks, and sometimes zero.
    times_events: bool

    @classmethod
    def of(
        cls,
        device: cl.Device,
        query: Callable[[cl.Device, int], Sequence[int]] = driver.device_words,
    ) -> Hardware:
        extensions, is_cpu = set(device.extensions.split()), bool(device.type & cl.device_type.CPU)
        is_nvidia = device.vendor_id == NVIDIA and "cl_nv_device_attribute_query" in extensions
        is_intel_gpu = device.vendor_id == _INTEL and not is_cpu

        lanes = 0
        if is_intel_gpu and {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= extensions:
            # The narrowest leaves each work-item the most registers.
            lanes = min({8, 16}.intersection(query(device, SUB_GROUP_SIZES_INTEL)), default=0)
        # Intel's half arithmetic is faster only in sub-groups too wide to hold a good tile.
        has_halves = "cl_khr_fp16" in extensions and not is_cpu and not lanes
        has_dots = "cl_khr_integer_dot_product" in extensions
        if is_intel_gpu and "cl_intel_device_attribute_query" in extensions:
            has_dots = bool(query(device, FEATURE_CAPABILITIES_INTEL)[0] & _DP4A_INTEL)
        capability = (0, 0)
        if is_nvidia:
            capability = device.compute_capability_major_nv, device.compute_capability_minor_nv
            has_dots = capability >= (6, 1)
        has_tensor_cores = capability >= (8, 0)

        threads = min(device.max_work_group_size, device.max_work_item_sizes[0], _LARGEST_GROUP)
        units = max(device.max_compute_units // (_INTEL_UNITS_TOGETHER if is_intel_gpu else 1), 1)
        has_watchdog = device.kernel_exec_timeout_nv if is_nvidia else not is_cpu
        return cls(
            units=units,
            group_size=1 << threads.bit_length() - 1,
            lanes=lanes,
            local_bytes=device.local_mem_size,
            memory_bytes=device.global_mem_size,
            largest_buffer=device.max_mem_alloc_size,
            shares_memory=bool(device.host_unified_memory),
            fp16_engine="tensor" if has_tensor_cores else "half" if has_halves else "float",
            int8_engine="byte tensor" if has_tensor_cores else "dot" if has_dots else None,
            is_cpu=is_cpu,
            is_nvidia=is_nvidia,
            longest_launch=units * _LAUNCH_FLOPS_A_UNIT if has_watchdog else math.inf,
            times_events=device.platform.name != "Apple",
        )

    def engine(self, dtype: str) -> Engine:
        """What multiplies numbers of this type."""
        if "int8" in dtype:
            assert self.int8_engine, "only then is a net quantised"
            return self.int8_engine
        return self.fp16_engine if dtype == "float16" else "float"

    @property
    def prologue(self) -> str:
        """What every program starts with."""
        lines = {
            "#define NVIDIA": self.is_nvidia,
            "#define BYTES": self.int8_engine is not None,
            "#define WATCHDOG": self.longest_launch < math.inf,
            "#pragma OPENCL EXTENSION cl_khr_fp16 : enable": self.fp16_engine == "half",
            # A CPU's compiler takes minutes over the unrolled loops, and gains little.
            "#define UNROLL": self.is_cpu,
        }
        return "".join(f"{line}\n" for line, applies in lines.items() if applies)
