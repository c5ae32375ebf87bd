"""Scoring image files with a classifier."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from recaffe.errors import DataError, FileError, UsageError
from recaffe.formats.datasets.lists import read_labels
from recaffe.progress import progress
from recaffe.runtime.context import Array
from recaffe.runtime.model import Model

log = logging.getLogger(__name__)


def class_count(model: Model, origin: str) -> int:
    """Checks that the model takes images, and gives a row of scores for each."""
    if len(model.inputs) != 1 or len(next(iter(model.inputs.values()))) != 4:
        raise UsageError(f"{origin} must have one input, of images; it has {model.inputs}.")
    if len(model.outputs) != 1:
        raise UsageError(f"{origin} must have one output; it has {', '.join(model.outputs)}.")
    ((name, sizes),) = model.outputs.items()
    if len(sizes) < 2 or any(size != 1 for size in sizes[2:]):
        raise UsageError(f"{origin}: {name!r} is {sizes}, not a row of scores for each image.")
    return int(sizes[1])


def labels_for(path: str, count: int) -> list[str]:
    labels = read_labels(path)
    if len(labels) != count:
        raise FileError(f"{path} names {len(labels)} classes, but the net scores {count}.")
    return labels


def scored(model: Model, files: Sequence[str], batch: int) -> Iterator[tuple[str, Array]]:
    """Each file with its scores. Unreadable ones are logged, and raise an error at the end."""
    failures = 0
    results = model.stream(files, batch=batch, return_exceptions=len(files) > 1)
    with progress("Classifying", len(files)) as advance:
        for file, result in zip(files, results, strict=True):
            if isinstance(result, Exception):
                failures += 1
                log.error("%s", result)
            else:
                yield file, result.ravel()
            advance(1)
    if failures:
        raise DataError(f"{failures} of the {len(files)} images could not be read.")


def best(scores: Array, count: int) -> list[int]:
    """The classes with the highest scores, highest first."""
    return [int(index) for index in np.argsort(-scores, kind="stable")[:count]]
