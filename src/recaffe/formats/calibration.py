"""Calibration files: the range of each layer's input, for running a net in int8."""

import json
import os
import re
import zlib
from typing import Any, NamedTuple

from recaffe.errors import FileError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.files import PathLike, decode_text, read_bytes, reading
from recaffe.graph.passes.rounding import MOST_CORRELATION, Refinement, refined, refinement_of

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
    layers = {name: _entry(ends) for name, ends in calibration.ranges.items()}
    record = {
        "format": _FORMAT,
        "version": _VERSION,
        "weights_crc32": calibration.weights_crc32,
        "layers": layers,
    }
    text = json.dumps(record, indent=2, ensure_ascii=False)
    # A list of numbers takes one line. A line break inside a name is escaped, so cannot match.
    text = re.sub(r"\[\n[^]]*]", lambda match: "".join(match[0].split()), text)
    with atomic_file(path) as staged:
        staged.write_text(text + "\n", "utf-8")


def _entry(ends: Range) -> dict[str, Any]:
    optional = refinement_of(ends)._asdict()
    return {"low": ends[0], "high": ends[1], **{k: v for k, v in optional.items() if v}}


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
        if not _is_refinement(entry):
            raise refusal(
                f"layer {name!r} needs means that are numbers, shares over 0, and a correlation "
                f"from 0 to {MOST_CORRELATION}"
            )
    return Calibration({name: _range(entry) for name, entry in layers.items()}, crc)


def _range(entry: dict[str, Any]) -> Range:
    means, shares = (tuple(map(float, entry.get(key, ()))) for key in ("means", "shares"))
    refinement = Refinement(
        means, shares, float(entry.get("correlation", 0)), bool(entry.get("stays_float"))
    )
    return refined(float(entry["low"]), float(entry["high"]), refinement)


def _is_refinement(entry: dict[str, Any]) -> bool:
    try:
        means, shares, correlation, _ = refinement_of(_range(entry))
    except (TypeError, ValueError):
        return False
    are_finite = all(abs(value) < _LARGEST_FLOAT for value in means + shares)
    return are_finite and min(shares, default=1) > 0 and 0 <= correlation <= MOST_CORRELATION


def _is_range(entry: Any) -> bool:
    try:
        low, high = entry["low"], entry["high"]
        return bool(-_LARGEST_FLOAT < low <= 0 <= high < _LARGEST_FLOAT and low < high)
    except (KeyError, TypeError):
        return False
