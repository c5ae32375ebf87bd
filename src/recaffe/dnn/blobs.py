"""Images to blobs, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.dnn.constants import (
    DNN_LAYOUT_NCHW,
    DNN_LAYOUT_NHWC,
    DNN_PMODE_CROP_CENTER,
    DNN_PMODE_LETTERBOX,
    DNN_PMODE_NULL,
)
from recaffe.dnn.opencv import catchable
from recaffe.errors import UsageError
from recaffe.vision.resize import Sampling, resize_into

_CV_8U, _CV_32F = 0, 5


def scalar(values: ArrayLike | None) -> tuple[float, ...]:
    """OpenCV's four numbers. Those not given are 0, so a lone mean is the first channel's only."""
    return (*map(float, np.ravel(0 if values is None else values).tolist()), 0.0, 0.0, 0.0, 0.0)[:4]


class Image2BlobParams:
    """The settings of `blobFromImageWithParams`. `size` is (width, height).

    `scalefactor` and `mean` are in the order of the blob's channels, `borderValue` in the image's.
    """

    def __init__(
        self,
        scalefactor: ArrayLike = (1.0,) * 4,
        size: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        swapRB: bool = False,
        ddepth: int = _CV_32F,
        datalayout: int = DNN_LAYOUT_NCHW,
        mode: int = DNN_PMODE_NULL,
        borderValue: ArrayLike | None = None,
    ) -> None:
        self.scalefactor, self.mean = scalar(scalefactor), scalar(mean)
        self.size = (0, 0) if size is None else tuple(size)
        self.swapRB, self.ddepth, self.datalayout = swapRB, ddepth, datalayout
        self.paddingmode, self.borderValue = mode, scalar(borderValue)

    def blobRectToImageRect(self, rBlob: Sequence[int], size: Sequence[int]) -> tuple[int, ...]:
        """Where a (left, top, width, height) of the blob is in an image of this (width, height)."""
        return tuple(np.ravel(self.blobRectsToImageRects([rBlob], size)).tolist())

    @catchable
    def blobRectsToImageRects(
        self, rBlob: ArrayLike, size: Sequence[int]
    ) -> NDArray[np.int32] | tuple[()]:
        boxes = np.array(rBlob, np.float32).reshape(-1, 2, 2)
        blob, image = np.array(self.size, np.float32), np.array(size, np.float32)
        if min(*blob, *image) < 1:
            raise UsageError(f"the blob's size {self.size} and the image's {size} must be above 0")
        if self.paddingmode == DNN_PMODE_CROP_CENTER:
            zoom = (blob / image).max()
            boxes[:, 0] = (boxes[:, 0] + (image * zoom - blob).astype(float) / 2) / zoom
            boxes[:, 1] /= zoom
        elif self.paddingmode == DNN_PMODE_LETTERBOX:
            boxes[:, 0] -= _letterbox(size, self.size)[0]
            boxes /= (blob / image).min()
        else:
            boxes = boxes * image / blob
        return boxes.astype(np.int32).reshape(-1, 4) if len(boxes) else ()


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
    mode = DNN_PMODE_CROP_CENTER if crop else DNN_PMODE_NULL
    scales = (1.0 if scalefactor is None else scalefactor,) * 4
    return _blob(images, Image2BlobParams(scales, size, mean, swapRB, ddepth, mode=mode))


def blobFromImageWithParams(image: NDArray[Any], *args: Any, **kwargs: Any) -> NDArray[Any]:
    """As `blobFromImagesWithParams`, with a batch of one."""
    return blobFromImagesWithParams([image], *args, **kwargs)


def blobFromImagesWithParams(
    images: Sequence[NDArray[Any]], blob: Any = None, param: Image2BlobParams | None = None
) -> NDArray[Any]:
    """As `blobFromImages`, with a scale for each channel, letterboxing, or channels last.

    The settings may stand in the place of `blob`, which is otherwise not used.
    """
    return _blob(images, param or (blob if hasattr(blob, "paddingmode") else Image2BlobParams()))


@catchable
def imagesFromBlob(blob_: NDArray[Any], images_: Any = None) -> tuple[NDArray[Any], ...]:
    """Each image as (height, width, channels), or with one channel as (height, width)."""
    if np.ndim(blob_) != 4:
        raise UsageError(f"a blob is (images, channels, height, width), not {np.shape(blob_)}")
    return tuple((x[0] if len(x) == 1 else x.transpose(1, 2, 0)).copy() for x in blob_)


@catchable
def _blob(images: Sequence[NDArray[Any]], param: Image2BlobParams) -> NDArray[Any]:
    pictures = [_checked(image) for image in images]
    if len({picture.shape[2] for picture in pictures}) != 1:
        raise UsageError("a blob needs some images, all with the same number of channels")
    rows, columns, channels = pictures[0].shape
    means, scales = scalar(param.mean)[:channels], scalar(param.scalefactor)[:channels]
    if param.ddepth != _CV_32F and (param.ddepth != _CV_8U or set(scales) != {1} or any(means)):
        raise UsageError("ddepth must be CV_32F, or CV_8U with no mean and no scalefactor")
    if param.datalayout not in (DNN_LAYOUT_NCHW, DNN_LAYOUT_NHWC):
        raise UsageError("datalayout must be DNN_LAYOUT_NCHW or DNN_LAYOUT_NHWC")
    size = tuple(param.size) if any(param.size) else (columns, rows)
    if len(size) != 2 or min(size) < 1 or any(side != int(side) for side in size):
        raise UsageError(f"size must be a whole width and height, not {param.size}")
    width, height = map(int, size)
    order = [2, 1, 0, 3][:channels] if param.swapRB and channels >= 3 else [*range(channels)]
    blob = np.empty((len(pictures), channels, height, width), np.float32)
    for picture, target in zip(pictures, blob, strict=True):
        if order[0]:
            picture = picture[..., ::-1] if channels == 3 else picture[..., order]
        if param.paddingmode == DNN_PMODE_LETTERBOX:
            border = np.array(scalar(param.borderValue), np.float32)[order]
            border = np.rint(border).clip(0, 255) if picture.dtype == np.uint8 else border
            target[...] = ((border - means) * scales)[:, None, None]
            (left, top), (across, down) = _letterbox(picture.shape[1::-1], (width, height))
            target = target[:, top : top + down, left : left + across]
        is_cropped = param.paddingmode == DNN_PMODE_CROP_CENTER
        sampling = _centred(picture.shape, (height, width)) if is_cropped else None
        if target.size:
            resize_into(picture.transpose(2, 0, 1), target, sampling, means, scales)
    if param.datalayout == DNN_LAYOUT_NHWC:
        blob = np.ascontiguousarray(blob.transpose(0, 2, 3, 1))
    return blob if param.ddepth == _CV_32F else blob.astype(np.uint8)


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


def _letterbox(image: Sequence[int], blob: Sequence[int]) -> tuple[list[int], list[int]]:
    """The corner and the size of an image inside a blob, all with the width first."""
    sides = np.array(image, np.float32)
    inner = (sides * (np.array(blob, np.float32) / sides).min()).astype(int)
    return ((blob - inner) // 2).tolist(), inner.tolist()
