"""The layers that choose rows on the host, written again in ONNX's own operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from recaffe.export.onnx.builder import FLOAT, Builder, Value
from recaffe.graph.ops import Shape


class HostRule(NamedTuple):
    # From the layer, its bottoms and their shapes at some batch size, to the call's results.
    write: Callable[[Builder, Any, Sequence[Value], Sequence[Shape]], Sequence[Value]]
    # The axis of the results whose size the data decide.
    rows_axis: int = 0


def _filter(g: Builder, _: Any, bottoms: Sequence[Value], shapes: Sequence[Shape]) -> list[Value]:
    return [g.NonZero(bottoms[-1].reshape(-1)).reshape(-1).cast(FLOAT)]


HOST_CALLS = {"Filter": HostRule(_filter)}
