"""The processor that code is generated for."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from recaffe.errors import DeviceError


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return feature in _enabled(self.features)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def lanes(self) -> int:
        """The float32s in a vector."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") else 4

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.lanes < 16 else 32


@functools.cache
def _enabled(features: str) -> frozenset[str]:
    return frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))


_LIMITS = {"avx2": ("haswell", "+avx2,+fma"), "sse4": ("nehalem", "+sse4.2")}


def host_target(limit: str | None = None) -> Target:
    """This processor, or as much of it as `limit` or else RECAFFE_CPU_LIMIT allows."""
    from llvmlite import binding

    host = Target(
        binding.get_process_triple(),
        binding.get_host_cpu_name(),
        binding.get_host_cpu_features().flatten(),
    )
    limit = (limit or os.environ.get("RECAFFE_CPU_LIMIT", "")).lower()
    if not limit:
        return host
    usable = [name for name, (_, needs) in _LIMITS.items() if all(map(host.has, _enabled(needs)))]
    if limit not in usable:
        raise DeviceError(
            f"RECAFFE_CPU_LIMIT is {limit!r}, but this processor can be limited only to: "
            f"{', '.join(usable) or 'nothing'}"
        )
    return Target(host.triple, *_LIMITS[limit])
