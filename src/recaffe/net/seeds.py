"""Where nets get their randomness."""

from __future__ import annotations

import threading

import numpy as np

_lock = threading.Lock()
_source = np.random.SeedSequence()


def set_seed(seed: int) -> None:
    """Make every net created from now on repeatable."""
    global _source
    _source = np.random.SeedSequence(seed % 2**64)


def next_seed() -> np.random.SeedSequence:
    with _lock:
        return _source.spawn(1)[0]
