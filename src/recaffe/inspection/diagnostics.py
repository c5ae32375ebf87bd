"""What is wrong with a net, gathered in place of being raised or logged."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from recaffe.errors import RecaffeError


class Diagnostic(NamedTuple):
    # An error stops the net from running. A warning does not.
    is_error: bool
    message: str
    # The layer's place in the survey, if one layer is to blame.
    layer: int | None = None


class Diagnostics(list[Diagnostic]):
    def warn(self, message: str, layer: int | None = None) -> None:
        self._add(Diagnostic(False, message, layer))

    def fail(self, message: str, layer: int | None = None) -> None:
        self._add(Diagnostic(True, message, layer))

    def _add(self, problem: Diagnostic) -> None:
        messages = [known.message for known in self]
        if problem.message not in messages:
            self.append(problem)
        elif self[index := messages.index(problem.message)].layer is None:
            self[index] = problem

    @contextmanager
    def gathering(self, layer: int | None = None) -> Iterator[None]:
        """Collect the block's warnings, and any error that ends it, instead of logging them."""
        logger = logging.getLogger("recaffe")
        outer = logger.handlers, logger.level, logger.propagate
        logger.handlers, logger.propagate = [_Collector(self, layer)], False
        logger.setLevel(logging.WARNING)
        try:
            yield
        except RecaffeError as error:
            self.fail(str(error), layer)
        finally:
            logger.handlers, level, logger.propagate = outer
            logger.setLevel(level)


class _Collector(logging.Handler):
    def __init__(self, problems: Diagnostics, layer: int | None) -> None:
        super().__init__()
        self._problems, self._layer = problems, layer

    def emit(self, record: logging.LogRecord) -> None:
        self._problems.warn(record.getMessage(), self._layer)
