"""A net that classifies whole images."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe import io
from caffe.pycaffe import Net
from recaffe.errors import UsageError
from recaffe.formats.caffe.schema import pb
from recaffe.formats.files import PathLike

Array = NDArray[Any]


class ImageNet(Net):
    """A test net with a Transformer for its first input."""

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: Array | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
        **options: Any,
    ) -> None:
        super().__init__(model_file, pb.TEST, weights=pretrained_file, **options)
        if not self.inputs or len(self.blobs[self.inputs[0]].shape) != 4:
            raise UsageError(
                f"{model_file} has no input of images. Give the deploy definition, which "
                "`recaffe deploy` writes"
            )
        name = self.inputs[0]
        self.transformer = transformer = io.Transformer({name: self.blobs[name].shape})
        transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            transformer.set_mean(name, mean)
        if input_scale is not None:
            transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            transformer.set_channel_swap(name, channel_swap)

    def _score(self, crops: Iterable[Array]) -> Array:
        """The first output for each (height, width, channels) crop, preparing a batch at a time."""
        name, remaining, scores = self.inputs[0], iter(crops), []
        places = range(self.blobs[name].num)
        while batch := [crop for _, crop in zip(places, remaining, strict=False)]:
            data = np.stack([self.transformer.preprocess(name, crop) for crop in batch])
            scores.append(self.forward_all(None, **{name: data})[self.outputs[0]])
        empty = np.empty((0, *self.blobs[self.outputs[0]].shape[1:]), np.float32)
        return np.concatenate(scores or [empty])


class Classifier(ImageNet):
    """Scores whole images, resized to `image_dims` (by default the input's size) and cropped.

    The other arguments are those of `caffe.io.Transformer`, and keywords those of `Net`.
    """

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        image_dims: Sequence[int] | None = None,
        mean: Array | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap, **options
        )
        self.crop_dims: Any = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims: Any = (
            self.crop_dims if image_dims is None or not len(image_dims) else image_dims
        )

    def predict(self, inputs: Iterable[Array], oversample: bool = True) -> Array:
        """(images, classes) for (height, width, channels) images.

        Each row is the mean over ten crops if `oversample`, and else that of the centre.
        """
        if np.any(np.less(self.image_dims, self.crop_dims)):
            raise UsageError(f"image_dims {self.image_dims} is below the input's {self.crop_dims}")
        tens = (
            io.oversample([io.resize_image(i, self.image_dims)], self.crop_dims) for i in inputs
        )
        if not oversample:
            return self._score(crops[4] for crops in tens)
        scores = self._score(crop for crops in tens for crop in crops)
        means: Array = scores.reshape(-1, 10, int(np.prod(scores.shape[1:]))).mean(axis=1)
        return means
