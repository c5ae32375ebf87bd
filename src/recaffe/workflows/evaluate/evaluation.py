"""A classifier's answers, and the figures that follow from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import UsageError
from recaffe.formats.files import PathLike


class Mistake(NamedTuple):
    image: str
    label: str
    answer: str
    # What the model gave its wrong answer.
    score: float


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `recaffe.evaluate` returns. Arrays have a row for each of `images`."""

    labels: Sequence[str]
    images: Sequence[str]
    truth: NDArray[np.intp]
    answers: NDArray[np.intp]
    scores: NDArray[np.float32]
    # Why each image that is left out could not be read.
    unreadable: Sequence[str] = ()

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.answers == self.truth))

    @property
    def support(self) -> NDArray[np.intp]:
        """How many images each class has."""
        return self._counts(self.truth)

    @property
    def precision(self) -> NDArray[np.float64]:
        """For each class, the share of its answers that are right. NaN if it was never one."""
        return self._right_among(self._counts(self.answers))

    @property
    def recall(self) -> NDArray[np.float64]:
        """For each class, the share of its images that were found. NaN if it has none."""
        return self._right_among(self.support)

    @property
    def confusion(self) -> NDArray[np.intp]:
        """How many images of each class, by row, got each answer."""
        counts = np.zeros((len(self.labels),) * 2, np.intp)
        np.add.at(counts, (self.truth, self.answers), 1)
        return counts

    def worst(self, count: int = 10) -> list[Mistake]:
        """The wrong answers that the model was surest of."""
        wrong = np.flatnonzero(self.answers != self.truth)
        order = wrong[np.argsort(-self.scores[wrong], kind="stable")[:count]]
        names = self.labels
        return [
            Mistake(
                self.images[i], names[self.truth[i]], names[self.answers[i]], float(self.scores[i])
            )
            for i in order
        ]

    def agreement(self, other: Evaluation) -> float:
        """The share of images to which both give the same answer."""
        if list(self.images) != list(other.images):
            raise UsageError("only evaluations of the same images can be compared")
        return float(np.mean(self.answers == other.answers))

    def draw(self, path: PathLike, font: PathLike | None = None) -> None:
        """Write the confusion matrix as a picture. The built-in font has only Latin letters."""
        from recaffe.workflows.evaluate.picture import draw_confusion

        draw_confusion(self.confusion, self.labels, path, font)

    def _counts(self, classes: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.bincount(classes, minlength=len(self.labels))

    def _right_among(self, totals: NDArray[np.intp]) -> NDArray[np.float64]:
        right = self._counts(self.truth[self.answers == self.truth])
        return np.where(totals > 0, right / np.maximum(totals, 1), np.nan)
