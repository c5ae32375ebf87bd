"""SSD's `distort_param`: random changes of brightness, contrast, saturation, hue and channels."""

import numpy as np

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.vision.decode import Pixels

_LEVELS = np.arange(256)
# A full circle of hue, in OpenCV's units, which `hue_delta` is in, and in Pillow's.
_OPENCV_TURN, _PILLOW_TURN = 180, 255


def check_distortion(settings: Message) -> None:
    for name in ("contrast", "saturation"):
        if not 0 <= getattr(settings, f"{name}_lower") <= getattr(settings, f"{name}_upper"):
            raise DefinitionError(f"{name}_lower must be from 0 to {name}_upper")
    if not (settings.brightness_delta >= 0 and settings.hue_delta >= 0):
        raise DefinitionError("brightness_delta and hue_delta must be 0 or more")


def distort(image: Pixels, settings: Message, random: np.random.Generator) -> Pixels:
    """Change the brightness, contrast, saturation and hue of planar BGR or grey, at random.

    Contrast changes before saturation and hue, or after, equally often.
    """

    def draw(chance: float, low: float, high: float, neutral: float) -> float:
        return random.uniform(low, high) if random.random() < chance else neutral

    brightness = draw(
        settings.brightness_prob, -settings.brightness_delta, settings.brightness_delta, 0
    )
    contrast = draw(settings.contrast_prob, settings.contrast_lower, settings.contrast_upper, 1)
    saturation = draw(
        settings.saturation_prob, settings.saturation_lower, settings.saturation_upper, 1
    )
    hue = draw(settings.hue_prob, -settings.hue_delta, settings.hue_delta, 0)
    recolours = len(image) == 3 and image.size > 0 and (saturation, hue) != (1, 0)
    late = recolours and random.random() < 0.5

    if (brightness, contrast) != (0, 1):
        image = _table(_table(_LEVELS + brightness) * (1.0 if late else contrast)).take(image)
    if recolours:
        image = _recoloured(image, saturation, hue)
    if late and contrast != 1:
        image = _table(_LEVELS * contrast).take(image)
    if random.random() < settings.random_order_prob:
        image = image[random.permutation(len(image))]
    return image


def _table(levels: np.typing.ArrayLike) -> Pixels:
    return np.asarray(np.rint(levels).clip(0, 255), np.uint8)


def _recoloured(image: Pixels, saturation: float, hue: float) -> Pixels:
    from PIL import Image

    # As in the fork, a hue stops at 0 but goes round at the top.
    hues = np.maximum(_LEVELS + hue * _PILLOW_TURN / _OPENCV_TURN, 0) % _PILLOW_TURN
    tables = np.concatenate([_table(hues), _table(_LEVELS * saturation), _LEVELS])
    picture = Image.merge("RGB", [Image.fromarray(plane) for plane in image[::-1]])
    picture = picture.convert("HSV").point(tables.tolist()).convert("RGB")
    return np.stack([np.asarray(plane) for plane in picture.split()[::-1]])
