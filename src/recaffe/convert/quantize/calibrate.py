"""Measuring the range of each layer's input, so that a model can run in int8."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike, NDArray

from recaffe.convert.quantize.batches import batches_of
from recaffe.convert.quantize.observer import Observer
from recaffe.convert.quantize.sensitivity import most_sensitive
from recaffe.errors import DataError, UsageError
from recaffe.formats.atomic import protect_inputs
from recaffe.formats.calibration import Calibration, beside, checksum, write_calibration
from recaffe.formats.files import PathLike, locate
from recaffe.formats.model_file import ImageSettings
from recaffe.graph.passes.rounding import refined, refinement_of
from recaffe.progress import progress
from recaffe.runtime.nets import open_model, open_trained

log = logging.getLogger(__name__)


def quantize(
    model: PathLike,
    weights: PathLike | None,
    data: PathLike | NDArray[Any] | Mapping[str, NDArray[Any]] | None = None,
    *,
    samples: int = 256,
    float_share: float = 0.1,
    output: PathLike | None = None,
    device: str | None = None,
    level: int | None = None,
    stages: Sequence[str] = (),
    show_progress: bool = False,
    size: int | Sequence[int] | None = None,
    crop: int | Sequence[int] | None = None,
    letterbox: bool | None = None,
    rgb: bool | None = None,
    mean: ArrayLike | PathLike | None = None,
    scale: float | None = None,
    std: ArrayLike | None = None,
) -> Path:
    """Write the calibration file that int8 needs, and return its path.

    By default that is WEIGHTS.calibration, where `load` looks. `data` is a database, a folder of
    images, a .npy or .npz file, an array, or arrays by input; a training definition can read its
    own. The keywords from `size` on prepare images for a deploy definition, as in `load`.
    The most sensitive layers stay in float, up to `float_share` of the net's work.
    """
    if samples < 1:
        raise UsageError(f"samples must be 1 or more, not {samples}")
    if not 0 <= float_share < 1:
        raise UsageError(f"float_share must be at least 0 and under 1, not {float_share}")
    target = Path(output or beside(weights or model))
    named = [path for path in (model, weights, data, mean) if isinstance(path, str | os.PathLike)]
    protect_inputs(named, target)
    source = locate(data, None, "data") if isinstance(data, str | os.PathLike) else data
    settings = ImageSettings(size, crop, letterbox, rgb, mean, scale, std)
    new_net = functools.partial(open_trained, weights=weights, device=device)
    net, count, sizes = batches_of(
        open_model(model, level, stages), source, samples, settings, new_net
    )
    observer = Observer(net)
    with progress("Calibrating", count, show_progress) as advance:
        for batch in sizes:
            observer.forward()
            advance(batch)
    ranges = observer.ranges()
    if not ranges:
        raise DataError("Every layer saw only zeros. Check the data and --scale.")
    kept = most_sensitive(net, ranges, float_share)
    for name in kept:
        ranges[name] = refined(
            *ranges[name], refinement_of(ranges[name])._replace(stays_float=True)
        )
    for name, (low, high) in ranges.items():
        log.info("%s: %.4g to %.4g%s", name, low, high, ", but kept in float" * (name in kept))
    write_calibration(target, Calibration(ranges, checksum(weights or model)))
    log.info("Wrote %s: %d layers, from %d examples.", target, len(ranges), count)
    return target
