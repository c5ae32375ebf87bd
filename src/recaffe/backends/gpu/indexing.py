"""Gather, scatter-add and random numbers."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.backends.gpu.kernel import Kernel, Launch, Target, power_of_two
from recaffe.backends.gpu.maps import map_launch
from recaffe.backends.gpu.walk import Epilogue, Walk, extent, widest
from recaffe.graph import ops
from recaffe.graph.scalar import Expression, Instruction
from recaffe.graph.views import View, dense_strides

_ZERO = Expression((Instruction("const"),), (0,))
_THREADS_PER_UNIT = 1024


def gather_launch(
    target: Target, op: ops.Gather, inputs: Sequence[View], epilogue: Epilogue
) -> Launch:
    table, *indices = inputs
    walk = _over_outputs(target, "gather", inputs, epilogue)
    loads, offset, _ = _look_up(walk, table, op.axes, indices)
    fetch = f"load1_{table.dtype}({walk.kernel.pointer(table)} + {offset}, value + l);"
    stores = walk.apply_epilogue(epilogue)
    body = f"{loads}\nfloat value[{walk.width}];\n{walk.lanewise(fetch)}\n{stores}"
    return walk.kernel.launch_over(body, epilogue.outputs[0].size, walk.width)


def random_launch(target: Target, op: ops.Random, key: View, epilogue: Epilogue) -> Launch:
    walk = _over_outputs(target, "random", [key], epilogue)
    kernel, (first, second) = walk.kernel, ops.HASH_FACTORS
    keys = kernel.pointer(key)
    addends = [f"{keys}[0]", f"{keys}[{kernel.index(key.strides[0])}]", kernel.word(op.salt)]
    steps = [f"uint bits = (uint){walk.offset(dense_strides(walk.shape), lanewise=True)};"]
    for addend in addends:
        steps.append(f"bits += (uint){addend}; bits = (bits ^ bits >> 16) * {first}u;")
        steps.append(f"bits = (bits ^ bits >> 15) * {second}u; bits ^= bits >> 16;")
    steps.append("value[l] = (float)(bits >> 8) * (1.0f / 16777216.0f);")
    stores = walk.apply_epilogue(epilogue)
    body = f"float value[{walk.width}];\n{walk.lanewise(' '.join(steps))}\n{stores}"
    return kernel.launch_over(body, epilogue.outputs[0].size, walk.width)


def scatter_launches(
    target: Target, op: ops.ScatterAdd, inputs: Sequence[View], table: View
) -> list[Launch]:
    """The launches of a ScatterAdd, which use no atomics.

    Every element of `table` has one owner, which meets its terms in order. A line is a place on the
    axes that values and table share. Its terms go nowhere else, and its threads each scan them all,
    adding those whose destination they own.
    """
    values, *indices = inputs
    launches = [map_launch(target, _ZERO, [], [table])]
    if not values.size:
        return launches
    shape = values.shape
    shared = [a for a in values.order if a not in op.axes and table.shape[a] > 1]
    scanned = [a for a in values.order if a not in shared]
    lines = extent(shape, shared)
    wanted = min(target.units * _THREADS_PER_UNIT / lines, extent(table.shape, op.axes))
    owners = power_of_two(wanted)

    kernel = Kernel(target, "scatter", [*inputs, table], lines * owners)
    walk = Walk(kernel, shape, {"line": shared, "term": scanned})
    loads, offset, destination = _look_up(walk, table, op.axes, indices)
    body = f"""
const index_t owner = {kernel.divisor(lines).format("i")}, line = i - owner * {kernel.index(lines)};
for (index_t term = 0; term < {kernel.index(extent(shape, scanned))}; term++) {{
    const uint l = 0;
    {loads}
    if (({destination} & {kernel.index(owners - 1)}) != owner) continue;
    {walk.load(values, "value")}
    GLOBAL stored_{table.dtype}* total = {kernel.pointer(table)} + {offset};
    *total = to_{table.dtype}(from_{table.dtype}(*total) + value[0]);
}}"""
    return [*launches, kernel.launch_over(body, lines * owners)]


def _over_outputs(target: Target, label: str, inputs: Sequence[View], epilogue: Epilogue) -> Walk:
    output, views = epilogue.outputs[0], [*epilogue.operands, *epilogue.outputs]
    kernel = Kernel(target, label, [*inputs, *views])
    return Walk(
        kernel, output.shape, {"i": output.order}, widest(views, output.shape, output.order)
    )


def _look_up(
    walk: Walk, table: View, axes: Sequence[int], indices: Sequence[View]
) -> tuple[str, str, str]:
    """Loads of the indices, then lane `l`'s offset in `table` and its number along `axes`."""
    kernel = walk.kernel
    strides = table.broadcast_strides(len(walk.shape))
    others = tuple([0 if axis in axes else stride for axis, stride in enumerate(strides)])
    loads, offset, number = [], walk.offset(others, lanewise=True), "0"
    for n, (axis, index) in enumerate(zip(axes, indices, strict=True)):
        loads.append(walk.load(index, f"index{n}"))
        size = kernel.index(table.shape[axis])
        # A size may round upwards as a float, so the integer is limited too.
        place = f"min((index_t)limit(index{n}[l], 0.0f, (float){size}), (index_t)({size} - 1))"
        offset += f" + {place} * {kernel.index(strides[axis])}"
        number = f"({number} * {size} + {place})"
    return "\n".join(loads), f"({offset})", number
