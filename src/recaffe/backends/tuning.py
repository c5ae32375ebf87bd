"""Choosing among a kernel's candidates: by heuristic, by an earlier search, or by a new one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from recaffe import cache

logger = logging.getLogger(__name__)

Candidate = TypeVar("Candidate")
# A challenger must win by more than the noise of timing.
_MARGIN = 0.97
_ROUNDS = 3
# Of the largest magnitude. A wrong kernel is off by far more than a coarse one.
_TOLERANCES = {"float32": 1e-4}
_REDUCED_TOLERANCE = 3e-2


class Tuner:
    """Chooses among candidates by timing them, and keeps the winners on the disk.

    `device` names all that winners depend on besides their key: hardware, driver, threads.
    """

    def __init__(self, device: str, precision: str, search: bool) -> None:
        self._prefix = f"{device}\n{precision}\n"
        self._tolerance = _TOLERANCES.get(precision, _REDUCED_TOLERANCE)
        self._search = search
        self._searched: set[str] = set()
        self._has_winners = (cache.folder() / "tuning").is_dir()

    def choose(
        self,
        key: str,
        candidates: Sequence[Candidate],
        measure: Callable[[Candidate], tuple[float, NDArray[Any]]],
    ) -> Candidate:
        """The fastest candidate, by a search or by an earlier one's record, and else the first.

        The first is the heuristic's choice, and the standard for the others' results. `measure`
        returns seconds and a result, on the same inputs every time.
        """
        if len(candidates) > 1 and self._search and key not in self._searched:
            self._searched.add(key)
            winner = self._race(key, candidates, measure)
            self._has_winners = True
            if not cache.store("tuning", self._prefix + key, repr(winner).encode()):
                logger.warning("Cannot write to %s, so tuning is not kept", cache.folder())
            return winner
        stored = cache.load("tuning", self._prefix + key) if self._has_winners else None
        if stored is None:
            return candidates[0]
        return next((c for c in candidates if repr(c).encode() == stored), candidates[0])

    def _race(
        self,
        key: str,
        candidates: Sequence[Candidate],
        measure: Callable[[Candidate], tuple[float, NDArray[Any]]],
    ) -> Candidate:
        first, expected = measure(candidates[0])
        limit = self._tolerance * float(np.abs(expected).max(initial=0))
        times = {0: first}
        for index, candidate in enumerate(candidates[1:], 1):
            seconds, result = measure(candidate)
            if np.abs(result - expected).max(initial=0) <= limit:
                times[index] = seconds
            else:
                logger.debug("%s gives another result for %s, and is left out", candidate, key)
        # The leaders take turns, so that a passing load on the machine favours none.
        for _ in range(_ROUNDS - 1):
            leaders = {0, *sorted(times, key=times.__getitem__)[:3]}
            if len(leaders) > 1:
                times = {i: min(times[i], measure(candidates[i])[0]) for i in sorted(leaders)}
        best = min(times, key=times.__getitem__)
        best = best if times[best] < _MARGIN * times[0] else 0
        logger.info("Tuned %s: %s, %.2fx", key, candidates[best], times[0] / times[best])
        return candidates[best]
