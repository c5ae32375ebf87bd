"""Which layer a kernel's time counts for: the first of those that it works for."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.backends.base import Timing


def without_leftovers(timings: Sequence[Timing]) -> list[Timing]:
    """The timings, less a product's layer in later kernels that only add its bias."""
    products = {timing.origins for timing in timings if timing.flops and timing.origins}
    leaders = {origins[0] for origins in products}
    return [
        timing._replace(
            origins=tuple(o for o in timing.origins if o not in leaders) or timing.origins
        )
        if timing.origins not in products
        else timing
        for timing in timings
    ]
