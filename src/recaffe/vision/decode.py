"""Image files to planar BGR bytes, with the pixels that OpenCV gives Caffe.

Everywhere, EXIF rotation is applied and 16-bit values keep their high byte.
"""

import contextlib
import io
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DataError, UsageError
from recaffe.formats.files import PathLike, read_bytes
from recaffe.vision import png
from recaffe.vision.resize import resize

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

Pixels: TypeAlias = NDArray[np.uint8]
# A file's name or contents, an open file, a PIL image, or uint8 of (height, width[, channels]).
ImageLike: TypeAlias = "PathLike | bytes | bytearray | IO[bytes] | Image | Pixels"

MAX_PIXELS = 150_000_000
_THUMBNAIL_PIXELS = 96 * 96
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "SUN")
_GREY_MODES = ("1", "L", "I", "I;16", "I;16B", "I;16L")
_EXIF_ORIENTATION = 0x0112
_LUMINANCE = np.array([[0.114], [0.587], [0.299]], np.float32)
_JPEG = ("JPEG", {"quality": 95})
# OpenCV's default settings, by file extension.
ENCODINGS: dict[str, tuple[str, dict[str, int]]] = {
    "jpg": _JPEG,
    "jpeg": _JPEG,
    "jpe": _JPEG,
    "png": ("PNG", {"compress_level": 1}),
    "webp": ("WEBP", {"lossless": True}),
    "bmp": ("BMP", {}),
    "tif": ("TIFF", {}),
    "tiff": ("TIFF", {}),
    "ppm": ("PPM", {}),
    "pgm": ("PPM", {}),
    "jp2": ("JPEG2000", {}),
}


class Decoded(NamedTuple):
    pixels: Pixels
    stored_channels: int
    stored_format: str


class Decoder:
    """Decodes to (channels, height, width), from any thread, and gives each warning once.

    `channels` is 3 (BGR), 1 (grey) or None (as stored: grey, BGR or BGRA).
    `size` is a (height, width) to resize to.
    """

    def __init__(self, channels: int | None = 3, size: tuple[int, int] | None = None) -> None:
        if size and not 0 < size[0] * size[1] <= MAX_PIXELS:
            raise UsageError(
                f"Cannot resize images to {size[0]}x{size[1]}: the limit is {MAX_PIXELS:,} pixels."
            )
        self.channels, self.size = channels, size
        self._warned: set[str] = set()

    def read(self, path: PathLike, contents: bytes | None = None) -> Pixels:
        """Decode a file, whose `contents` the caller may already have. Errors name it."""
        contents = contents or read_bytes(path, "image")
        with _explained(path):
            return self.decode(contents, path)

    def load(self, image: ImageLike, *, is_rgb: bool = False) -> Pixels:
        """A picture in any form. An array is taken to be blue first, unless it `is_rgb`."""
        if isinstance(image, str | os.PathLike):
            return self.read(image)
        if isinstance(image, np.ndarray):
            pixels = _array_planes(image, self.channels or 3, is_rgb)
        elif _is_pil(image):
            from PIL import ImageOps

            with _explained("the PIL image"):
                _check_supported(image)
                upright = ImageOps.exif_transpose(image) if _is_turned(image) else image
                pixels = _planes(upright, self.channels or _stored_channels(image))
        else:
            name = getattr(image, "name", "the image in memory")
            contents = image.read() if hasattr(image, "read") else image
            if not isinstance(contents, bytes | bytearray | memoryview):
                raise UsageError(
                    "an image is a path, a file's bytes, a file opened in binary mode, a PIL "
                    f"image or a uint8 array, not {type(image).__name__}"
                )
            with _explained(name):
                return self.decode(bytes(contents), name)
        return resize(pixels, *self.size) if self.size else pixels

    def decode(self, contents: bytes, name: object) -> Pixels:
        """Decode a file's contents. `name` is for warnings; an error gives the cause alone."""
        return self.decode_fully(contents, name).pixels

    def decode_fully(self, contents: bytes, name: object) -> Decoded:
        if plain := png.open_plain(contents):
            stored = len(plain.mode)
            decoded = Decoded(_planes(plain, self.channels or stored), stored, "PNG")
        else:
            decoded = self._decode_or_explain(contents, name)
        return self._resized(decoded)

    def decode_thumbnails(self, files: Sequence[bytes]) -> dict[int, Decoded]:
        """Decode the tiny PNGs among these contents together, which halves their cost."""
        found = {}
        for numbers, stack in png.open_stacked(files, _THUMBNAIL_PIXELS):
            stored = len(stack.mode)
            planes = _planes(stack, self.channels or stored)
            images = planes.reshape(len(planes), len(numbers), -1, stack.width)[:, :, :-1]
            for number, pixels in zip(numbers, images.swapaxes(0, 1).copy(), strict=True):
                found[number] = self._resized(Decoded(pixels, stored, "PNG"))
        return found

    def _resized(self, decoded: Decoded) -> Decoded:
        return decoded._replace(pixels=resize(decoded.pixels, *self.size)) if self.size else decoded

    def _decode_or_explain(self, contents: bytes, name: object) -> Decoded:
        from PIL import Image, UnidentifiedImageError

        try:
            try:
                decoded = self._decode(contents, name)
            except OSError as error:
                if "truncated" not in str(error) or not contents.startswith(b"\xff\xd8"):
                    raise
                # Given an end marker, libjpeg fills the rest with grey, as it does for Caffe.
                decoded = self._decode(contents + b"\xff\xd9", name)
                self._warn(str(name), "%s is a truncated JPEG; its missing part is grey.", name)
        except UnidentifiedImageError:
            raise DataError(_diagnose(contents)) from None
        except Image.DecompressionBombError:
            raise _too_large() from None
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise DataError(f"the image is damaged ({error})") from None
        return decoded

    def _decode(self, contents: bytes, name: object) -> Decoded:
        from PIL import Image, ImageOps

        from recaffe.vision import quirks

        image = Image.open(io.BytesIO(contents), formats=_FORMATS)
        _check_supported(image)
        storage = image.tile[0][3] if image.tile else ()
        maxval = quirks.maxval_of(image)
        stored = _stored_channels(image)
        if image.mode[0] == "I" or maxval > 255 or re.search(";16[BLN]", str(storage)):
            message = "%s has 16 bits a value. It, and any others, keep only their high 8 bits."
            self._warn("16 bits", message, name)
        if self.channels == 1:
            image.draft("L", None)  # A JPEG's own luminance, and no colour decoded at all.
        if maxval:
            return Decoded(
                _planes(quirks.read_netpbm(image, contents, maxval), self.channels or stored),
                stored,
                "PPM",
            )
        image.load()
        if _is_turned(image):
            ImageOps.exif_transpose(image, in_place=True)
        kind = "JPEG" if image.format == "MPO" else str(image.format)
        channels = self.channels or stored
        return Decoded(_planes(quirks.with_opencvs_colours(image, storage), channels), stored, kind)

    def _warn(self, topic: str, message: str, name: object) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning(message, name)


