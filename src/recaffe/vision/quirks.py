"""The formats of which OpenCV, and so Caffe, makes other pixels than Pillow does."""

import math
import re

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile


def maxval_of(image: ImageFile) -> int:
    """The maxval of a PGM or PPM file whose values Pillow would scale, and else 0."""
    if image.format != "PPM" or image.mode == "1":
        return 0
    settings = image.tile[0][3]
    return int(settings[1]) if isinstance(settings, tuple) and len(settings) == 2 else 0


def read_netpbm(image: ImageFile, contents: bytes, maxval: int) -> Image.Image:
    """Decode a PGM or PPM file as OpenCV does.

    Bytes are taken as they are, whatever the maxval, so that a mask keeps its class ids.
    Only text with a maxval below 256 is scaled, and that rounds down.
    """
    codec, _, start, _ = image.tile[0]
    shape = image.height, image.width, len(image.getbands())
    if codec == "ppm_plain":
        words = re.sub(rb"#[^\r\n]*", b"", contents[start:]).split()[: math.prod(shape)]
        values = np.array([min(max(int(word), 0), maxval) for word in words])
        values = values * 255 // maxval if maxval < 256 else values
    else:
        values = np.frombuffer(contents, "u1" if maxval < 256 else ">u2", math.prod(shape), start)
    pixels = (values if maxval < 256 else values >> 8).astype(np.uint8).reshape(shape)
    return Image.fromarray(pixels if shape[2] > 1 else pixels[..., 0])


def with_opencvs_colours(image: Image.Image, storage: object) -> Image.Image:
    """The image in OpenCV's colours, for the formats in which Pillow's differ."""
    rawmode = storage[0] if isinstance(storage, tuple) and storage else None
    if image.format == "BMP" and rawmode in ("BGR;15", "BGR;16"):
        kept = np.array([0xF8, 0xF8 if rawmode == "BGR;15" else 0xFC, 0xF8], np.uint8)
        return Image.fromarray(np.asarray(image) & kept)
    if image.format != "TIFF" or rawmode not in ("RGBA", "CMYK"):
        return image
    values = np.asarray(image).astype(np.uint16)
    colours, last = values[..., :3], values[..., 3:]
    if rawmode == "CMYK":
        return Image.fromarray(((255 - colours) * (255 - last) // 255).astype(np.uint8))
    return Image.fromarray(np.dstack([(colours * last + 127) // 255, last]).astype(np.uint8))
