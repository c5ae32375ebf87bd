"""The stages of a Winograd convolution: tiles to planes, a product a plane, and back to tiles."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from recaffe.backends.cpu.kernels.contraction import share
from recaffe.backends.cpu.kernels.epilogue import Epilogue, epilogue_call
from recaffe.backends.cpu.kernels.launch import (
    Call,
    Launch,
    Machine,
    ceil_div,
    round_up,
)
from recaffe.backends.cpu.kernels.tile import (
    NO_EPILOGUE,
    RUN_BYTES,
)
from recaffe.backends.cpu.kernels.transforms import Transform, spare_bytes, transform_kernel
from recaffe.backends.cpu.kernels.winograd_zeros import zeros_kernel
from recaffe.codegen.builder import Builder, Operand, Value
from recaffe.codegen.jit import Kernel
from recaffe.graph.ops import Shape, Window
from recaffe.graph.views import View


class Planes(NamedTuple):
    """Where a tile's vector lies, in bytes: so many vectors are adjacent in each panel."""

    plane: int
    tile: int
    line: int = 0
    panel: int = 0


def private_bytes(machine: Machine) -> int:
    """The room for planes that are to stay in one core's cache."""
    return machine.cache_bytes * 5 // 8


def _volume(shape: Shape, filler: int) -> Shape:
    return (filler,) * (3 - len(shape)) + shape


def _image_arguments(x: View) -> dict[str, Any]:
    arguments = {"x": x, "image_step": x.strides[0] * x.item_size}
    axes = zip(_volume(x.shape[2:], 1), _volume(x.strides[2:], 0), strict=True)
    for axis, (limit, step) in enumerate(axes):
        arguments |= {f"limit{axis}": limit, f"step{axis}": step * x.item_size}
    return arguments


def transform_call(transform: Transform, listed: str | None, **steps: int) -> Call:
    defaults = {"source_step": 0, "source_ahead": 0, "line_bytes": 0, "panel_bytes": 0}
    return Call(Kernel(transform_kernel, (transform, listed)), defaults | steps)


class Tiling:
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
        vector_bytes = planes.panel or self.machine.lanes * 4
        arguments = self._arguments() | _image_arguments(x)
        arguments |= {
            "transform": transform_call(
                transform,
                x.dtype,
                source_ahead=arguments["step2"] * self.outputs,
                target_step=planes.plane,
                line_bytes=planes.line,
                panel_bytes=planes.panel,
            ),
            "vectors": vectors,
            "layers": 1 if is_gradient else self.layers,
            "layer_bytes": vectors * vector_bytes,
            "tile_bytes": planes.tile,
        }
        for axis, (pad, size) in enumerate(zip(self.pad, self.size, strict=True)):
            # Beyond the last pixel that an output needs, that pixel is repeated: a step down to
            # zero would bring its rounding into the tile. A gradient must be zero there.
            last = size + self.outputs if is_gradient else size + self.taps - 2 - pad
            arguments |= {f"pad{axis}": 0 if is_gradient else pad, f"last{axis}": last}
        return Call(Kernel(spread_kernel, (len(transform.matrix()[0]),)), arguments)

    def collect(self, planes: Planes, epilogue: Epilogue, x: View | None = None) -> Call:
        """From planes to the output. Given the input, windows of zeros give exactly zero."""
        channels = epilogue.shape[1]
        row_bytes = round_up(channels, self.machine.lanes) * 4
        transform = Transform("output", self.outputs, self.taps)
        steps = {"source_step": planes.plane, "source_ahead": 128, "target_step": row_bytes}
        arguments = self._arguments() | {
            "transform": transform_call(transform, None, **steps),
            "epilogue": epilogue_call(epilogue.by_pixel(), self.outputs),
            "channels": channels,
            "row_bytes": row_bytes,
            "tile_bytes": planes.tile,
            "height": self.size[1],
            "width": self.size[2],
        }
        if x is not None:
            window = {"taps": self.taps, "layers": self.layers, "outputs": self.outputs}
            zeros = _image_arguments(x) | window | {"channels": x.shape[1], "row_bytes": row_bytes}
            arguments["zeros"] = Call(Kernel(zeros_kernel, (x.dtype,)), zeros)
            arguments |= {f"pad{axis}": pad for axis, pad in enumerate(self.pad)}
        return Call(Kernel(collect_kernel, (x is not None,)), arguments)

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
    first, last, planes, spare, _ = k.parameters(5)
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
            columns = [k.min(x + column, k.argument("last2")) for column in range(side)]
            with k.loop(0, side) as row:
                line = k.min(y + row, k.argument("last1"))
                has_row = (z + layer).within(k.argument("limit0")) & line.within(
                    k.argument("limit1")
                )
                for column, at in enumerate(columns):
                    source = start + line * k.argument("step1") + at * k.argument("step2")
                    is_inside = has_row & at.within(k.argument("limit2"))
                    k.set_word(table, row * side + column, k.select(is_inside, source, zeros))
            target = (
                planes
                + (tile - first) * k.argument("tile_bytes")
                + layer * k.argument("layer_bytes")
            )
            k.call(k.argument("transform"), table, target, k.argument("vectors"), spare)


