"""The plans that a net remembers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from recaffe.graph.ops import Shape
from recaffe.net.blobs.blob import Blob
from recaffe.net.blobs.synced_memory import SyncedMemory
from recaffe.net.plans.plan import Plan
from recaffe.net.wiring.wired_layer import WiredLayer

# Enough for an image pyramid, without letting large old plans hold on to memory.
_SPARE_PLANS = 48
_MOST_IDLE_BYTES = 128 << 20
_ALWAYS_KEPT_PLANS = 4


class Pass(NamedTuple):
    """A plan, and what to do to the memories that it does not write."""

    plan: Plan
    shapes: Sequence[tuple[Blob, Shape]] = ()
    # Computed on the way, but stored only if someone asks.
    skipped: Sequence[tuple[SyncedMemory, Shape]] = ()
    zeroed: Sequence[SyncedMemory] = ()
    saved: Sequence[tuple[WiredLayer, int, SyncedMemory]] = ()


class PassCache:
    def __init__(self, layers: int) -> None:
        # A net that runs layer by layer has two plans for each.
        self._most = _SPARE_PLANS + 2 * layers
        self._passes: OrderedDict[Hashable, list[Pass]] = OrderedDict()
        self._newest: Pass | None = None
        self._bytes_since_sweep = 0

    def clear(self) -> None:
        self._passes.clear()
        self._newest = None

    def get(self, key: Hashable, build: Callable[[], Pass]) -> Pass:
        for known in self._passes.get(key, ()):
            if known.plan.still_applies():
                self._passes.move_to_end(key)
                return known
        # A plan's size is known only once it has run.
        self._bytes_since_sweep += self._newest.plan.held_bytes if self._newest else 0
        if self._bytes_since_sweep > _MOST_IDLE_BYTES // 4:
            self._sweep()
        self._newest = built = build()
        self._passes.setdefault(key, []).append(built)
        self._passes.move_to_end(key)
        if len(self._passes) > self._most:
            self._passes.popitem(last=False)
        return built

    def _sweep(self) -> None:
        idle = self._bytes_since_sweep = 0
        for key in list(reversed(self._passes))[_ALWAYS_KEPT_PLANS:]:
            plans = [known.plan for known in self._passes[key] if not known.plan.is_in_use]
            idle += sum(plan.held_bytes for plan in plans)
            if plans and idle > _MOST_IDLE_BYTES:
                del self._passes[key]
