"""Winograd convolution over the last two axes. Taps on an axis before them count as channels.

An image is cut into tiles, each tile is transformed into one row of every plane, each plane is
multiplied by its own weights, and the products are transformed back. Where there are tiles enough,
a task takes a few of them through all three stages without leaving its cache.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from recaffe.backends.cpu.codegen.builder import Builder, Value
from recaffe.backends.cpu.codegen.jit import Kernel
from recaffe.backends.cpu.kernels.contraction import share
from recaffe.backends.cpu.kernels.finish import Epilogue, finish_call
from recaffe.backends.cpu.kernels.launch import (
    Call,
    Launch,
    Machine,
    NewScratch,
    ceil_div,
    round_up,
)
from recaffe.backends.cpu.kernels.tile import (
    RUN_BYTES,
    UNFINISHED,
    Tile,
    multiply_call,
    panel_vectors,
    tile_of,
)
from recaffe.backends.cpu.kernels.transforms import Transform, spare_bytes, transform_kernel
from recaffe.graph.ops import Shape, Window
from recaffe.graph.views import View

# The planes of one task's tiles, and of a stretch of tiles that all threads work on.
_PRIVATE_BYTES = 640 << 10
_SHARED_BYTES = 6 << 20


class Planes(NamedTuple):
    """Where a tile's vector lies, in bytes: so many vectors are adjacent in each panel."""

    plane: int
    tile: int
    line: int = 0
    panel: int = 0


def apart(size: int) -> int:
    """An odd number of cache lines, so that places this far apart fall in different sets."""
    return round_up(size, 128) + 64


def _volume(shape: Shape, filler: int) -> Shape:
    return (filler,) * (3 - len(shape)) + shape


def _transform(transform: Transform, listed: str | None, **steps: int) -> Call:
    defaults = {"source_step": 0, "source_ahead": 0, "line_bytes": 0, "panel_bytes": 0}
    return Call(Kernel(transform_kernel, (transform, listed)), defaults | steps)


