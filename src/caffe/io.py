"""Arrays to and from Caffe's messages, images, and the preprocessing of a net's input."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from caffe import _resample
from caffe.proto import caffe_pb2
from recaffe.errors import UsageError
from recaffe.formats.files import PathLike
from recaffe.vision.decode import Decoder

Array = NDArray[Any]

_LEGACY_AXES = ("num", "channels", "height", "width")
_LUMINANCE = (0.2125, 0.7154, 0.0721)  # scikit-image's weights for red, green and blue


def blobproto_to_array(blob: caffe_pb2.BlobProto, return_diff: bool = False) -> Array:
    """A BlobProto's data, or its diff, as float64 in the blob's shape."""
    values = (blob.diff or blob.double_diff) if return_diff else (blob.data or blob.double_data)
    legacy = any(map(blob.HasField, _LEGACY_AXES))
    shape = [getattr(blob, axis) for axis in _LEGACY_AXES] if legacy else list(blob.shape.dim)
    return np.array(values, np.float64).reshape(shape)


def array_to_blobproto(arr: Array, diff: Array | None = None) -> caffe_pb2.BlobProto:
    """A BlobProto of any number of axes. `diff` should have the shape of `arr`."""
    blob = caffe_pb2.BlobProto(data=_floats(arr), diff=[] if diff is None else _floats(diff))
    blob.shape.dim.extend(arr.shape)
    return blob


def arraylist_to_blobprotovector_str(arraylist: Iterable[Array]) -> bytes:
    """Arrays as a serialised BlobProtoVector."""
    vector = caffe_pb2.BlobProtoVector(blobs=[array_to_blobproto(array) for array in arraylist])
    return bytes(vector.SerializeToString())


def blobprotovector_str_to_arraylist(str: bytes) -> list[Array]:
    """The arrays in a serialised BlobProtoVector."""
    return [blobproto_to_array(blob) for blob in caffe_pb2.BlobProtoVector.FromString(str).blobs]


def array_to_datum(arr: Array, label: int | None = None) -> caffe_pb2.Datum:
    """A (channels, height, width) array as a Datum: bytes if it is uint8, else floats."""
    if arr.ndim != 3:
        raise ValueError(f"A Datum has shape (channels, height, width), not {arr.shape}.")
    values = {"data": arr.tobytes()} if arr.dtype == np.uint8 else {"float_data": _floats(arr)}
    channels, height, width = arr.shape
    return caffe_pb2.Datum(channels=channels, height=height, width=width, label=label, **values)


def datum_to_array(datum: caffe_pb2.Datum) -> Array:
    """A Datum's values as (channels, height, width): uint8 if it holds bytes, else float64."""
    if datum.encoded:
        raise ValueError("This Datum is an encoded image. Decode its `data` as a JPEG or PNG file.")
    shape = (datum.channels, datum.height, datum.width)
    if datum.data:
        return np.frombuffer(datum.data, np.uint8).reshape(shape).copy()
    return np.array(datum.float_data, np.float64).reshape(shape)


