"""Intel Caffe's and NVCaffe's random sizes and aspect ratios, which come before the crop."""

from __future__ import annotations

import math

import numpy as np

from recaffe.data.images import Images
from recaffe.data.records import RecordLoader
from recaffe.data.source import Batch
from recaffe.errors import DataError, DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.vision.crops import choose_crop
from recaffe.vision.decode import MAX_PIXELS, Pixels
from recaffe.vision.interpolation import interpolate

_INTEL = ("random_resize_param", "random_aspect_ratio_param")
_NVCAFFE = tuple(
    f"{name}_{end}"
    for name in ("img_rand_resize", "rand_resize_ratio", "vertical_stretch", "horizontal_stretch")
    for end in ("lower", "upper")
)
_NVCAFFE_OPTIONS = ("interpolation_algo_down", "interpolation_algo_up", "allow_upscale")
RESIZING_FIELDS = tuple(f"transform_param.{name}" for name in _INTEL + _NVCAFFE + _NVCAFFE_OPTIONS)


def resizes_at_random(settings: Message) -> bool:
    return any(map(settings.HasField, _INTEL + _NVCAFFE))


def resizing_loader(
    images: Images, settings: Message, training: bool, shuffle: bool
) -> RecordLoader:
    """Batches of crops, labels and placements, as an ImageLoader's."""
    _check(settings)
    size = settings.crop_size, settings.crop_size
    rules = dict(zip(_INTEL, (_any_shorter_side, _any_window), strict=True))
    resized = next((rules[name] for name in _INTEL if settings.HasField(name)), _stretched)

    def prepare(index: int, random: np.random.Generator) -> Batch:
        ((image, label),) = images.read(np.array([index]))
        try:
            if image.dtype != np.uint8:
                raise DataError("it holds floats, and only bytes are resized at random")
            image = resized(image, settings, random)
            crop = choose_crop(image.shape, size, random, anywhere=training, mirror=settings.mirror)
        except DataError as error:
            raise DataError(f"{images.describe(index)}: {error}.") from None
        placement = np.array([0, 0, crop.mirrored], np.float32)
        return crop._replace(mirrored=False)(image), np.array(label, np.float32), placement

    advice = "Set force_color or force_gray in transform_param."
    return RecordLoader(len(images), prepare, images.describe, shuffle, advice)


def _check(settings: Message) -> None:
    if not settings.crop_size or settings.resize_height:
        raise DefinitionError("resizing at random needs a crop_size, and no resize_height")
    if any(map(settings.HasField, _INTEL)) and any(map(settings.HasField, _NVCAFFE)):
        raise DefinitionError("transform_param mixes Intel Caffe's resizing with NVCaffe's")
    for lower, upper in zip(_NVCAFFE[::2], _NVCAFFE[1::2], strict=True):
        if 0 < getattr(settings, upper) < getattr(settings, lower):
            raise DefinitionError(f"{lower} is above {upper}")
    sides, window = (getattr(settings, name) for name in _INTEL)
    if 0 < sides.max_size < sides.min_size:
        raise DefinitionError("min_size is above max_size")
    if not 0 < window.min_area_ratio <= window.max_area_ratio or window.aspect_ratio_change <= 0:
        raise DefinitionError("give 0 < min_area_ratio <= max_area_ratio, and a change above 0")
    if any(each.resize_param.resize_mode != each.resize_param.WARP for each in (sides, window)):
        raise DefinitionError("resizing at random takes only resize_mode: WARP")


def _resized(image: Pixels, height: float, width: float, mode: str) -> Pixels:
    if not height * width <= MAX_PIXELS:
        raise DataError(f"resized, it would be beyond {MAX_PIXELS:,} pixels")
    return interpolate(image, int(height), int(width), mode)


def random_mode(resize: Message, random: np.random.Generator) -> str:
    """One of a `resize_param`'s ways to interpolate."""
    return str(resize.Interp_mode.Name(random.choice(list(resize.interp_mode) or [resize.LINEAR])))


def _with_shorter_side(image: Pixels, side: int, mode: str) -> Pixels:
    height, width = (side * own // min(image.shape[1:]) for own in image.shape[1:])
    return _resized(image, height, width, mode)


def _any_shorter_side(image: Pixels, settings: Message, random: np.random.Generator) -> Pixels:
    own, sides = settings.random_resize_param, image.shape[1:]
    least, most = sorted((own.min_size or min(sides), own.max_size or max(sides)))
    side = int(random.integers(least, most + 1))
    return _with_shorter_side(image, side, random_mode(own.resize_param, random))


def _any_window(image: Pixels, settings: Message, random: np.random.Generator) -> Pixels:
    """Inception's crop. Intel multiplies one side by the change, and divides the other by it."""
    own, side = settings.random_aspect_ratio_param, settings.crop_size
    mode = random_mode(own.resize_param, random)
    changes = sorted((own.aspect_ratio_change, 1 / own.aspect_ratio_change))
    for _ in range(own.max_attempt):
        mean = math.sqrt(image[0].size * random.uniform(own.min_area_ratio, own.max_area_ratio))
        change = random.uniform(*changes) ** random.choice([-1, 1])
        size = int(mean * change), int(mean / change)
        if 0 < size[0] <= image.shape[1] and 0 < size[1] <= image.shape[2]:
            window = choose_crop(image.shape, size, random, anywhere=True)(image)
            return _resized(window, side, side, mode)
    return _with_shorter_side(image, side, mode)


def _stretched(image: Pixels, settings: Message, random: np.random.Generator) -> Pixels:
    stored = np.array(image.shape[1:])
    sides = stored.astype(float)
    least, most, *others = (getattr(settings, name) for name in _NVCAFFE)
    ratios, *stretches = zip(others[::2], others[1::2], strict=True)
    if least and most:
        sides *= random.integers(least, most + 1) / sides.min()
    if ratios[0] >= 1 and ratios[1] > 1:
        longer = random.integers(2) if sides[0] == sides[1] else sides.argmax()
        sides[longer] = sides.min() * random.uniform(*ratios)
    sides *= [random.uniform(*bounds) if min(bounds) > 0 else 1 for bounds in stretches]
    sides = np.floor(sides + 0.5).clip(settings.crop_size)
    if not settings.allow_upscale:
        sides = np.minimum(sides, stored)
    shrinks = (sides <= stored).all()
    algorithm = settings.interpolation_algo_down if shrinks else settings.interpolation_algo_up
    mode = settings.InterpolationAlgo.Name(algorithm).removeprefix("INTER_")
    return _resized(image, sides[0], sides[1], mode)
