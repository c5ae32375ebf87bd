"""Maps: a thread for each vector, or tiles through local memory where orders differ."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from recaffe.backends.gpu.kernel import Kernel, Launch, Target, ceil_div
from recaffe.backends.gpu.walk import Walk, extent, widest
from recaffe.graph.scalar import COPY, Expression
from recaffe.graph.views import Order, View

_TILE = 32
_MOST_TILES = 4
# Along a shorter side, most of a tile's threads would idle, and the cache does as well.
_LEAST_SIDE = 12


def map_launch(
    target: Target, expression: Expression, inputs: Sequence[View], outputs: Sequence[View]
) -> Launch:
    if expression == COPY and inputs[0].dtype == outputs[0].dtype == "int32":
        # As numbers, large integers would not survive the trip through float32.
        inputs, outputs = ([views[0]._replace(dtype="float32")] for views in (inputs, outputs))
    shape, order = outputs[0].shape, _long_axes(outputs[0])
    crossed = [
        view
        for view in inputs
        if view.shape == shape and order and _long_axes(view)[-1] != order[-1]
    ]
    if crossed:
        across, down = _tile_axes(outputs[0], crossed[0])
        if min(extent(shape, across), extent(shape, down)) >= _LEAST_SIDE:
            return _tiled(target, expression, inputs, outputs, crossed[:_MOST_TILES], across, down)
    views = [*inputs, *outputs]
    kernel = Kernel(target, "map", views)
    walk = Walk(kernel, shape, {"i": order}, widest(views, shape, order))
    return kernel.launch_over(walk.map(expression, inputs, outputs), outputs[0].size, walk.width)


def _long_axes(view: View) -> Order:
    return tuple([axis for axis in view.order if view.shape[axis] > 1])


def _tile_axes(output: View, source: View) -> tuple[Order, Order]:
    """The axes that a transposing tile spans: the innermost of each view, with none in common."""
    theirs = _long_axes(source)
    across: Order = ()
    for axis in reversed(_long_axes(output)):
        size = extent(output.shape, across)
        if axis == theirs[-1] or (size >= _TILE and (size % _TILE == 0 or size > 4 * _TILE)):
            break
        across = (axis, *across)
    down = itertools.takewhile(lambda axis: axis not in across, reversed(theirs))
    return across, tuple(down)[::-1]


def _tiled(
    target: Target,
    expression: Expression,
    inputs: Sequence[View],
    outputs: Sequence[View],
    staged: Sequence[View],
    across: Order,
    down: Order,
) -> Launch:
    shape = outputs[0].shape
    rest = [axis for axis in outputs[0].order if axis not in across + down]
    kernel = Kernel(target, "transpose", [*inputs, *outputs])
    walk = Walk(kernel, shape, {"plane": rest, "row": down, "column": across})
    height, width = extent(shape, down), extent(shape, across)
    rows, columns = ceil_div(height, _TILE), ceil_div(width, _TILE)
    inside = f"row < {kernel.index(height)} && column < {kernel.index(width)}"
    loads = [
        f"{walk.load(view, f's{n}')} tiles[{n}][fast][slow] = s{n}[0];"
        for n, view in enumerate(staged)
    ]
    operands = [f"tiles[{staged.index(x)}][slow][fast]" if x in staged else x for x in inputs]
    sweep = f"EACH(turn, {_TILE * _TILE} / GROUP_SIZE)"
    slow = f"const uint slow = (turn * GROUP_SIZE + THREAD) / {_TILE};"
    body = f"""
LOCAL float tiles[{len(staged)}][{_TILE}][{_TILE + 1}];
const index_t band = {kernel.divisor(columns).format("GROUP_X")};
const index_t plane = {kernel.divisor(rows).format("band")};
const index_t left = (GROUP_X - band * {kernel.index(columns)}) * {_TILE};
const index_t top = (band - plane * {kernel.index(rows)}) * {_TILE};
const uint fast = THREAD % {_TILE};
{sweep} {{
    {slow}
    const index_t row = top + fast, column = left + slow;
    if ({inside}) {{ {" ".join(loads)} }}
}}
BARRIER;
{sweep} {{
    {slow}
    const index_t row = top + slow, column = left + fast;
    if ({inside}) {walk.map(expression, operands, outputs)}
}}"""
    return kernel.launch(body, (extent(shape, rest) * rows * columns,))
