"""Calibration files: the range of each layer's input, for running a net in int8."""

import json
import os
import zlib
from typing import Any, NamedTuple

from recaffe.errors import FileError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.files import PathLike, decode_text, read_bytes, reading

Range = tuple[float, float]

_FORMAT, _VERSION = "recaffe calibration", 1
_MOST_BYTES = 16 << 20
_LARGEST_FLOAT = 3.5e38


class Calibration(NamedTuple):
    # The low and the high, by the layer's name. Each holds zero.
    ranges: dict[str, Range]
    # The `checksum` of the weights that it was measured with.
    weights_crc32: int


def beside(weights: PathLike) -> str:
    """Where the calibration of a weights file is written and sought."""
    return f"{os.fspath(weights)}.calibration"


def checksum(weights: PathLike) -> int:
    crc = 0
    with reading(weights, "weights file"), open(weights, "rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def write_calibration(path: PathLike, calibration: Calibration) -> None:
    ranges = {name: {"low": low, "high": high} for name, (low, high) in calibration.ranges.items()}
    record = {
        "format": _FORMAT,
        "version": _VERSION,
        "weights_crc32": calibration.weights_crc32,
        "layers": ranges,
    }
    with atomic_file(path) as staged:
        staged.write_text(json.dumps(record, indent=2, ensure_ascii=False) + "\n", "utf-8")


def read_calibration(path: PathLike) -> Calibration:
    def refusal(cause: str) -> FileError:
        return FileError(f"{path}: {cause}. `recaffe quantize` writes a new one.")

    try:
        record = json.loads(decode_text(read_bytes(path, "calibration file", _MOST_BYTES)))
    except (ValueError, RecursionError) as error:
        raise refusal(f"this is not a calibration file, or it is damaged ({error})") from None
    if not isinstance(record, dict) or record.get("format") != _FORMAT:
        raise refusal("this is not a calibration file")
    if (version := record.get("version")) != _VERSION:
        raise refusal(f"the calibration is of version {version}, and this release reads {_VERSION}")
    layers, crc = record.get("layers"), record.get("weights_crc32")
    if not isinstance(layers, dict) or not isinstance(crc, int):
        raise refusal("the calibration lacks its layers or its weights_crc32")
    for name, entry in layers.items():
        if not _is_range(entry):
            raise refusal(f"layer {name!r} needs a low of 0 or less and a larger high of 0 or more")
    ranges = {name: (float(entry["low"]), float(entry["high"])) for name, entry in layers.items()}
    return Calibration(ranges, crc)


def _is_range(entry: Any) -> bool:
    try:
        low, high = entry["low"], entry["high"]
        return bool(-_LARGEST_FLOAT < low <= 0 <= high < _LARGEST_FLOAT and low < high)
    except (KeyError, TypeError):
        return False
