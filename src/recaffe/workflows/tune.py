"""Timing the kernels that could compute each layer, and keeping the fastest for later runs."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Literal

from recaffe.backends.base import Options
from recaffe.errors import DivergenceError, UsageError
from recaffe.formats.caffe.schema import pb
from recaffe.formats.files import PathLike
from recaffe.runtime.nets import open_model, open_net


def tune(
    model: PathLike,
    *,
    phase: Literal["TRAIN", "TEST"] | None = None,
    device: str | None = None,
    precision: str = "float32",
    calibration: PathLike | None = None,
    level: int | None = None,
    stages: Sequence[str] = (),
    threads: int | None = None,
) -> list[str]:
    """Tune a model's kernels, and return the phases that were tuned. No weights are needed.

    By default they are TEST, and TRAIN if the net has a loss. The winners belong to the device,
    the precision, the number of threads and the input sizes, and are kept in the cache folder.
    """
    if phase not in (None, "TRAIN", "TEST"):
        raise UsageError(f"phase is 'TRAIN' or 'TEST', not {phase!r}")
    file, tuned = open_model(model, level, stages), []
    options = Options(precision, tune=True, threads=threads)
    for name in [phase] if phase else ["TEST", "TRAIN"]:
        net = open_net(
            file, None, getattr(pb, name), device=device, options=options, calibration=calibration
        )
        # Compiling a pass tunes it. What untrained weights make of the numbers does not matter.
        with contextlib.suppress(DivergenceError):
            if net.training:
                net.runner.forward_backward()
            else:
                net.forward()
            net.backend.synchronize()
        tuned.append(name)
        if not net.losses or precision == "int8":
            break
    return tuned
