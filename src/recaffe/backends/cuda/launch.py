"""What a step becomes: generated kernels and library calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from recaffe.backends.gpu import kernel
from recaffe.graph.views import View

# The bytes on a multiple of which every buffer starts. No load is wider.
ALIGNMENT = 16

# The address of the first element of a view.
Addresses = Callable[[View], int]


class Unsupported(Exception):
    """This way of computing a step cannot compute this one."""


class Call(NamedTuple):
    """Work for a library. `start` queues it on a stream, given by its handle."""

    label: str
    start: Callable[[Addresses, int], None]


Launch = kernel.Launch | Call


def alignment(view: View) -> int:
    """The bytes to which a view is sure to be aligned."""
    distance = view.offset * view.item_size | ALIGNMENT
    return distance & -distance


def without_place(view: View) -> View:
    """All that a library's plan depends on: equal for views that can share one."""
    offset = alignment(view) % ALIGNMENT // view.item_size
    return View(None, offset, view.shape, view.strides, view.dtype)
