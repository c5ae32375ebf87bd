"""Learning how a graph depends on its batch size, from traces at several.

Every size in a trace is a plain number. A size that is free, such as the batch or the count of
detections, is moved alone in one trace, which gives each number's slope. A last trace moves them
all, and must agree with the lines found.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recaffe.convert.to_onnx.hosts import host_rule
from recaffe.convert.to_onnx.tracing import InputAxis, trace_net
from recaffe.errors import DefinitionError
from recaffe.graph.tensor import Node, Tensor
from recaffe.net.net import Net
from recaffe.net.wiring.wired_layer import WiredLayer

# Odd sizes that nets seldom have, since a trace omits a reshape that happens to change nothing.
_FIRST, _APART, _STEP, _LAST_STEP = 37, 30, 4, 22


class Unsteady(DefinitionError):
    """The graph changes with a free size in a way that no line describes."""

    def __init__(self) -> None:
        super().__init__("its arithmetic changes with the number of rows")


class Line(NamedTuple):
    """`offset`, plus each free size times its slope."""

    offset: float
    slopes: tuple[tuple[str, float], ...]


Size = int | Line


class Probes:
    def __init__(self, net: Net, free_axes: Mapping[InputAxis, str]) -> None:
        self.free_axes = free_axes
        self.free_rows: dict[WiredLayer, str] = {}
        for wired in net.layers:
            if (rule := host_rule(wired.layer)) and rule.rows_name:
                is_taken = rule.rows_name in self.free_rows.values()
                self.free_rows[wired] = rule.rows_name + f"_{wired.index}" * is_taken
        names = dict.fromkeys([*free_axes.values(), *self.free_rows.values()])
        base = {name: _FIRST + _APART * index for index, name in enumerate(names)}
        self._points = [base, *({**base, name: base[name] + _STEP} for name in names)]
        if names:
            self._points.append({name: size + _LAST_STEP for name, size in base.items()})
        traces = [
            trace_net(
                net,
                {axis: point[name] for axis, name in free_axes.items()},
                {wired: point[name] for wired, name in self.free_rows.items()},
            )
            for point in self._points
        ]
        self.function, self.inputs, self.memories = traces[0]
        functions = [trace.function for trace in traces]
        # Each value of the first trace, and the same value in all of them.
        self._twins = {v[0]: v for v in zip(*(f.inputs for f in functions), strict=True)}
        # Each node likewise.
        self.nodes: list[tuple[Node, ...]] = []
        for twins in zip(*(function.nodes for function in functions), strict=False):
            self._pair(twins, net.origin)
        if not self._correspond([function.outputs for function in functions]):
            raise Unsteady

    def _pair(self, twins: tuple[Node, ...], origin: str) -> None:
        kinds = {(type(node.op), len(node.outputs), node.outputs[0].ndim) for node in twins}
        if len(kinds) > 1 or not self._correspond([node.inputs for node in twins]):
            raise DefinitionError(f"{place(origin, twins[0])}: {Unsteady()}")
        self._twins.update({v[0]: v for v in zip(*(node.outputs for node in twins), strict=True)})
        self.nodes.append(twins)

    def _correspond(self, lists: Sequence[Sequence[Tensor]]) -> bool:
        if len({len(values) for values in lists}) > 1:
            return False
        return all(self._twins.get(v[0]) == v for v in zip(*lists, strict=True))

    def is_steady(self, value: Tensor) -> bool:
        return all(twin.shape == value.shape for twin in self._twins[value])

    def shape(self, value: Tensor) -> tuple[Size, ...]:
        return self.sizes([twin.shape for twin in self._twins[value]])

    def sizes(self, seen: Sequence[Sequence[int]]) -> tuple[Size, ...]:
        """From a list of sizes in each trace to the rule for each."""
        sizes = tuple(s[0] if len(set(s)) == 1 else self.line(s) for s in zip(*seen, strict=True))
        lines = [size for size in sizes if isinstance(size, Line)]
        if any(slope % 1 for line in lines for _, slope in line.slopes):
            raise Unsteady
        return sizes

    def line(self, seen: Sequence[float]) -> Line:
        """The line through one number's value in each trace."""
        base, *_, last = self._points
        slopes = {name: (y - seen[0]) / _STEP for name, y in zip(base, seen[1:], strict=False)}
        offset = seen[0] - sum(slope * base[name] for name, slope in slopes.items())
        predicted = offset + sum(slope * last[name] for name, slope in slopes.items())
        if not math.isclose(predicted, seen[-1]):
            raise Unsteady
        return Line(offset, tuple((name, slope) for name, slope in slopes.items() if slope))


def place(origin: str, node: Node) -> str:
    return f"{origin}: layer {node.origins[0].layer!r}" if node.origins else origin
