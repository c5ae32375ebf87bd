"""The processor that code is generated for."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from recaffe.codegen.processor import arm_features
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


@functools.cache
def _enabled(features: str) -> frozenset[str]:
    return frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))


# A processor to schedule for, the features that it must have, and those that it may keep.
_LIMITS = {
    "avx512": ("skylake-avx512", "+avx2,+fma,+avx512bw", ("avx512vnni", "avx512bf16")),
    "avxvnni": ("haswell", "+avx2,+fma,+avxvnni", ()),
    "avx2": ("haswell", "+avx2,+fma", ()),
    "sse4": ("nehalem", "+sse4.2", ()),
}


def host_target(limit: str | None = None) -> Target:
    """This processor, or as much of it as `limit` or else RECAFFE_CPU_LIMIT allows."""
    from llvmlite import binding

    host = Target(
        binding.get_process_triple(),
        binding.get_host_cpu_name(),
        binding.get_host_cpu_features().flatten(),
    )
    if host.triple.startswith(("aarch64", "arm64")):
        features = [host.features, *(f"+{name}" for name in arm_features())]
        host = host._replace(features=",".join(filter(None, features)))
    limit = (limit or os.environ.get("RECAFFE_CPU_LIMIT", "")).lower()
    if not limit:
        return host
    usable = [name for name, row in _LIMITS.items() if all(map(host.has, _enabled(row[1])))]
    if limit not in usable:
        raise DeviceError(
            f"RECAFFE_CPU_LIMIT is {limit!r}, but this processor can be limited only to: "
            f"{', '.join(usable) or 'nothing'}"
        )
    cpu, needed, optional = _LIMITS[limit]
    return Target(host.triple, cpu, needed + "".join(f",+{x}" for x in optional if host.has(x)))