class Transformer:
    """Turns (height, width, channels) images into a net's inputs.

    `inputs` maps each input's name to its blob's shape. The steps, each optional but the first:
    resize, transpose, swap channels, multiply by raw_scale, subtract the mean, multiply by
    input_scale.
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, Array] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: Array) -> Array:
        """One image, as float32, ready for the input `in_`. `data` is left as it is."""
        size = self._shape(in_)[2:]
        image = np.array(data, np.float32)
        if image.shape[:2] != size:
            image = resize_image(image, size)
        if (axes := self.transpose.get(in_)) is not None:
            image = image.transpose(axes)
        if (channels := self.channel_swap.get(in_)) is not None:
            image = image[list(channels)]
        if (raw_scale := self.raw_scale.get(in_)) is not None:
            image *= raw_scale
        if (mean := self.mean.get(in_)) is not None:
            image -= mean
        if (input_scale := self.input_scale.get(in_)) is not None:
            image *= input_scale
        return image

    def deprocess(self, in_: str, data: Array) -> Array:
        """The inverse of `preprocess`, but for the resizing."""
        shape = self._shape(in_)
        image = data.copy().squeeze()
        if image.ndim == 2 and (in_ in self.transpose or in_ in self.mean) and shape[1] == 1:
            image = image[np.newaxis]
        if (input_scale := self.input_scale.get(in_)) is not None:
            image /= input_scale
        if (mean := self.mean.get(in_)) is not None:
            image += mean
        if (raw_scale := self.raw_scale.get(in_)) is not None:
            image /= raw_scale
        if (channels := self.channel_swap.get(in_)) is not None:
            image = image[np.argsort(channels)]
        if (axes := self.transpose.get(in_)) is not None:
            image = image.transpose(np.argsort(axes).tolist())
        return image

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """The order of the image's axes: (2, 0, 1) puts channels first."""
        axes = len(self._shape(in_)) - 1
        if len(order) != axes:
            raise UsageError(f"An item of input '{in_}' has {axes} axes, but the order is {order}.")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """The order of the channels, after the transpose: (2, 1, 0) turns RGB into BGR."""
        channels = self._shape(in_)[1]
        if len(order) != channels:
            raise UsageError(f"Input '{in_}' has {channels} channels, but the order is {order}.")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """The factor applied before the mean: 255 for a model trained on bytes."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: Array) -> None:
        """One value for each channel, or a mean image, which is resized to fit."""
        channels, *size = self._shape(in_)[1:]
        mean = np.asarray(mean)
        given = 1 if mean.ndim == 2 else mean.shape[0] if mean.ndim in (1, 3) else None
        if given != channels and (given != 1 or mean.ndim == 1):
            raise ValueError(
                f"A mean of shape {mean.shape} does not fit input '{in_}', of {channels} channels."
                " Give (channels,), (height, width) or (channels, height, width)."
            )
        if mean.ndim == 1:
            mean = mean.reshape(-1, 1, 1)
        elif list(mean.shape[-2:]) != size:
            image = mean.reshape(-1, *mean.shape[-2:]).transpose(1, 2, 0).astype(np.float64)
            mean = resize_image(image, size).transpose(2, 0, 1)
        self.mean[in_] = mean

    def set_input_scale(self, in_: str, scale: float) -> None:
        """The factor applied last, after the mean."""
        self._shape(in_)
        self.input_scale[in_] = scale

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            raise UsageError(f"'{name}' is not one of the net's inputs: {', '.join(self.inputs)}.")
        return tuple(self.inputs[name])


def load_image(filename: PathLike | BinaryIO, color: bool = True) -> NDArray[np.float32]:
    """An image as float32 from 0 to 1: (height, width, 3) in RGB, or else (height, width, 1)."""
    if isinstance(filename, str | os.PathLike):
        blue_first = Decoder().read(filename)
    else:
        blue_first = Decoder().decode(filename.read(), "The image")
    image = np.moveaxis(blue_first[::-1], 0, -1) / 255
    if not color:
        image = (image * _LUMINANCE).sum(axis=-1, keepdims=True)
    return np.ascontiguousarray(image, np.float32)


def resize_image(im: Array, new_dims: Sequence[int], interp_order: int = 1) -> NDArray[np.float32]:
    """Resizes (height, width, channels) to `new_dims` with a spline of order 0 to 5.

    As in pycaffe, one or three channels follow scikit-image's rule, and others SciPy's.
    """
    size = [int(length) for length in new_dims[:2]]
    if im.ndim not in (2, 3) or len(size) != 2 or min(*size, *im.shape) < 1:
        raise ValueError(f"Cannot resize an image of shape {im.shape} to {tuple(new_dims)}.")
    if interp_order not in range(6):
        raise ValueError(f"interp_order is from 0 to 5, not {interp_order}.")
    is_picture = im.ndim == 2 or im.shape[2] in (1, 3)
    resample = _resample.resize_axis if is_picture else _resample.zoom_axis
    resized = np.asarray(im, np.result_type(im.dtype, np.float32))
    for axis, length in enumerate(size):
        resized = resample(resized, axis, length, interp_order)
    if is_picture:
        resized = resized.clip(im.min(), im.max())
    elif im.dtype.kind in "iu":
        limits = np.iinfo(im.dtype)
        resized = np.trunc(resized + np.copysign(0.5, resized)).clip(limits.min, limits.max)
    return np.array(resized, np.float32, order="C")


def oversample(images: Sequence[Array], crop_dims: Sequence[int]) -> NDArray[np.float32]:
    """Ten crops of each image: four corners and the centre, then their mirror images."""
    height, width = map(int, crop_dims)
    crops = []
    for image in images:
        bottom, right = image.shape[0] - height, image.shape[1] - width
        if min(bottom, right) < 0:
            raise ValueError(f"A {height}x{width} crop does not fit an image of {image.shape}.")
        corners = [(0, 0), (0, right), (bottom, 0), (bottom, right), (bottom // 2, right // 2)]
        five = [image[top : top + height, left : left + width] for top, left in corners]
        crops += five + [crop[:, ::-1] for crop in five]
    return np.array(crops, np.float32)


def _floats(array: Array) -> list[float]:
    values: list[float] = np.asarray(array, np.float64).ravel().tolist()
    return values
