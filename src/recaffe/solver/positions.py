"""What a net carries from pass to pass beside its weights, as JSON for a snapshot."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

from recaffe.net.blobs.synced_memory import SyncedMemory
from recaffe.net.net import Net


def position(net: Net) -> dict[str, Any]:
    """The place in the data, the random state, and the states of recurrent layers."""
    states = {
        name: [
            memory.shape,
            base64.b64encode(memory.copy(memory.shape).astype("<f4").data).decode(),
        ]
        for name, memory in _states(net).items()
        if not memory.is_zero
    }
    return net.position() | {"states": states}


def seek(net: Net, position: dict[str, Any], rank: int = 0) -> None:
    """Put a net back at a `position`.

    Positions are rank 0's. Other ranks have their own random numbers and their own sequences.
    """
    seed, count = int(position["seed"]) + rank, int(position["forward_count"])
    net.seek(position | {"seed": seed, "forward_count": count})
    for name, memory in _states(net).items():
        if name in position["states"] and not rank:
            shape, text = position["states"][name]
            memory.assign(np.frombuffer(base64.b64decode(text), "<f4").reshape(shape))
        else:
            memory.clear()


def _states(net: Net) -> dict[str, SyncedMemory]:
    return {
        f"{wired.name}/{key}": memory
        for wired in net.layers
        for key, memory in wired.states.items()
    }
