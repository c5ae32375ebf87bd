"""A net that classifies windows of images, as in R-CNN (Girshick and others, 2014)."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from caffe import io
from caffe.classifier import Array, ImageNet
from recaffe.errors import UsageError
from recaffe.formats.files import PathLike


class Detector(ImageNet):
    """Scores windows of images, as R-CNN does.

    A window is (ymin, xmin, ymax, xmax). A border of `context_pad` input pixels surrounds it.
    The other arguments are those of `caffe.io.Transformer`, and keywords those of `Net`.
    """

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: Array | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap, **options
        )
        self.configure_crop(context_pad)

    def detect_windows(
        self, images_windows: Iterable[tuple[PathLike, Iterable[Any]]]
    ) -> list[dict[str, Any]]:
        """A dict of `filename`, `window` and `prediction` for each window of each image."""
        found: list[dict[str, Any]] = []

        def crops() -> Iterator[Array]:
            for filename, windows in images_windows:
                image = io.load_image(filename, color=bool(self.crop_dims[2] != 1))
                for window in windows:
                    found.append({"window": window, "filename": filename})
                    yield self.crop(image, window)

        for detection, prediction in zip(found, self._score(crops()), strict=True):
            detection["prediction"] = prediction
        return found

    def detect_selective_search(self, image_fnames: Iterable[PathLike]) -> list[dict[str, Any]]:
        """`detect_windows` on the proposals of selective_search_ijcv_with_python."""
        try:
            search = importlib.import_module("selective_search_ijcv_with_python")
        except ImportError:
            raise UsageError(
                "selective search needs the package selective_search_ijcv_with_python, and MATLAB. "
                "Put it on PYTHONPATH, or give your own list of windows"
            ) from None
        names = [os.path.abspath(name) for name in image_fnames]
        windows = search.get_windows(names, cmd="selective_search_rcnn")
        return self.detect_windows(zip(names, windows, strict=True))

    def crop(self, im: Array, window: Any) -> Array:
        """The window, and with context its surroundings, in the mean colour outside the image."""
        low, high = np.reshape(window, (2, 2)).astype(np.float64)
        if np.any(np.minimum(high, im.shape[:2]) <= np.maximum(low, 0)):
            raise UsageError(f"the window {window} holds nothing of an image of {im.shape[:2]}")
        if not self.context_pad:
            return _between(im, np.maximum(low, 0), high)

        size = self.crop_dims[:2]
        half = (high - low + 1) / 2
        reach = half * size / (size - 2 * self.context_pad)
        low, high = np.round(low + half - reach), np.round(low + half + reach)
        zoom = size / (high - low + 1)
        start = np.round(np.maximum(-low, 0) * zoom).astype(int)
        low, high = np.clip([low, high], 0, im.shape[:2])
        extent = np.clip(np.round((high - low + 1) * zoom).astype(int), 1, size - start)
        canvas = np.empty(self.crop_dims, np.float32)
        canvas[...] = self.crop_mean
        picture = io.resize_image(_between(im, low, high), extent)
        _between(canvas, start, start + extent)[...] = picture
        return canvas

    def configure_crop(self, context_pad: int | None) -> None:
        """Set the context, and `crop_mean`: the mean as it looks before preprocessing."""
        name = self.inputs[0]
        channels, height, width = self.blobs[name].shape[1:]
        if context_pad and not 0 < 2 * context_pad < min(height, width):
            raise UsageError(f"context_pad {context_pad} does not fit an input of {height}x{width}")
        self.crop_dims = np.array([height, width, channels])
        self.context_pad = context_pad
        nothing = np.zeros((channels, height, width), np.float32)
        self.crop_mean = self.transformer.deprocess(name, nothing)


def _between(image: Array, low: Array, high: Array) -> Array:
    return image[int(low[0]) : int(high[0]), int(low[1]) : int(high[1])]