class _Tiling:
    """The tiles of an output, numbered along its rows."""

    def __init__(self, machine: Machine, window: Window, outputs: int, shape: Shape) -> None:
        self.machine, self.outputs, self.taps = machine, outputs, window.kernel[-1]
        self.layers, self.pad = _volume(window.kernel, 1)[0], _volume(window.pad, 0)
        self.size = _volume(shape[2:], 1)
        self.counts = (self.size[0], *(ceil_div(n, outputs) for n in self.size[1:]))
        self.tiles = shape[0] * math.prod(self.counts)
        self.planes = (outputs + self.taps - 1) ** 2

    def _arguments(self) -> dict[str, Any]:
        return {"outputs": self.outputs} | {f"count{a}": n for a, n in enumerate(self.counts)}

    def spare_bytes(self, channels: int) -> int:
        row_bytes = round_up(channels, self.machine.lanes) * 4
        return spare_bytes(self.machine.lanes) + self.planes * 8 + 64 + self.outputs**2 * row_bytes

    def spread(self, x: View, planes: Planes, is_gradient: bool = False) -> Call:
        """From the input's overlapping tiles, or the output gradient's own, to planes."""
        vectors = ceil_div(x.shape[1], self.machine.lanes)
        transform = Transform(
            "output" if is_gradient else "input", self.outputs, self.taps, is_gradient
        )
        steps = [step * x.item_size for step in _volume(x.strides[2:], 0)]
        vector_bytes = planes.panel or self.machine.lanes * 4
        arguments = self._arguments() | {
            "transform": _transform(
                transform,
                x.dtype,
                source_ahead=steps[2] * self.outputs,
                target_step=planes.plane,
                line_bytes=planes.line,
                panel_bytes=planes.panel,
            ),
            "x": x,
            "image_step": x.strides[0] * x.item_size,
            "vectors": vectors,
            "layers": 1 if is_gradient else self.layers,
            "layer_bytes": vectors * vector_bytes,
            "tile_bytes": planes.tile,
        }
        for axis, limit in enumerate(_volume(x.shape[2:], 1)):
            pad = 0 if is_gradient else self.pad[axis]
            arguments |= {f"limit{axis}": limit, f"pad{axis}": pad, f"step{axis}": steps[axis]}
        return Call(Kernel(spread_kernel, (len(transform.matrix()[0]),)), arguments)

    def collect(self, planes: Planes, epilogue: Epilogue) -> Call:
        """From planes to the output."""
        channels = epilogue.shape[1]
        row_bytes = round_up(channels, self.machine.lanes) * 4
        transform = Transform("output", self.outputs, self.taps)
        steps = {"source_step": planes.plane, "source_ahead": 128, "target_step": row_bytes}
        arguments = self._arguments() | {
            "transform": _transform(transform, None, **steps),
            "finish": finish_call(epilogue.by_pixel(), self.outputs),
            "channels": channels,
            "row_bytes": row_bytes,
            "tile_bytes": planes.tile,
            "height": self.size[1],
            "width": self.size[2],
        }
        return Call(Kernel(collect_kernel), arguments)

    def launch(self, call: Call, first: int, count: int, planes: View, channels: int) -> Launch:
        """One stage, over `count` tiles."""
        tasks = min(self.machine.tasks_for(count * self.planes * channels // 3), count)
        tile_bytes = call.arguments["tile_bytes"]
        arguments = {
            "stage": call,
            "first": first,
            "count": count,
            "tasks": tasks,
            "planes": planes,
        }
        stage = Call(Kernel(stage_kernel), arguments | {"tile_bytes": tile_bytes})
        return Launch(stage, tasks, self.name, self.spare_bytes(channels))

    @property
    def name(self) -> str:
        return f"Winograd F({self.outputs},{self.taps})"


def _place(k: Builder, tile: Value) -> tuple[Value, list[Value]]:
    """A tile's image, and the depth, row and column of its first output."""
    place: list[Value] = []
    for axis in (2, 1, 0):
        index = tile % k.argument(f"count{axis}")
        place.insert(0, index * k.argument("outputs") if axis else index)
        tile = tile // k.argument(f"count{axis}")
    return tile, place


def spread_kernel(k: Builder, side: int) -> None:
    first, last, planes, spare = k.parameters(4)
    table = spare + spare_bytes(k.lanes)
    zeros = table + round_up(side * side * 8, 64)
    with k.loop(0, k.argument("vectors")) as vector:
        k.store(k.floats(0), zeros, vector * (k.lanes * 4))
    with k.loop(first, last) as tile:
        image, place = _place(k, tile)
        z, y, x = (at - k.argument(f"pad{axis}") for axis, at in enumerate(place))
        with k.loop(0, k.argument("layers")) as layer:
            start = (
                k.argument("x")
                + image * k.argument("image_step")
                + (z + layer) * k.argument("step0")
            )
            with k.loop(0, side) as row:
                has_row = (z + layer).within(k.argument("limit0")) & (y + row).within(
                    k.argument("limit1")
                )
                for column in range(side):
                    source = (
                        start + (y + row) * k.argument("step1") + (x + column) * k.argument("step2")
                    )
                    is_inside = has_row & (x + column).within(k.argument("limit2"))
                    k.set_word(table, row * side + column, k.select(is_inside, source, zeros))
            target = (
                planes
                + (tile - first) * k.argument("tile_bytes")
                + layer * k.argument("layer_bytes")
            )
            k.call(k.argument("transform"), table, target, k.argument("vectors"), spare)


def collect_kernel(k: Builder) -> None:
    first, last, planes, spare = k.parameters(4)
    pixels, row_bytes, side = (
        spare + spare_bytes(k.lanes),
        k.argument("row_bytes"),
        k.argument("outputs"),
    )
    with k.loop(first, last) as tile:
        source = planes + (tile - first) * k.argument("tile_bytes")
        k.call(k.argument("transform"), source, pixels, row_bytes // (k.lanes * 4), spare)
        image, (z, y, x) = _place(k, tile)
        top = (image * k.argument("count0") + z) * k.argument("height") + y
        with k.loop(0, k.min(k.argument("height") - y, side)) as row:
            where = (top + row) * k.argument("width") + x, k.min(k.argument("width") - x, side)
            line = pixels + row * side * row_bytes
            k.call(k.argument("finish"), line, row_bytes, *where, 0, k.argument("channels"))


def stage_kernel(k: Builder) -> None:
    task, scratch = k.parameters(2)
    low, high = share(task, k.argument("tasks"), k.argument("count"))
    planes = k.argument("planes") + low * k.argument("tile_bytes")
    k.call(
        k.argument("stage"), k.argument("first") + low, k.argument("first") + high, planes, scratch
    )


def _products(
    multiply: Call, table: list[int], runs: list[int], batches: list[tuple[int, int, int]]
) -> dict[str, Any]:
    """For `_multiply_batch`. A batch is a plane of a group: its offsets in A, B and C."""
    return {
        "multiply": multiply,
        "table": table + table[-1:] * multiply.arguments["tile_rows"],
        "runs": runs,
        "run_count": len(runs) // 3,
        "batches": [offset for batch in batches for offset in batch],
        "batch_count": len(batches),
        **{name: multiply.arguments[name] for name in ("panels", "panel_bytes", "c_panel_step")},
    }


def _multiply_batch(
    k: Builder, batch: Value, operands: list[Value], rows: Value, first: Value, last: Value
) -> None:
    a, b, c = (at + k.word(k.argument("batches"), batch * 3 + i) for i, at in enumerate(operands))
    b, c = b + first * k.argument("panel_bytes"), c + first * k.argument("c_panel_step")
    runs = k.argument("runs"), k.argument("runs") + k.argument("run_count") * RUN_BYTES
    block = k.argument("table"), rows, a, b, c, first, last
    k.call(k.argument("multiply"), *block, *runs, k.argument("accumulate"), UNFINISHED, 0, 0)


def _products_launch(machine: Machine, arguments: dict[str, Any], name: str) -> Launch:
    batches, panels = arguments["batch_count"], arguments["panels"]
    work = arguments["rows"] * sum(arguments["runs"][2::3]) * 2
    tasks = min(machine.tasks_for(batches * panels * work), batches * panels)
    return Launch(Call(Kernel(products_kernel), arguments | {"tasks": tasks}), tasks, name)


def products_kernel(k: Builder) -> None:
    task, _ = k.parameters(2)
    panels = k.argument("panels")
    first, last = share(task, k.argument("tasks"), k.argument("batch_count") * panels)
    with k.loop(first // panels, (last + panels - 1) // panels) as batch:
        span = k.max(first - batch * panels, 0), k.min(last - batch * panels, panels)
        _multiply_batch(k, batch, [k.argument(name) for name in "abc"], k.argument("rows"), *span)


def fused_kernel(k: Builder) -> None:
    task, scratch = k.parameters(2)
    low, high = share(task, k.argument("tasks"), k.argument("row_tiles"))
    first, last = (
        low * k.argument("tile_rows"),
        k.min(high * k.argument("tile_rows"), k.argument("tiles")),
    )
    products, spare = scratch + k.argument("products_start"), scratch + k.argument("spare_start")
    k.call(k.argument("spread"), first, last, scratch, spare)
    with k.loop(0, k.argument("batch_count")) as batch:
        operands = [scratch, k.argument("b"), products]
        _multiply_batch(k, batch, operands, last - first, k.integer(0), k.argument("panels"))
    k.call(k.argument("collect"), first, last, products, spare)


def weights_shape(panels: Shape, kernel: Shape, outputs: int) -> Shape:
    """(planes, elements), from the shape of the plain panels."""
    size = math.prod(panels) // kernel[-1] ** 2
    return (outputs + kernel[-1] - 1) ** 2, apart(size * 4) // 4


def weights_launch(
    machine: Machine, panels: View, target: View, transform: Transform, flipped: bool
) -> Launch:
    """Each plane is laid out as `panels` would be with one tap for each layer."""
    groups, count, taps, channels, width = panels.shape
    square, tap_bytes = transform.taps**2, channels * width * 4
    layers = taps // square
    sources = [
        (panel * taps + (taps - 1 - layer * square if flipped else layer * square)) * tap_bytes
        for panel in range(groups * count)
        for layer in range(layers)
    ]
    steps = {
        "source_step": -tap_bytes if flipped else tap_bytes,
        "target_step": target.strides[0] * 4,
    }
    pieces = [(source, number * tap_bytes) for number, source in enumerate(sources)]
    call = _transform(transform, None, source_ahead=256, **steps)
    return _pieces_launch(machine, call, panels, target, pieces, tap_bytes)


def _pieces_launch(
    machine: Machine,
    call: Call,
    source: View,
    target: View,
    pieces: list[tuple[int, int]],
    size: int,
) -> Launch:
    """Transform `size` bytes of squares at each pair of offsets."""
    vectors = size // (machine.lanes * 4)
    cuts = min(ceil_div(machine.tasks_for(len(pieces) * vectors * 200), len(pieces)), vectors)
    offsets = [offset for piece in pieces for offset in piece]
    arguments = {"transform": call, "source": source, "target": target, "offsets": offsets}
    kernel = Call(Kernel(pieces_kernel), arguments | {"vectors": vectors, "cuts": cuts})
    return Launch(kernel, len(pieces) * cuts, "Winograd weights", spare_bytes(machine.lanes))


def pieces_kernel(k: Builder) -> None:
    task, scratch = k.parameters(2)
    first, last = share(task % k.argument("cuts"), k.argument("cuts"), k.argument("vectors"))
    places = [
        k.argument(name) + k.word(k.argument("offsets"), task // k.argument("cuts") * 2 + index)
        for index, name in enumerate(("source", "target"))
    ]
    k.call(
        k.argument("transform"), *(p + first * (k.lanes * 4) for p in places), last - first, scratch
    )


def convolution_launches(
    machine: Machine,
    window: Window,
    groups: int,
    outputs: int,
    tile: Tile,
    x: View,
    weights: View,
    epilogue: Epilogue,
    new_scratch: NewScratch,
) -> list[Launch]:
    """With groups, each must have whole vectors of channels."""
    tiling = _Tiling(machine, window, outputs, epilogue.shape)
    channels, columns = x.shape[1] // groups, epilogue.shape[1] // groups
    layer_bytes = round_up(x.shape[1], machine.lanes) * 4
    a_row, c_row = (
        apart(tiling.layers * layer_bytes),
        apart(round_up(groups * columns, machine.lanes) * 4),
    )
    panel_bytes = tiling.layers * channels * tile.line_bytes
    group_bytes = ceil_div(columns, tile.width) * panel_bytes
    tile_bytes, row_tiles = tiling.planes * (a_row + c_row), ceil_div(tiling.tiles, tile.rows)

    # The larger the weights, the further off they are, and the more rows each reading must serve.
    weight_bytes = weights.size * 4
    least = 2 if weight_bytes < 1 << 19 else 4 if weight_bytes < 12 << 20 else 10
    block = min(max(_PRIVATE_BYTES // (tile_bytes * tile.rows), least), 16)
    is_fused = row_tiles >= least * machine.threads * (1 if weight_bytes < 1 << 19 else 2)
    tasks = min(round_up(ceil_div(row_tiles, block), machine.threads), row_tiles)
    rows = (ceil_div(row_tiles, tasks) if is_fused else row_tiles) * tile.rows
    a, c = Planes(apart(rows * a_row), a_row), Planes(apart(rows * c_row), c_row)

    multiply = multiply_call(
        tile,
        "float32",
        row_counts=[tiling.tiles],
        columns=columns,
        a_step=4,
        panel_bytes=panel_bytes,
        c_steps=(c_row, c_row * tile.rows, tile.line_bytes),
    )
    runs = [
        n
        for z in range(tiling.layers)
        for n in (z * layer_bytes, z * channels * tile.line_bytes, channels)
    ]
    batches = [
        (
            p * a.plane + g * channels * 4,
            p * weights.strides[0] * 4 + g * group_bytes,
            p * c.plane + g * columns * 4,
        )
        for p in range(tiling.planes)
        for g in range(groups)
    ]
    arguments = _products(multiply, [row * a_row for row in range(rows)], runs, batches)
    arguments |= {"b": weights, "accumulate": 0}
    spread, collect = tiling.spread(x, a), tiling.collect(c, epilogue)
    a_bytes, c_bytes = tiling.planes * a.plane, tiling.planes * c.plane
    if is_fused:
        arguments |= {
            "spread": spread,
            "collect": collect,
            "tasks": tasks,
            "tiles": tiling.tiles,
            "row_tiles": row_tiles,
            "tile_rows": tile.rows,
            "products_start": a_bytes,
            "spare_start": a_bytes + c_bytes,
        }
        scratch_bytes = a_bytes + c_bytes + tiling.spare_bytes(groups * max(channels, columns))
        return [Launch(Call(Kernel(fused_kernel), arguments), tasks, tiling.name, scratch_bytes)]
    before, after = new_scratch((a_bytes,), "uint8"), new_scratch((c_bytes,), "uint8")
    arguments |= {"a": before, "c": after, "rows": tiling.tiles}
    return [
        tiling.launch(spread, 0, tiling.tiles, before, groups * channels),
        _products_launch(machine, arguments, tiling.name),
        tiling.launch(collect, 0, tiling.tiles, after, groups * columns),
    ]


def weight_gradient_launches(
    machine: Machine,
    window: Window,
    groups: int,
    outputs: int,
    x: View,
    y: View,
    result: View,
    new_scratch: NewScratch,
) -> list[Launch]:
    """`result` is (groups, taps, channels, columns), with the columns rounded up to vectors."""
    tiling, lanes = _Tiling(machine, window, outputs, y.shape), machine.lanes
    channels, columns = result.shape[2:]
    # Every group must start on a panel.
    vectors = panel_vectors(machine.target, columns)
    while groups > 1 and columns % (vectors * lanes):
        vectors -= 1
    tile = tile_of(machine.target, vectors)
    layer_strips, panels = ceil_div(x.shape[1], lanes), ceil_div(columns, tile.width)
    strips, rows = tiling.layers * layer_strips, tiling.layers * channels
    tile_bytes = tiling.planes * (strips * lanes * 4 + groups * panels * tile.line_bytes)
    # Each stretch reads and writes all the sums, so large sums want long stretches.
    most = min(max(_SHARED_BYTES // tile_bytes, min(rows, columns) // 2, 64), 512)
    stretch = ceil_div(tiling.tiles, ceil_div(tiling.tiles, most))
    strip_bytes, panel_bytes = apart(stretch * lanes * 4), apart(stretch * tile.line_bytes)
    a = Planes(apart(strips * strip_bytes), lanes * 4, lanes * 4, strip_bytes)
    b = Planes(apart(groups * panels * panel_bytes), tile.line_bytes, tile.line_bytes, panel_bytes)
    group_bytes = rows * columns * 4
    c_plane = apart(groups * group_bytes)
    left, right, sums = (
        new_scratch((tiling.planes * n,), "uint8") for n in (a.plane, b.plane, c_plane)
    )

    multiply = multiply_call(
        tile,
        "float32",
        row_counts=[rows],
        columns=columns,
        a_step=lanes * 4,
        panel_bytes=panel_bytes,
        c_steps=(columns * 4, columns * 4 * tile.rows, tile.line_bytes),
        rows_outer=True,
        a_ahead_step=lanes * 4,
    )
    table = [
        (z * layer_strips + channel // lanes) * strip_bytes + channel % lanes * 4
        for z in range(tiling.layers)
        for channel in range(channels)
    ]
    batches = [
        (
            p * a.plane + g * channels // lanes * strip_bytes,
            p * b.plane + g * panels * panel_bytes,
            p * c_plane + g * group_bytes,
        )
        for p in range(tiling.planes)
        for g in range(groups)
    ]
    arguments = _products(multiply, table, [0] * 3, batches)
    arguments |= {"a": left, "b": right, "c": sums, "rows": rows}
    spreads = tiling.spread(x, a), tiling.spread(y, b, is_gradient=True)
    launches = []
    for first in range(0, tiling.tiles, stretch):
        count = min(stretch, tiling.tiles - first)
        launches += [
            tiling.launch(spreads[0], first, count, left, x.shape[1] * tiling.layers),
            tiling.launch(spreads[1], first, count, right, y.shape[1]),
            _products_launch(machine, arguments | {"runs": [0, 0, count], "accumulate": first}, ""),
        ]

    tap_bytes, square = channels * columns * 4, tiling.taps**2
    steps = {"source_step": c_plane, "source_ahead": 256, "target_step": tap_bytes}
    back = _transform(Transform("weights", outputs, tiling.taps, True), None, **steps)
    pieces = [(n * tap_bytes, n * square * tap_bytes) for n in range(groups * tiling.layers)]
    last = _pieces_launch(machine, back, sums, result, pieces, tap_bytes)
    return [*launches, last._replace(name=tiling.name)]