def read_image(
    path: PathLike, channels: int | None = 3, size: tuple[int, int] | None = None
) -> Pixels:
    """One file as (channels, height, width), possibly read-only. For many, keep a `Decoder`."""
    return Decoder(channels, size).read(path)


def encode(pixels: Pixels, extension: str) -> bytes:
    """Grey or BGR planes as the contents of a file of a kind in `ENCODINGS`."""
    from PIL import Image

    planes = [Image.fromarray(plane) for plane in pixels[::-1]]
    kind, options = ENCODINGS[extension]
    file = io.BytesIO()
    try:
        Image.merge("L" if len(planes) == 1 else "RGB", planes).save(file, kind, **options)
    except (OSError, ValueError) as error:
        raise DataError(f"the image cannot be saved as {kind} ({error})") from None
    return file.getvalue()


def is_image_like(value: object) -> bool:
    """Whether it is one of the forms of a picture that cannot be taken for an array of numbers."""
    is_file = isinstance(value, str | os.PathLike | bytes | bytearray) or hasattr(value, "read")
    return is_file or _is_pil(value)


def _is_pil(value: object) -> TypeGuard["Image"]:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


@contextlib.contextmanager
def _explained(name: object) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{name}: {error}.") from None
    except OSError as error:
        # Pillow reads a file that it has opened only when the pixels are first wanted.
        raise DataError(f"{name}: the image is damaged ({error}).") from None


def _check_supported(image: "Image") -> None:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large()
    if not image.width * image.height:
        raise DataError("the image is empty")
    if image.mode == "F":
        raise DataError("the image has floating-point pixels; store such data in HDF5")


def _is_turned(image: "Image") -> bool:
    return "exif" in image.info and image.getexif().get(_EXIF_ORIENTATION, 1) != 1


def _array_planes(image: NDArray[Any], channels: int, is_rgb: bool) -> Pixels:
    """An array of (height, width[, channels]) as BGR or grey planes, if possible a view."""
    is_picture = image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3, 4))
    if image.dtype != np.uint8 or not is_picture or not image.size:
        raise UsageError(
            f"an image is uint8 of (height, width, 3), not {image.dtype} of {image.shape}"
        )
    colours = np.atleast_3d(image)[..., :3][..., :: -1 if is_rgb else 1]
    if channels < colours.shape[2]:
        colours = np.rint(colours @ _LUMINANCE).astype(np.uint8)
    return np.broadcast_to(colours.transpose(2, 0, 1), (channels, *image.shape[:2]))


def _stored_channels(image: "Image") -> int:
    if image.mode in _GREY_MODES:
        return 1
    return 4 if image.has_transparency_data else 3


def _planes(image: "Image", channels: int) -> Pixels:
    import PIL.Image

    if image.mode[0] == "I":
        image = PIL.Image.fromarray((np.clip(np.asarray(image), 0, 0xFFFF) >> 8).astype(np.uint8))
    elif image.mode == "CMYK":
        # OpenCV's own arithmetic, which rounds differently from Pillow's.
        inks = np.asarray(image).astype(np.uint16)
        white = 255 - inks[..., 3:]
        image = PIL.Image.fromarray((white - (inks[..., :3] * white >> 8)).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    mode, bands = {1: ("L", "L"), 3: ("RGB", "BGR"), 4: ("RGBA", "BGRA")}[channels]
    if image.mode != mode:
        image = image.convert(mode)
    width, height = image.size
    if width * height <= _THUMBNAIL_PIXELS:
        # One call to Pillow costs less than three, until NumPy's slower copy outweighs them.
        pixels: Pixels = np.ndarray(
            (height, width, channels), np.uint8, image.tobytes("raw", bands)
        )
        return pixels.transpose(2, 0, 1).copy()
    planes = b"".join([image.tobytes("raw", band) for band in bands])
    return np.frombuffer(planes, np.uint8).reshape(channels, height, width)


def _too_large() -> DataError:
    return DataError(f"the image is beyond the limit of {MAX_PIXELS:,} pixels")


def _diagnose(contents: bytes) -> str:
    if not contents:
        return "the image is empty"
    if contents.startswith(b"GIF8"):
        return "the image is a GIF, which Caffe does not read; convert it to PNG"
    return "it is not a JPEG, PNG, BMP, PPM, TIFF, WebP or JPEG 2000 image, or it is damaged"
