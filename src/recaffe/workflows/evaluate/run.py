"""Running a classifier over labelled images."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from recaffe.errors import DataError, DivergenceError, UsageError
from recaffe.formats.files import PathLike
from recaffe.progress import progress
from recaffe.runtime.model import Model
from recaffe.vision.decode import ImageLike
from recaffe.workflows.classify import class_count, labels_for
from recaffe.workflows.evaluate.evaluation import Evaluation
from recaffe.workflows.evaluate.labelled import Example, open_labelled

log = logging.getLogger(__name__)


def evaluate(
    model: Model,
    data: PathLike,
    *,
    labels: PathLike | Sequence[str] | None = None,
    root: PathLike | None = None,
    batch: int = 16,
    show_progress: bool = False,
) -> Evaluation:
    """Score what `recaffe.load` returned on class folders, a list of images, or a database.

    `labels` are the classes' names, or their file, where the model does not have them. `root` is
    the folder that a list's names are relative to. Images that cannot be read are left out.
    """
    classes = class_count(model, "the model")
    if isinstance(labels, str | os.PathLike):
        labels = labels_for(os.fspath(labels), classes)
    names = list(labels or model.labels)
    if names and len(names) != classes:
        raise UsageError(f"there are {len(names)} labels, but the model scores {classes} classes")
    (shape,) = model.inputs.values()
    source = open_labelled(data, root, names, classes, shape[1])
    started: deque[Example] = deque()

    def images() -> Iterator[ImageLike]:
        for example in map(source.example, range(source.size)):
            if not 0 <= example.label < classes:
                raise DataError(
                    f"{example.name} has the label {example.label}, but the model's classes are "
                    f"0 to {classes - 1}."
                )
            started.append(example)
            yield example.image

    rows, unreadable = [], []
    with progress("Evaluating", source.size, show_progress) as advance:
        for scores in model.stream(images(), batch=batch, return_exceptions=True):
            name, _, label = started.popleft()
            if isinstance(scores, Exception):
                log.warning("Skipped %s", scores)
                unreadable.append(str(scores))
            elif np.isfinite(scores).all():
                rows.append((name, label, scores.argmax(), scores.max()))
            else:
                raise DivergenceError(f"the model gives {name} scores that are not finite.")
            advance(1)
    if not rows:
        raise DataError(f"{data}: none of its {source.size} images could be read.")
    files, *columns = zip(*rows, strict=True)
    truth, answers, best = map(np.array, columns)
    names = names or list(source.names) or [str(label) for label in range(classes)]
    return Evaluation(names, files, truth, answers, best, unreadable)
