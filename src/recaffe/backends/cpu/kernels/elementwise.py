"""Maps, and random numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.launch import Call, Launch, Machine
from recaffe.backends.cpu.kernels.scalars import evaluate, read_parameters
from recaffe.codegen.access import Access, lane_offsets, read, write
from recaffe.codegen.builder import Builder, Value
from recaffe.codegen.jit import Kernel
from recaffe.graph.ops import HASH_FACTORS
from recaffe.graph.scalar import COSTLY, Expression
from recaffe.graph.views import View, dense_strides


@functools.lru_cache(4096)
def lifted(expression: Expression) -> tuple[Expression, dict[str, float]]:
    """The expression without its constants, and those as arguments, which are never NaN."""
    general, values = expression.lift_constants()
    if any(map(math.isnan, values)):
        return expression, {}
    return general, {f"parameter{index}": float(value) for index, value in enumerate(values)}


def cycles_a_vector(expression: Expression, kinds: Sequence[Access]) -> int:
    costly = sum(instruction.name in COSTLY for instruction in expression.instructions)
    return 20 * costly + sum(24 if kind.mode == "strided" else 4 for kind in kinds)


def map_launch(
    machine: Machine, expression: Expression, inputs: Sequence[View], outputs: Sequence[View]
) -> Launch:
    views, shape = [*inputs, *outputs], outputs[0].shape
    strides = [view.broadcast_strides(len(shape)) for view in views]
    loops, inner = walk.loops_over(shape, strides, len(inputs))
    kinds = walk.accesses(views, inner)
    general, parameters = lifted(expression)
    tiling = walk.tile(machine, loops, inner, cycles_a_vector(general, kinds))
    arguments = walk.walk_arguments(views, loops, inner, tiling) | parameters
    name = "strided map" if any(kind.mode == "strided" for kind in kinds) else "map"
    return Launch(Call(Kernel(map_kernel, (general, kinds)), arguments), tiling.tasks, name)


def map_kernel(k: Builder, expression: Expression, kinds: tuple[Access, ...]) -> None:
    task, _ = k.parameters(2)
    count = len(kinds) - len(expression.results)
    first_row, last_row, first, last = walk.task_tile(k, task)
    starts, steps = walk.operand_steps(k, kinds)
    parameters = read_parameters(k, expression)

    with walk.rows(k, k.argument("loops"), first_row, last_row, starts) as addresses:
        places = list(zip(kinds, addresses, steps, strict=True))

        def body(at: Value, mask: Value | None) -> None:
            operands = [
                read(k, kind, a + at * step, step, mask) for kind, a, step in places[:count]
            ]
            results = evaluate(k, expression, operands, parameters)
            for value, (kind, address, step) in zip(results, places[count:], strict=True):
                write(k, kind, value, address + at * step, step, mask)

        walk.vectors(k, first, last, body)


def random_launch(machine: Machine, key: View, salt: int, output: View) -> Launch:
    # An operand of single bytes at address 0 counts the elements in Caffe's order.
    counter = output._replace(strides=dense_strides(output.shape), dtype="uint8")
    views = [counter, output]
    loops, inner = walk.loops_over(output.shape, [view.strides for view in views], 1)
    tiling = walk.tile(machine, loops, inner, 20)
    arguments = walk.walk_arguments(views, loops, inner, tiling)
    arguments |= {"operand0": 0, "key": key, "salt": salt}
    kernel = Kernel(random_kernel, (walk.accesses(views, inner)[1],))
    return Launch(Call(kernel, arguments), tiling.tasks, "random")


def random_kernel(k: Builder, kind: Access) -> None:
    task, _ = k.parameters(2)
    first_row, last_row, first, last = walk.task_tile(k, task)
    starts, steps = walk.operand_steps(k, [Access("uint8", "strided"), kind])
    keys = [k.load("i32", k.argument("key"), offset) for offset in (0, 4)]

    with walk.rows(k, k.argument("loops"), first_row, last_row, starts) as (number, address):

        def body(at: Value, mask: Value | None) -> None:
            bits = (k.splat(number + at * steps[0]) + lane_offsets(k, steps[0])).cast(
                "trunc", "i32"
            )
            for addend in (*keys, k.argument("salt").cast("trunc", "i32")):
                bits = bits + k.splat(addend)
                bits = (bits ^ (bits >> 16)) * HASH_FACTORS[0]
                bits = (bits ^ (bits >> 15)) * HASH_FACTORS[1]
                bits = bits ^ (bits >> 16)
            value = (bits >> 8).cast("sitofp", "float") * 2.0**-24
            write(k, kind, value, address + at * steps[1], steps[1], mask)

        walk.vectors(k, first, last, body)
