"""BlobProto, Caffe's stored array: alone in a .binaryproto, or inside weights and solver states."""

import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.errors import FileError, ShapeError
from recaffe.formats.caffe import binary
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.caffe.wire import (
    FIXED32,
    FIXED64,
    SIZED,
    VARINT,
    Chunks,
    Field,
    Reader,
    WireError,
    sized,
)
from recaffe.formats.files import PathLike

_DATA, _DIFF, _SHAPE, _DOUBLE_DATA, _DOUBLE_DIFF = 5, 6, 7, 8, 9
_UNPACKED = {(_DATA, FIXED32), (_DIFF, FIXED32), (_DOUBLE_DATA, FIXED64), (_DOUBLE_DIFF, FIXED64)}
# Forks that store plain bytes: the field of the bytes, that of their type, and the types.
_RAW_ENCODINGS = (
    (11, 13, {pb.CAFFE_FLOAT: "<f4", pb.CAFFE_HALF: "<f2", pb.CAFFE_DOUBLE: "<f8"}),  # OpenCL Caffe
    (12, 10, {pb.FLOAT: "<f4", pb.FLOAT16: "<f2", pb.DOUBLE: "<f8"}),  # NVCaffe
)
_MAX_AXES = 32


@dataclass(frozen=True)
class StoredBlob:
    data: NDArray[np.float32]
    legacy: bool = False  # shaped by num, channels, height and width, so padded with leading 1s


def read_blob(path: PathLike) -> NDArray[np.float32]:
    """The array in a .binaryproto, such as a mean image."""
    with binary.open_message(path, binary.BLOB) as reader:
        return decode_blob(reader, reader.whole).data


def write_blob(path: PathLike, array: ArrayLike, legacy: bool = False) -> None:
    """Write an array as a .binaryproto.

    `legacy` stores the shape as num, channels, height and width, as mean files do.
    """
    binary.write_message(path, encode_blob(array, legacy=legacy))


def blob_to_array(proto: Message) -> NDArray[np.float32]:
    """The data of a parsed BlobProto, in its shape."""
    try:
        return _decode_parsed(proto).data
    except WireError as error:
        raise FileError(f"Cannot read a BlobProto: {error}.") from None


def encode_blob(data: ArrayLike, diff: ArrayLike | None = None, legacy: bool = False) -> Chunks:
    """A BlobProto's bytes. Contiguous float32 arrays are referred to, not copied."""
    shape = np.shape(data)
    values = sized(_DATA, [_float_bytes(data)])
    if diff is not None:
        values += sized(_DIFF, [_float_bytes(diff)])
    if not legacy:
        return [*values, pb.BlobProto(shape=pb.BlobShape(dim=shape)).SerializeToString()]
    if len(shape) > 4:
        raise ShapeError(f"A legacy blob has at most four axes, so it cannot hold shape {shape}.")
    num, channels, height, width = (1,) * (4 - len(shape)) + shape
    sizes = pb.BlobProto(num=num, channels=channels, height=height, width=width)
    return [sizes.SerializeToString(), *values]


def decode_blob(reader: Reader, blob: Field) -> StoredBlob:
    numbers: dict[int, int] = {}
    spans: dict[int, list[Field]] = {}
    for field in reader.fields(blob):
        if field.tag in _UNPACKED:
            # A field for each value: the library reads those quickly, and writes them packed.
            return _decode_parsed(pb.BlobProto.FromString(reader.raw(blob)))
        if field.kind == VARINT:
            numbers[field.number] = field.value
        elif field.kind == SIZED:
            spans.setdefault(field.number, []).append(field)

    legacy = any(number in numbers for number in (1, 2, 3, 4))
    source, dtype = _DATA, "<f4"
    if legacy and _DATA in numbers and _DATA not in spans:
        # C3D has five sizes, which push its data to the next number.
        shape, source = [numbers.get(number, 0) for number in (1, 2, 3, 4, 5)], _DATA + 1
    elif legacy:
        shape = [numbers.get(number, 0) for number in (1, 2, 3, 4)]
    else:
        shape = list(pb.BlobShape.FromString(b"".join(map(reader.raw, spans.get(_SHAPE, [])))).dim)
    if _DOUBLE_DATA in spans:
        source, dtype = _DOUBLE_DATA, "<f8"
    for raw, raw_type, dtypes in _RAW_ENCODINGS:
        if source not in spans and raw in spans:
            source, dtype = raw, dtypes.get(numbers.get(raw_type, 0), "")
            if not dtype:
                raise WireError("a blob holds integers; only float, double and float16 can be read")

    parts = [reader.array(field, dtype) for field in spans.get(source, [])]
    values: NDArray[Any] = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0), *parts])
    if len(shape) > _MAX_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 48:
        raise WireError("a blob's shape is damaged")
    if values.size != math.prod(shape):
        raise WireError(f"a blob of shape {tuple(shape)} holds {values.size:,} values")
    return StoredBlob(values.astype(np.float32, copy=False).reshape(shape), legacy)


def _decode_parsed(proto: Message) -> StoredBlob:
    reader = Reader(io.BytesIO(proto.SerializeToString()))
    return decode_blob(reader, reader.whole)


def _float_bytes(array: ArrayLike) -> memoryview:
    return np.ascontiguousarray(array, "<f4").reshape(-1).view(np.uint8).data
