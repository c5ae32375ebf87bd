"""The weight gradient of a Winograd convolution.

The input and the output's gradient both go to planes, a stretch of tiles at a time. Each plane's
product is summed over all tiles, and the sums go back through the weights' transform. Where the
sums are small, every thread has its own, and no plane passes from one core to another.
"""

from __future__ import annotations

import itertools

from recaffe.backends.cpu.kernels.contraction import share
from recaffe.backends.cpu.kernels.launch import (
    Call,
    Launch,
    Machine,
    NewScratch,
    apart,
    ceil_div,
)
from recaffe.backends.cpu.kernels.reduction import sum_launches
from recaffe.backends.cpu.kernels.tile import (
    RUN_BYTES,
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
from recaffe.codegen.builder import Builder
from recaffe.codegen.jit import Kernel
from recaffe.graph.ops import Window
from recaffe.graph.views import View

# The planes of a stretch of tiles, when all threads share them.
_SHARED_BYTES = 6 << 20
_PRIVATE_SUM_BYTES = 9 << 19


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
    """A weight gradient by Winograd's method.

    `result` is (groups, channels, taps, columns), with the columns rounded up to vectors.
    """
    tiling, lanes = Tiling(machine, window, outputs, y.shape), machine.lanes
    _, channels, taps, columns = result.shape
    # Every group must start on a panel.
    vectors = machine.multiplier().best_tile(columns).vectors
    while groups > 1 and columns % (vectors * lanes):
        vectors -= 1
    tile = machine.multiplier().tile(vectors)
    layer_strips, panels = ceil_div(x.shape[1], lanes), ceil_div(columns, tile.width)
    strips, rows = tiling.layers * layer_strips, tiling.layers * channels
    tile_bytes = tiling.planes * (strips * lanes * 4 + groups * panels * tile.line_bytes)
    group_bytes = rows * columns * 4
    c_plane = apart(groups * group_bytes)
    # Each stretch reads and writes all the sums, so large sums want long stretches.
    is_private = (
        tiling.planes * c_plane <= _PRIVATE_SUM_BYTES and tiling.tiles >= 32 * machine.threads
    )
    tasks = machine.threads if is_private else 1
    budget = private_bytes(machine) if is_private else _SHARED_BYTES
    most = min(max(budget // tile_bytes, min(rows, columns) // 2, 32 if is_private else 64), 512)
    own = ceil_div(tiling.tiles, tasks)
    stretch = ceil_div(own, ceil_div(own, most))
    strip_bytes, panel_bytes = apart(stretch * lanes * 4), apart(stretch * tile.line_bytes)
    a = Planes(apart(strips * strip_bytes), lanes * 4, lanes * 4, strip_bytes)
    b = Planes(apart(groups * panels * panel_bytes), tile.line_bytes, tile.line_bytes, panel_bytes)
    sums = new_scratch((tiling.planes * c_plane // 4,))

    multiply = multiply_call(
        tile,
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
    arguments = product_arguments(multiply, table, [0] * 3, batches)
    spreads = tiling.spread(x, a), tiling.spread(y, b, is_gradient=True)
    a_bytes, b_bytes = tiling.planes * a.plane, tiling.planes * b.plane
    launches = []
    if is_private:
        parts = new_scratch((tasks, sums.size))
        arguments |= {
            "spread_input": spreads[0],
            "spread_gradient": spreads[1],
            "c": parts,
            "part_bytes": sums.size * 4,
            "rows": rows,
            "tiles": tiling.tiles,
            "tasks": tasks,
            "stretch": stretch,
            "b_start": a_bytes,
            "spare_start": a_bytes + b_bytes,
        }
        scratch_bytes = a_bytes + b_bytes + tiling.spare_bytes(max(x.shape[1], y.shape[1]))
        launches.append(
            Launch(Call(Kernel(private_sums_kernel), arguments), tasks, "", scratch_bytes)
        )
        launches += sum_launches(machine, parts, sums, new_scratch)
    else:
        left, right = new_scratch((a_bytes,), "uint8"), new_scratch((b_bytes,), "uint8")
        arguments |= {"a": left, "b": right, "c": sums, "rows": rows}
        for first in range(0, tiling.tiles, stretch):
            count = min(stretch, tiling.tiles - first)
            launches += [
                tiling.launch(spreads[0], first, count, left, x.shape[1] * tiling.layers),
                tiling.launch(spreads[1], first, count, right, y.shape[1]),
                products_launch(
                    machine, arguments | {"runs": [0, 0, count], "accumulate": first}, ""
                ),
            ]

    tap_bytes, square = columns * 4, tiling.taps**2
    steps = {"source_step": c_plane, "source_ahead": 256, "target_step": tap_bytes}
    back = transform_call(Transform("weights", outputs, tiling.taps, True), None, **steps)
    places = itertools.product(range(groups), range(tiling.layers), range(channels))
    pieces = [
        (number * tap_bytes, ((group * channels + channel) * taps + layer * square) * tap_bytes)
        for number, (group, layer, channel) in enumerate(places)
    ]
    last = pieces_launch(machine, back, sums, result, pieces, tap_bytes)
    return [*launches, last._replace(name=tiling.name)]


def private_sums_kernel(k: Builder) -> None:
    task, scratch = k.parameters(2)
    first, last = share(task, k.argument("tasks"), k.argument("tiles"))
    right, spare = scratch + k.argument("b_start"), scratch + k.argument("spare_start")
    operands = [scratch, right, k.argument("c") + task * k.argument("part_bytes")]
    run = k.stack(RUN_BYTES)
    with k.loop(first, last, k.argument("stretch")) as start:
        stop = k.min(start + k.argument("stretch"), last)
        k.call(k.argument("spread_input"), start, stop, scratch, spare, task)
        k.call(k.argument("spread_gradient"), start, stop, right, spare, task)
        for index, number in enumerate((k.integer(0), k.integer(0), stop - start)):
            k.set_word(run, index, number)
        with k.loop(0, k.argument("batch_count")) as batch:
            panels = k.integer(0), k.argument("panels")
            multiply_batch(k, batch, operands, k.argument("rows"), *panels, run, start - first)
