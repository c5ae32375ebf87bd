"""Noticing that training waits for its data."""

from __future__ import annotations

# A shorter stretch may be a cold disk, or a queue that refills after a test.
_SECONDS, _LEAST_BATCHES = 5.0, 20
_LEAST_SHARE = 0.3


class Waiting:
    """Adds up the waits for one source's batches, a stretch of time after another."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._waited, self._batches, self._has_told = 0.0, 0, False

    def note(self, asked: float, given: float) -> tuple[float, float] | None:
        """Count a batch's wait. Once, it gives the share of time lost and batches a second."""
        if self._since is None or self._has_told:
            self._since = given
            return None
        self._waited += given - asked
        self._batches += 1
        if (seconds := given - self._since) < _SECONDS or self._batches < _LEAST_BATCHES:
            return None
        share, rate = self._waited / seconds, self._batches / seconds
        self._since, self._waited, self._batches = given, 0.0, 0
        self._has_told = share >= _LEAST_SHARE
        return (share, rate) if self._has_told else None
