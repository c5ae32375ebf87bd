"""recaffe through `recaffe.load`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import recaffe
from benchmarks.engines.callers import from_callers

if TYPE_CHECKING:
    from benchmarks.worker import Step


def infer(model: str, weights: str, data: str, callers: int = 0, **options: Any) -> Step:
    loaded, images = recaffe.load(model, weights, device="cpu", **options), np.load(data)

    def step() -> Any:
        return list(loaded.run(images).values())[-1]

    return from_callers(step, callers) if callers else step
