"""What data-parallel training needs of a transport."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TypeVar

from recaffe.backends.base import Backend
from recaffe.graph.views import View
from recaffe.solver.place import PLACE as PLACE  # Version 0.1 had it here.

Value = TypeVar("Value")


class Team(ABC):
    """The processes of one job. Each must make the same calls, in the same order."""

    rank: int
    size: int

    @abstractmethod
    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank. Values are anything that pickles."""

    @abstractmethod
    def broadcast(self, value: Value) -> Value:
        """Rank 0's value."""

    @abstractmethod
    def average(self, backend: Backend, bucket: View, bf16: bool, last: bool) -> None:
        """Replace a flat float32 view by its mean over the ranks, with the same bits on each.

        It starts after the work already given to `backend` and goes on beside later work, until a
        call with `last` completes them all. With `bf16`, numbers travel as bfloat16.
        """
