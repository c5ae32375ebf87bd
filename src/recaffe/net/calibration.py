"""Which layers run in int8, and finding the ranges that they need."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence

from recaffe.errors import FileError, UsageError
from recaffe.formats.calibration import Range, beside, checksum, read_calibration
from recaffe.formats.files import PathLike
from recaffe.graph.passes.rounding import refinement_of
from recaffe.layers.convolution import Convolution
from recaffe.layers.inner_product import InnerProduct
from recaffe.net.wiring.wired_layer import WiredLayer

logger = logging.getLogger(__name__)


def quantizable(layers: Sequence[WiredLayer]) -> list[WiredLayer]:
    return [wired for wired in layers if isinstance(wired.layer, Convolution | InnerProduct)]


def check_request(precision: str, training: bool, path: PathLike | None) -> None:
    if precision == "int8" and training:
        raise UsageError("int8 is for the TEST phase alone. Train in float32 or bf16.")
    if precision != "int8" and path is not None:
        raise UsageError(f"{path}: a calibration is for the precision int8, not {precision}.")


def uncalibrated(origin: str) -> UsageError:
    return UsageError(
        f"{origin}: int8 needs ranges. Load weights that `recaffe quantize` has measured, or give "
        "the file that it wrote as `calibration`."
    )


def named_ranges(layers: Sequence[WiredLayer], path: PathLike) -> dict[str, Range]:
    """The ranges in a file that the user chose, whatever weights it was measured with."""
    return _for_these(layers, read_calibration(path).ranges, path)


def ranges_beside(layers: Sequence[WiredLayer], weights: PathLike) -> dict[str, Range]:
    path, command = beside(weights), f"`recaffe quantize MODEL {weights}`"
    if not os.path.exists(path):
        raise FileError(f"{path}: not found, and int8 needs it. {command} writes it.")
    calibration = read_calibration(path)
    if calibration.weights_crc32 != checksum(weights):
        raise FileError(f"{path} was measured with other weights. Run {command} again.")
    return _for_these(layers, calibration.ranges, path)


def _for_these(
    layers: Sequence[WiredLayer], ranges: dict[str, Range], path: PathLike
) -> dict[str, Range]:
    names = [wired.name for wired in quantizable(layers)]
    absent = [name for name in names if name not in ranges]
    if absent == names:
        raise FileError(
            f"{path} has a range for no convolution or InnerProduct of this net. Ranges are "
            "matched by the layer's name; run `recaffe quantize` on this definition."
        )
    if absent:
        logger.warning("%s has no range for %s, which will not be int8.", path, ", ".join(absent))
    present = [name for name in names if name in ranges]
    return {name: ranges[name] for name in present if not refinement_of(ranges[name]).stays_float}
