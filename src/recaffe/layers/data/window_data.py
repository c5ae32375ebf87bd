"""WindowData."""

from __future__ import annotations

import logging
from pathlib import Path

from recaffe.data.datum import describe_shape
from recaffe.data.source import Loader
from recaffe.data.window_crops import WindowLoader, WindowSettings
from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.formats.datasets.window_file import read_windows
from recaffe.graph import functions as fn
from recaffe.layers.base import Call, Tops, register
from recaffe.layers.data.source import SourceLayer
from recaffe.layers.data.transform import per_sample, read_mean
from recaffe.vision.normalize import normalize

log = logging.getLogger(__name__)


@register("WindowData")
class WindowData(SourceLayer):
    """Windows warped to (N, C, crop_size, crop_size), and their labels (N).

    A value is (pixel - mean) * scale, or 0 where the window's context is outside its image.
    The mean image is cropped at its centre, and the scale is window_data_param's.
    """

    top_count = (2, 2)
    settings_field = "window_data_param"

    def open(self, path: Path, settings: Message) -> Loader:
        window_settings = self._checked(settings)
        file = read_windows(path, self.root_folder(settings))
        log.info("Number of images: %d", len(file.images))
        loader = WindowLoader(file, window_settings)
        transform, side = self.definition.transform_param, window_settings.crop_size
        self._mean = read_mean(transform, loader.channels, self.context.folder)
        if self._mean is not None and transform.HasField("mean_file"):
            channels, height, width = self._mean.shape
            if channels != loader.channels or min(height, width) < side:
                raise ShapeError(
                    f"the mean in {transform.mean_file} is {describe_shape(self._mean.shape)}, "
                    f"which does not cover a crop of {loader.channels}x{side}x{side}"
                )
            # Caffe uses the horizontal margin for both axes, even where that reads out of bounds.
            left = (width - side) // 2
            top = left if left + side <= height else (height - side) // 2
            self._mean = self._mean[:, top : top + side, left : left + side]
        return loader

    def _checked(self, settings: Message) -> WindowSettings:
        transform = self.definition.transform_param
        if transform.crop_size <= 2 * settings.context_pad:
            raise DefinitionError("transform_param needs a crop_size above twice the context_pad")
        if transform.resize_height or transform.resize_width:
            raise DefinitionError("windows are warped to crop_size; remove the resize settings")
        if settings.crop_mode not in ("warp", "square"):
            raise DefinitionError(f"crop_mode is 'warp' or 'square', not {settings.crop_mode!r}")
        if not 0 <= settings.fg_fraction <= 1:
            raise DefinitionError(f"fg_fraction is from 0 to 1, not {settings.fg_fraction:g}")
        if transform.scale != 1:
            log.warning("WindowData ignores the scale in transform_param: use window_data_param's.")
        return WindowSettings(
            transform.crop_size,
            settings.fg_threshold,
            settings.bg_threshold,
            settings.fg_fraction,
            settings.context_pad,
            square=settings.crop_mode == "square",
            mirror=transform.mirror,
            cache_images=settings.cache_images,
        )

    def forward(self, call: Call) -> Tops:
        crops, labels, bounds = call.hosted
        top, bottom, left, right = per_sample(bounds)
        rows, columns = fn.positions(crops, 2), fn.positions(crops, 3)
        shown = ((rows >= top) * (rows < bottom)) * ((columns >= left) * (columns < right))
        mean = None if self._mean is None else call.graph.constant(self._mean[None])
        pixels = normalize(crops, mean, self.definition.window_data_param.scale)
        return [fn.where(shown, pixels, 0), labels]
