"""Images to blobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.errors import UsageError
from recaffe.vision.resize import Sampling, resize_into

_CV_8U, _CV_32F = 0, 5


def scalar(values: ArrayLike | None) -> list[float]:
    """OpenCV's four numbers. Those not given are 0, so a lone mean is the first channel's only."""
    return [*np.ravel(0 if values is None else values).tolist(), 0, 0, 0, 0][:4]


def blobFromImage(
    image: NDArray[Any],
    scalefactor: float = 1.0,
    size: Sequence[int] | None = None,
    mean: ArrayLike | None = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = _CV_32F,
) -> NDArray[Any]:
    """As `blobFromImages`, with a batch of one."""
    return blobFromImages([image], scalefactor, size, mean, swapRB, crop, ddepth)


def blobFromImages(
    images: Sequence[NDArray[Any]],
    scalefactor: float = 1.0,
    size: Sequence[int] | None = None,
    mean: ArrayLike | None = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = _CV_32F,
) -> NDArray[Any]:
    """(resized - mean) * scalefactor, as (images, channels, height, width).

    `size` is (width, height), by default the first image's. `crop` keeps the proportions and the
    centre. `mean` is in the order of the result's channels.
    """
    pictures, means = [_checked(image) for image in images], scalar(mean)
    if len({picture.shape[2] for picture in pictures}) != 1:
        raise UsageError("a blob needs some images, all with the same number of channels")
    if ddepth != _CV_32F and (ddepth != _CV_8U or scalefactor != 1 or any(means)):
        raise UsageError("ddepth must be CV_32F, or CV_8U with no mean and no scalefactor")
    rows, columns, channels = pictures[0].shape
    width, height = size if size is not None and any(size) else (columns, rows)
    if min(width, height) < 1:
        raise UsageError(f"size must be a width and a height, not {size}")
    blob = np.empty((len(pictures), channels, height, width), np.float32)
    for picture, target in zip(pictures, blob, strict=True):
        if swapRB and channels >= 3:
            picture = picture[..., ::-1] if channels == 3 else picture[..., [2, 1, 0, 3]]
        sampling = _centred(picture.shape, (height, width)) if crop else None
        resize_into(picture.transpose(2, 0, 1), target, sampling, means[:channels], scalefactor)
    return blob if ddepth == _CV_32F else blob.astype(np.uint8)


def _checked(image: Any) -> NDArray[Any]:
    if image is None:
        raise UsageError("the image is None, as imread gives for a file that it cannot read")
    picture = np.atleast_3d(image)
    if np.ndim(image) not in (2, 3) or not picture.size or picture.shape[2] > 4:
        raise UsageError(f"an image is (height, width, up to 4 channels), not {np.shape(image)}")
    return picture if picture.dtype == np.uint8 else picture.astype(np.float32, copy=False)


def _centred(shape: Sequence[int], size: Sequence[int]) -> tuple[Sampling, Sampling]:
    zoom = float(np.float32(max(size[0] / shape[0], size[1] / shape[1])))
    down, across = (Sampling(zoom, (round(shape[i] * zoom) - size[i]) // 2) for i in (0, 1))
    return down, across
