"""Finding text, and reading it from a net trained with CTC."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.dnn.models import Model
from recaffe.dnn.opencv import catchable, catchable_methods, native
from recaffe.dnn.weights import Array
from recaffe.errors import UsageError
from recaffe.vision.boxes import ranked

_GREEDY, _BEAM_SEARCH = "CTC-greedy", "CTC-prefix-beam-search"


@catchable_methods
class TextRecognitionModel(Model):
    """Reads the text in a picture with a CTC net.

    The net gives (steps, 1, 1 + letters), where the first of each step is the blank.
    """

    _decode_type = ""
    _vocabulary: tuple[str, ...] = ()
    _beam_size, _letters_tried = 10, 0

    def setDecodeType(self, decodeType: str) -> TextRecognitionModel:
        """Choose "CTC-greedy", or for a net that gives logarithms "CTC-prefix-beam-search"."""
        self._decode_type = decodeType
        return self

    def getDecodeType(self) -> str:
        return self._decode_type

    def setDecodeOptsCTCPrefixBeamSearch(
        self, beamSize: int, vocPruneSize: int = 0
    ) -> TextRecognitionModel:
        self._beam_size, self._letters_tried = max(beamSize, 1), vocPruneSize
        return self

    def setVocabulary(self, vocabulary: Sequence[str]) -> TextRecognitionModel:
        self._vocabulary = tuple(vocabulary)
        return self

    def getVocabulary(self) -> tuple[str, ...]:
        return self._vocabulary

    def recognize(self, frame: NDArray[Any], roiRects: ArrayLike | None = None) -> Any:
        """The frame's text, or a tuple of that in each (left, top, width, height)."""
        if roiRects is not None:
            boxes = np.asarray(roiRects, int).reshape(-1, 4)
            parts = [frame[y : y + height, x : x + width] for x, y, width, height in boxes]
            return tuple(map(self.recognize, parts or [frame]))
        if self._decode_type not in (_GREEDY, _BEAM_SEARCH):
            raise UsageError(f"call setDecodeType with {_GREEDY!r} or {_BEAM_SEARCH!r}")
        scores, count = self._only_output(frame), len(self._vocabulary) + 1
        if scores.ndim != 3 or scores.shape[2] < count or count == 1:
            raise UsageError(
                f"a vocabulary of {count - 1} needs an output of (steps, 1, {count}), not "
                f"{scores.shape}; check setVocabulary"
            )
        steps = scores[:, 0, :count]
        if self._decode_type == _GREEDY:
            letters = [letter for letter, _ in itertools.groupby(steps.argmax(1)) if letter]
        else:
            letters = list(_beam_search(steps, self._beam_size, self._letters_tried))
        return "".join(self._vocabulary[letter - 1] for letter in letters)


class _TextDetectionModel:
    """Makes OpenCV's class of the same name, which can run only a net of OpenCV's own."""

    @catchable
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        def theirs(given: Any) -> Any:
            return given.in_opencv() if getattr(given, "in_opencv", None) else given

        if native() is None:
            raise UsageError(f"{cls.__name__} needs OpenCV")
        keywords = {name: theirs(value) for name, value in kwargs.items()}
        return getattr(native(), cls.__name__)(*map(theirs, args), **keywords)


class TextDetectionModel_DB(_TextDetectionModel):
    """OpenCV's DB text detector. An ONNX model that recaffe has read is read again by OpenCV."""


class TextDetectionModel_EAST(_TextDetectionModel):
    """OpenCV's EAST text detector. An ONNX model that recaffe has read is read again by OpenCV."""


def _beam_search(steps: Array, width: int, letters_tried: int) -> tuple[int, ...]:
    """The likeliest text, summed over all the ways to spell it with blanks and repeats."""
    # For each text, the log probabilities of its spellings that end in a blank, and in a letter.
    beam: dict[tuple[int, ...], list[float]] = {(): [0.0, -math.inf]}
    for scores in steps:
        grown: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [-math.inf, -math.inf])
        tried = ranked(scores, letters_tried if letters_tried > 0 else None).tolist()
        for letter, (text, (blank, open_)) in itertools.product(tried, beam.items()):
            if not letter:
                ways = [(text, 0, np.logaddexp(blank, open_))]
            elif text[-1:] == (letter,):
                ways = [((*text, letter), 1, blank), (text, 1, open_)]
            else:
                ways = [((*text, letter), 1, np.logaddexp(blank, open_))]
            for longer, ending, before in ways:
                sums = grown[longer]
                sums[ending] = np.logaddexp(sums[ending], before + float(scores[letter]))
        beam = dict(heapq.nlargest(width, grown.items(), lambda item: np.logaddexp.reduce(item[1])))
    return next(iter(beam))
