"""Placing boxes and routing arrows with Graphviz's `dot`, which is given only numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pygraphviz

Point = tuple[float, float]
_POINTS_AN_INCH = 72


class Layout(NamedTuple):
    """The places of a drawing's boxes and arrows, in pixels, with y growing downward."""

    size: Point
    # The top left of each box.
    corners: list[Point]
    # For each arrow, a start and then three points for each cubic Bézier segment.
    routes: list[list[Point]]


def lay_out(sizes: Sequence[Point], arrows: Sequence[tuple[int, int]]) -> Layout:
    graph = pygraphviz.AGraph(directed=True, strict=False, ranksep=0.36, nodesep=0.25)
    graph.node_attr.update(shape="box", label="", fixedsize=True)
    graph.edge_attr.update(arrowhead="none")
    for box, (width, height) in enumerate(sizes):
        graph.add_node(box, width=width / _POINTS_AN_INCH, height=height / _POINTS_AN_INCH)
    fed = {end for _, end in arrows}
    inner = {end for start, end in arrows if start in fed}
    for number, (start, end) in enumerate(arrows):
        # Labels run past the whole net, and must not pull it aside.
        graph.add_edge(start, end, key=number, weight=1 if start not in fed and end in inner else 8)
    graph.layout("dot")
    left, bottom, right, top = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> Point:
        x, y = map(float, text.split(","))
        return round(x - left, 1), round(top - y, 1)

    centres = [point(graph.get_node(box).attr["pos"]) for box in range(len(sizes))]
    paths = [graph.get_edge(*ends, key=n).attr["pos"] for n, ends in enumerate(arrows)]
    return Layout(
        (right - left, top - bottom),
        [(x - w / 2, y - h / 2) for (x, y), (w, h) in zip(centres, sizes, strict=True)],
        [[*map(point, path.split())] for path in paths],
    )
