"""A large float32 matrix product, to measure the machine's arithmetic peak."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.worker import Step


def product(library: str, size: int) -> Step:
    """`library` is "numpy" or "torch"."""
    arrays = importlib.import_module(library)
    a, b, c = (arrays.ones((size, size), dtype=arrays.float32) for _ in range(3))
    return lambda: float(arrays.matmul(a, b, out=c)[0, 0])
