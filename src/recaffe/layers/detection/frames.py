"""Where SSD's `resize_param` puts an image, and how boxes follow it there and back."""

from __future__ import annotations

import numpy as np

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.vision.boxes import Floats
from recaffe.vision.decode import MAX_PIXELS

Size = tuple[int, int]


def check_resize(resize: Message) -> None:
    if not 0 < resize.height * resize.width <= MAX_PIXELS:
        raise DefinitionError(
            f"resize_param needs a height and a width, of at most {MAX_PIXELS:,} pixels together"
        )


def fitted_size(resize: Message, size: Size) -> Size:
    """The height and width that an image of `size` is scaled to, before any padding."""
    if resize.resize_mode == resize.WARP:
        return resize.height, resize.width
    # In float32, whose rounding decides the last pixel in the fork.
    height, width = np.float32(resize.height), np.float32(resize.width)
    aspect = np.float32(size[1]) / np.float32(size[0])
    pads = resize.resize_mode == resize.FIT_LARGE_SIZE_AND_PAD
    if aspect > width / height if pads else aspect < width / height:
        return max(int(width / aspect), 1), resize.width
    return resize.height, max(int(height * aspect), 1)


def picture_box(resize: Message, size: Size) -> Floats:
    """The part of the resized image that is not padding, in fractions of it."""
    shares = np.ones(2)
    if resize.resize_mode == resize.FIT_LARGE_SIZE_AND_PAD:
        shares = np.array([size[1] / resize.width, size[0] / resize.height])
        shares /= shares.max()
    return np.concatenate([1 - shares, 1 + shares]) / 2


def relative_to(frame: Floats, boxes: Floats) -> Floats:
    """Boxes in fractions of `frame`, and clipped to it."""
    return ((boxes - np.tile(frame[:2], 2)) / np.tile(frame[2:] - frame[:2], 2)).clip(0, 1)


def own_unit(resize: Message) -> Size | None:
    """The height and width that coordinates are fractions of, if not the image's."""
    scaled = resize.resize_mode == resize.FIT_SMALL_SIZE
    unit = resize.height_scale, resize.width_scale
    return unit if scaled and all(unit) else None


def to_pixels(boxes: Floats, size: Size, resize: Message) -> Floats:
    """A net's boxes, in the pixels of an image that was `size` before it was resized."""
    limits = np.array(size[::-1] * 2)
    if unit := own_unit(resize):
        return np.asarray(boxes * np.array(unit[::-1] * 2)).clip(0, limits)
    return np.asarray(relative_to(picture_box(resize, size), boxes) * limits)
