"""Datum, the record of Caffe's databases: planar bytes, floats or an image file, and a label."""

import functools
import math
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from recaffe.errors import DataError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.databases import Values
from recaffe.vision.decode import Decoder

_MAX_TAIL = 7


def pack_array(array: NDArray[Any], label: int | None = None) -> bytes:
    """A record for a (channels, height, width) array: bytes if it is uint8, otherwise floats."""
    channels, height, width = array.shape
    if array.dtype == np.uint8:
        return b"".join([_head(channels, height, width), array.tobytes(), _tail(label)])
    datum = pb.Datum(channels=channels, height=height, width=width, label=label)
    datum.float_data.extend(array.ravel().tolist())
    return bytes(datum.SerializeToString())


@functools.lru_cache(256)
def _head(channels: int, height: int, width: int) -> bytes:
    """What comes before a raw record's pixels."""
    size = channels * height * width
    datum = pb.Datum(channels=channels, height=height, width=width, data=bytes(size))
    record: bytes = datum.SerializeToString()
    return record[: len(record) - size]


@functools.lru_cache(4096)
def _tail(label: int | None) -> bytes:
    """What comes after a raw record's pixels."""
    return bytes(pb.Datum(label=label).SerializeToString())


def pack_file(contents: bytes, label: int) -> bytes:
    """A record that holds an image file as it is."""
    return bytes(pb.Datum(data=contents, label=label, encoded=True).SerializeToString())


def parse(value: bytes) -> Message:
    try:
        return pb.Datum.FromString(value)
    except DecodeError:
        raise DataError("it is not a Datum, or it is damaged") from None


def to_array(datum: Message, decoder: Decoder, name: object) -> NDArray[Any]:
    """A record's (channels, height, width) uint8 or float32. Callers name it in errors."""
    if datum.encoded:
        return decoder.decode(datum.data, name)
    shape = (datum.channels, datum.height, datum.width)
    data = datum.data
    array = np.frombuffer(data, np.uint8) if data else np.array(datum.float_data, np.float32)
    if min(shape) < 1 or array.size != math.prod(shape):
        unit = "bytes" if data else "floats"
        raise DataError(f"it holds {array.size} {unit}, but its shape is {describe_shape(shape)}")
    return array.reshape(shape)


def describe_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


class RawLayout:
    """Unpacks, with no Python per record, raw records of one shape.

    Such a record is a head that never changes, the pixels, and a short tail with the label.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._size = math.prod(shape)
        self._head = np.frombuffer(_head(*shape), np.uint8)
        self._labels: dict[int, int | None] = {}

    def unpack(self, values: Values) -> tuple[NDArray[np.uint8], NDArray[np.float32]] | None:
        """Pixels and labels, or None if any record is laid out in another way."""
        buffer, starts, ends = values
        pixels = starts + len(self._head)
        tail_sizes = ends - pixels - self._size
        if tail_sizes.min() < 0 or tail_sizes.max() > _MAX_TAIL:
            return None
        if (_rows(buffer, starts, len(self._head)) != self._head).any():
            return None
        # Each tail becomes one integer, its length in the top byte, and is parsed only once.
        last = _rows(buffer, ends - 8, 8).view("<u8")[:, 0]
        sizes = tail_sizes.astype(np.uint64)
        tails, which = np.unique((last >> 8) >> (56 - 8 * sizes) | sizes << 56, return_inverse=True)
        labels = [self._label(tail) for tail in tails.tolist()]
        if None in labels:
            return None
        images = _rows(buffer, pixels, self._size).reshape(-1, *self._shape)
        return images, np.array(labels, np.float32)[which]

    def _label(self, tail: int) -> int | None:
        if tail in self._labels:
            return self._labels[tail]
        try:
            rest = parse(tail.to_bytes(8, "little")[: tail >> 56])
        except DataError:
            return None
        fields = {field.name for field, _ in rest.ListFields()}
        label = rest.label if fields <= {"label", "encoded"} and not rest.encoded else None
        if len(self._labels) < 1 << 16:
            self._labels[tail] = label
        return label


def _rows(buffer: NDArray[np.uint8], starts: NDArray[np.int64], size: int) -> NDArray[np.uint8]:
    windows = np.ndarray((len(buffer) - size + 1, size), np.uint8, buffer, strides=(1, 1))
    return windows[starts]