def collect_kernel(k: Builder, keeps_zeros: bool) -> None:
    first, last, planes, spare, task = k.parameters(5)
    pixels, row_bytes, side = (
        spare + spare_bytes(k.lanes),
        k.argument("row_bytes"),
        k.argument("outputs"),
    )
    with k.loop(first, last) as tile:
        source = planes + (tile - first) * k.argument("tile_bytes")
        k.call(k.argument("transform"), source, pixels, row_bytes // (k.lanes * 4), spare)
        image, (z, y, x) = _place(k, tile)
        if keeps_zeros:
            corner = (at - k.argument(f"pad{axis}") for axis, at in enumerate((z, y, x)))
            k.call(k.argument("zeros"), image, *corner, pixels)
        top = (image * k.argument("count0") + z) * k.argument("height") + y
        with k.loop(0, k.min(k.argument("height") - y, side)) as row:
            where = (top + row) * k.argument("width") + x, k.min(k.argument("width") - x, side)
            line = pixels + row * side * row_bytes
            k.call(k.argument("epilogue"), line, row_bytes, *where, 0, k.argument("channels"), task)


def stage_kernel(k: Builder) -> None:
    task, scratch = k.parameters(2)
    low, high = share(task, k.argument("tasks"), k.argument("count"))
    planes = k.argument("planes") + low * k.argument("tile_bytes")
    first = k.argument("first")
    k.call(k.argument("stage"), first + low, first + high, planes, scratch, task)


def product_arguments(
    multiply: Call, table: list[int], runs: list[int], batches: list[tuple[int, int, int]]
) -> dict[str, Any]:
    """The arguments of the planes' products.

    For `multiply_batch`. A batch is a plane of a group: its offsets in A, B and C.
    """
    return {
        "multiply": multiply,
        "table": table + table[-1:] * multiply.arguments["tile_rows"],
        "runs": runs,
        "run_count": len(runs) // 3,
        "batches": [offset for batch in batches for offset in batch],
        "batch_count": len(batches),
        **{name: multiply.arguments[name] for name in ("panels", "panel_bytes", "c_panel_step")},
    }


def multiply_batch(
    k: Builder,
    batch: Value,
    operands: list[Value],
    rows: Value,
    first: Value,
    last: Value,
    runs: Value,
    accumulate: Operand = 0,
) -> None:
    a, b, c = (at + k.word(k.argument("batches"), batch * 3 + i) for i, at in enumerate(operands))
    b, c = b + first * k.argument("panel_bytes"), c + first * k.argument("c_panel_step")
    runs_end = runs + k.argument("run_count") * RUN_BYTES
    block = k.argument("table"), rows, a, b, c, first, last
    k.call(k.argument("multiply"), *block, runs, runs_end, accumulate, NO_EPILOGUE, 0, 0, 0)


def products_launch(machine: Machine, arguments: dict[str, Any], name: str) -> Launch:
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
        multiply_batch(
            k,
            batch,
            [k.argument(name) for name in "abc"],
            k.argument("rows"),
            *span,
            k.argument("runs"),
            k.argument("accumulate"),
        )


def pieces_launch(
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
