"""The little in which OpenCL C and CUDA C differ."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from importlib import resources
from typing import NamedTuple, Protocol


class _Compilable(Protocol):
    @property
    def source(self) -> str: ...

    @property
    def definitions(self) -> tuple[str, ...]: ...


@functools.cache
def source_file(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text(encoding="utf-8")


class Dialect(NamedTuple):
    header: str
    # How a kernel takes a pointer, and the statement that then gives it its name.
    pointer_parameter: str
    pointer_statement: str
    # Whether scalars are passed in vectors, as the driver spends time on each argument of a launch.
    packs_scalars: bool = False

    def program(self, launches: Iterable[_Compilable]) -> str:
        """A translation unit with the kernel of each launch, once."""
        headers = [source_file(__package__, name) for name in (self.header, "common.h")]
        parts = [part for launch in launches for part in (*launch.definitions, launch.source)]
        return "\n".join([*headers, *dict.fromkeys(parts)])


# A view is passed as two arguments: a buffer, and the distance in bytes to its first element.
OPENCL = Dialect(
    "opencl.h",
    "__global uchar* {name}_memory, ulong {name}_start",
    "__global {type}* {name} = (__global {type}*)({name}_memory + {name}_start);",
    packs_scalars=True,
)
# A view is passed as the address of its first element.
CUDA = Dialect("cuda.h", "{type}* {name}", "")
