"""Winograd convolution over the last two axes. Taps on an axis before them count as channels.

An image is cut into tiles, each tile is transformed into one row of every plane, each plane is
multiplied by its own weights, and the products are transformed back. Where there are tiles enough,
a task takes a few of them through all three stages without leaving its cache.
"""

from __future__ import annotations

import math

from recaffe.backends.cpu.instruction_sets.base import Tile
from recaffe.backends.cpu.kernels.contraction import share
from recaffe.backends.cpu.kernels.epilogue import Epilogue
from recaffe.backends.cpu.kernels.launch import (
    Call,
    Launch,
    Machine,
    NewScratch,
    apart,
    ceil_div,
    round_up,
)
from recaffe.backends.cpu.kernels.tile import (
    multiply_call,
)
from recaffe.backends.cpu.kernels.transforms import Transform
from recaffe.backends.cpu.kernels.winograd_stages import (
    Planes,
    Tiling,
    multiply_batch,
    pieces_launch,
    private_bytes,
    product_arguments,
    products_launch,
    transform_call,
)
from recaffe.backends.cpu.kernels.winograd_time import WinogradWork
from recaffe.codegen.builder import Builder
from recaffe.codegen.jit import Kernel
from recaffe.graph.ops import Shape, Window
from recaffe.graph.views import View


def fused_kernel(k: Builder) -> None:
    task, scratch = k.parameters(2)
    low, high = share(task, k.argument("tasks"), k.argument("row_tiles"))
    first, last = (
        low * k.argument("tile_rows"),
        k.min(high * k.argument("tile_rows"), k.argument("tiles")),
    )
    products, spare = scratch + k.argument("products_start"), scratch + k.argument("spare_start")
    k.call(k.argument("spread"), first, last, scratch, spare, task)
    with k.loop(0, k.argument("batch_count")) as batch:
        operands = [scratch, k.argument("b"), products]
        multiply_batch(
            k, batch, operands, last - first, k.integer(0), k.argument("panels"), k.argument("runs")
        )
    k.call(k.argument("collect"), first, last, products, spare, task)


def weights_shape(panels: Shape, kernel: Shape, outputs: int) -> Shape:
    """The shape of transformed weights, (planes, elements), from that of the plain panels."""
    size = math.prod(panels) // kernel[-1] ** 2
    return (outputs + kernel[-1] - 1) ** 2, apart(size * 4) // 4


def weights_launch(
    machine: Machine, panels: View, target: View, transform: Transform, flipped: bool
) -> Launch:
    """Transform panels of weights into planes.

    Each plane is laid out as `panels` would be with one tap for each layer.
    """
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
    call = transform_call(transform, None, source_ahead=256, **steps)
    return pieces_launch(machine, call, panels, target, pieces, tap_bytes)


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
    """Convolve by Winograd's method. With groups, each must have whole vectors of channels."""
    tiling = Tiling(machine, window, outputs, epilogue.shape)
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
    block = min(max(private_bytes(machine) // (tile_bytes * tile.rows), least), 16)
    # Fused, every thread reads all the weights. In stages, the planes pass between cores instead.
    own_tiles = row_tiles / machine.threads
    is_fused = own_tiles >= least or (
        own_tiles >= 1 and weight_bytes <= tiling.tiles * tile_bytes * 2
    )
    work = WinogradWork(groups, tiling.tiles, tiling.planes, tiling.layers * channels, columns)
    is_fused |= work.fused(machine) < work.staged(machine)
    tasks = min(round_up(ceil_div(row_tiles, block), machine.threads), row_tiles)
    rows = (ceil_div(row_tiles, tasks) if is_fused else row_tiles) * tile.rows
    a, c = Planes(apart(rows * a_row), a_row), Planes(apart(rows * c_row), c_row)

    multiply = multiply_call(
        tile,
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
    arguments = product_arguments(multiply, [row * a_row for row in range(rows)], runs, batches)
    arguments |= {"b": weights, "accumulate": 0}
    # Only a gradient can tell noise from zero, and weights that train are no input: each run
    # transforms them anew.
    has_relu = any(each.name == "relu" for each in epilogue.expression.instructions)
    keeps_zeros = has_relu and weights.memory.input is None
    spread, collect = tiling.spread(x, a), tiling.collect(c, epilogue, x if keeps_zeros else None)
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
        products_launch(machine, arguments, tiling.name),
        tiling.launch(collect, 0, tiling.tiles, after, groups * columns),
    ]
