"""Refusing what cannot fit before allocating it, which the system would answer with a kill."""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Mapping, Sequence

from recaffe.backends.base import Backend
from recaffe.errors import DeviceError
from recaffe.graph.ops import Shape
from recaffe.net.blobs.blob import WORTH_CHECKING, Blob
from recaffe.net.wiring.wired_layer import WiredLayer

_dropped: list[int] = []


def collect_after(net: object, size: int) -> None:
    """Free the large nets that have been dropped, and watch this one of `size` bytes.

    A net's parts refer to each other, so only the cycle collector frees them.
    It counts objects and not bytes, so run it when large nets have gone since the last call.
    """
    if sum(_dropped) > WORTH_CHECKING:
        _dropped.clear()
        gc.collect()
    weakref.finalize(net, _dropped.append, size)


def least_bytes(
    layers: Sequence[WiredLayer], shapes: Mapping[Blob, Shape], *, keeps_all: bool, backward: bool
) -> int:
    """A floor on the memory that these layers' blobs take, so that nothing that fits is refused."""

    def total(blobs: Sequence[Blob]) -> int:
        sizes = {blob.data_memory: math.prod(shapes.get(blob, blob.shape)) for blob in blobs}
        return 4 * sum(sizes.values())

    if keeps_all:
        diffs = [top for wired in layers if backward and wired.needs_backward for top in wired.tops]
        return total([top for wired in layers for top in wired.written_tops]) + total(diffs)
    learning = [wired for wired in layers if backward and any(wired.weight_gradients)]
    widest = max(total(wired.bottoms + wired.tops) for wired in layers)
    return max(widest, total([bottom for wired in learning for bottom in wired.bottoms]))


def check_room(backend: Backend, needed: int, batch: int, *, is_first: bool) -> None:
    """Refuse a pass that needs more bytes than the device has.

    After a net's first pass, part of what is taken is its own, so only the total counts.
    """
    if needed < WORTH_CHECKING or not (memory := backend.memory()):
        return
    if is_first and needed > memory.available:
        gc.collect()
        memory = backend.memory() or memory
    room = memory.available if is_first else memory.total
    if needed <= room:
        return
    raise DeviceError(
        f"a batch of {batch} needs at least {needed / 2**30:.1f} GiB, and {backend.name} has "
        f"{room / 2**30:.1f} GiB; {what_fits(needed, room, batch)}"
    )


def what_fits(needed: int, room: int, batch: int) -> str:
    # The estimate is a floor, so the advice leaves as much again to spare.
    fitting = [
        n for n in range(1, min(batch, 4096)) if batch % n == 0 and 2 * needed * n <= room * batch
    ]
    if batch <= 1:
        return "use a smaller input or a smaller net"
    size = max(fitting, default=1)
    return f"use a batch of {size}, and {batch // size} times the iter_size to train as before"
