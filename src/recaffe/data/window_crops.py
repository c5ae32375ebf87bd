"""Batches of windows cut from images and warped to a square, as R-CNN trains on."""

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.data.sampling import Samples
from recaffe.data.source import Batch, Loader, Spread
from recaffe.errors import DataError
from recaffe.formats.datasets.window_file import WindowFile
from recaffe.formats.files import read_bytes
from recaffe.vision.decode import Decoder
from recaffe.vision.resize import resize


@dataclass(frozen=True)
class WindowSettings:
    crop_size: int
    fg_threshold: float = 0.5
    bg_threshold: float = 0.5
    fg_fraction: float = 0.25
    context_pad: int = 0
    square: bool = False
    mirror: bool = False
    cache_images: bool = False

    @property
    def expands(self) -> bool:
        return self.context_pad > 0 or self.square


class _Span(NamedTuple):
    """Along one axis, pixels `first` to `last` of the image become `size` pixels at `offset`."""

    first: int
    last: int
    offset: int
    size: int


class WindowLoader(Loader):
    """Batches of uint8 crops, labels, and the top, bottom, left and right of what each crop shows.

    Windows are drawn with replacement: background first, then foreground.
    """

    def __init__(self, file: WindowFile, settings: WindowSettings) -> None:
        self._file, self._settings = file, settings
        self.channels = 1 if file.shapes[-1, 0] == 1 else 3
        self._decoder = Decoder(self.channels)
        read = partial(read_bytes, what="image")
        self._read = cache(read) if settings.cache_images else read
        overlaps = file.windows["overlap"]
        is_object = overlaps >= np.float32(settings.fg_threshold)
        self._foreground = file.windows[is_object]
        self._background = file.windows[~is_object & (overlaps < np.float32(settings.bg_threshold))]
        self._background["label"] = 0
        self._check_windows()

    def __len__(self) -> int:
        return len(self._foreground) + len(self._background)

    def layout(self, batch_size: int) -> list[tuple[tuple[int, ...], str]]:
        side = self._settings.crop_size
        crops = (batch_size, self.channels, side, side)
        return [(crops, "uint8"), ((batch_size,), "float32"), ((batch_size, 4), "float32")]

    def load(self, samples: Samples, spread: Spread) -> Batch:
        count = samples.batch_size
        split = count - int(np.float32(count) * np.float32(self._settings.fg_fraction))
        picks, flips = samples.random(2)
        parts = ((self._background, picks[:split]), (self._foreground, picks[split:]))
        windows = np.concatenate([pool[pick % max(len(pool), 1)] for pool, pick in parts])
        crops = np.zeros(self.layout(count)[0][0], np.uint8)

        def cut(part: slice) -> list[tuple[int, ...]]:
            rows = range(count)[part]
            return [self._cut(windows[row], bool(flips[row] % 2), crops[row]) for row in rows]

        bounds = np.array(spread(cut, count), np.float32)
        return crops, windows["label"].astype(np.float32), bounds

    def _cut(self, window: Any, flip: bool, crop: NDArray[np.uint8]) -> tuple[int, ...]:
        flip = flip and self._settings.mirror
        image = self._image(window["image"])
        y, x = self._spans(window, image.shape, flip)
        warped = resize(image[:, y.first : y.last + 1, x.first : x.last + 1], y.size, x.size)
        top, bottom, left, right = y.offset, y.offset + y.size, x.offset, x.offset + x.size
        crop[:, top:bottom, left:right] = warped[..., ::-1] if flip else warped
        return top, bottom, left, right

    def _image(self, index: int) -> NDArray[np.uint8]:
        path = self._file.images[index]
        return self._decoder.read(path, self._read(path))

    def _spans(self, window: Any, shape: tuple[int, ...], flip: bool) -> tuple[_Span, _Span]:
        x1, y1, x2, y2 = window["box"].tolist()
        longest = max(x2 - x1, y2 - y1) + 1 if self._settings.square else None
        y, x = self._span(y1, y2, longest, shape[1]), self._span(x1, x2, longest, shape[2], flip)
        if y is None or x is None or x2 < x1 or y2 < y1:
            raise DataError(
                f"{self._file.path}:{window['line']}: the window from ({x1}, {y1}) to ({x2}, {y2}) "
                f"is not inside {self._file.images[window['image']]}, which is {shape[2]} wide "
                f"and {shape[1]} high. Corners are x1 y1 x2 y2, inclusive and counted from 0."
            )
        return y, x

    def _span(
        self, first: int, last: int, length: int | None, limit: int, flip: bool = False
    ) -> _Span | None:
        side = self._settings.crop_size
        if not self._settings.expands:
            return _Span(first, last, 0, side) if first >= 0 and last < limit else None
        # In float32, as Caffe computes it, or a corner now and then moves by a pixel.
        real = np.float32
        growth = real(side) / real(side - 2 * self._settings.context_pad)
        centre = real(first + (last - first + 1) / 2)
        reach = real((length or last - first + 1) / 2) * growth
        first, last = _round(centre - reach), _round(centre + reach)
        before, after = max(0, -first), max(0, last - limit + 1)
        if first + before > last - after:
            return None
        zoom = real(side) / real(last - first + 1)
        offset = _round(real(after if flip else before) * zoom)
        size = min(_round(real(last - first + 1 - before - after) * zoom), side - offset)
        return _Span(first + before, last - after, offset, size) if size > 0 else None

    def _check_windows(self) -> None:
        path, settings = self._file.path, self._settings
        if settings.fg_fraction > 0 and not len(self._foreground):
            raise DataError(f"{path}: no window reaches fg_threshold {settings.fg_threshold:g}.")
        if settings.fg_fraction < 1 and not len(self._background):
            raise DataError(f"{path}: no window is below bg_threshold {settings.bg_threshold:g}.")
        for window in self._foreground[self._foreground["label"] <= 0][:1]:
            raise DataError(
                f"{path}:{window['line']}: a foreground window has label {window['label']}. "
                "Number the classes from 1: label 0 is the background."
            )
        for windows in (self._foreground, self._background):
            low, high = windows["box"][:, :2], windows["box"][:, 2:]
            limits = self._file.shapes[windows["image"]][:, :0:-1]
            inner, outer = (high, low) if settings.expands else (low, high)
            suspects = windows[((inner < 0) | (outer >= limits) | (high < low)).any(axis=1)]
            # Caffe ignores the declared sizes, so the image itself has the last word.
            shape_of = cache(lambda index: self._image(index).shape)
            for window in suspects:
                self._spans(window, shape_of(int(window["image"])), flip=False)


def _round(value: np.floating[Any]) -> int:
    """Round as C does, with halves away from zero."""
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))
