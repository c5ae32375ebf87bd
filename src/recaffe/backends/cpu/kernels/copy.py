"""Maps whose operands lie in different orders. Squares of vectors are transposed in registers."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.elementwise import map_launch
from recaffe.backends.cpu.kernels.launch import Call, Launch, Machine, NewScratch, ceil_div
from recaffe.codegen.access import Access, first_lanes, read, transpose, write
from recaffe.codegen.builder import Builder
from recaffe.codegen.jit import Kernel
from recaffe.graph.scalar import COPY, ZERO, Expression
from recaffe.graph.views import View, dense_strides, merge_axes

# Below these, reading or writing lane by lane costs no more.
_LEAST_SIDE = 4
_LEAST_TO_REORDER = 4096
_MOST_STREAMS = 32


def zero_launch(machine: Machine, target: View) -> Launch:
    return map_launch(machine, ZERO, [], [target])


def copy_launch(machine: Machine, source: View, target: View) -> Launch:
    return _transposition(machine, source, target) or map_launch(machine, COPY, [source], [target])


def map_launches(
    machine: Machine,
    expression: Expression,
    inputs: Sequence[View],
    outputs: Sequence[View],
    new_scratch: NewScratch,
) -> list[Launch]:
    """Compute a map.

    Large operands in another order than the first output's are transposed on the way.
    """
    leader = outputs[0]
    if expression == COPY and inputs[0].shape == leader.shape:
        return [copy_launch(machine, inputs[0], leader)]
    before: list[Launch] = []
    after: list[Launch] = []

    def aligned(view: View, is_input: bool) -> View:
        if view.shape != leader.shape or view.strides == leader.strides or 0 in view.strides:
            return view
        if view.size < _LEAST_TO_REORDER or _sides(view, leader) is None:
            return view
        spare = new_scratch(view.shape, view.dtype)
        spare = spare._replace(strides=dense_strides(view.shape, leader.order))
        if is_input:
            before.append(copy_launch(machine, view, spare))
        else:
            after.append(copy_launch(machine, spare, view))
        return spare

    inputs, outputs = [aligned(v, True) for v in inputs], [aligned(v, False) for v in outputs]
    return [*before, map_launch(machine, expression, inputs, outputs), *after]


def _sides(source: View, target: View) -> tuple[list[walk.Loop], walk.Loop, walk.Loop] | None:
    """The other loops, and those along which the source and the target are dense."""
    loops = merge_axes(target.shape, [source.strides, target.strides], target.order)
    read_along = next((loop for loop in loops[:-1] if loop[1][0] == 1), None)
    if read_along is None or loops[-1][1][1] != 1 or min(read_along[0], loops[-1][0]) < _LEAST_SIDE:
        return None
    loops.remove(read_along)
    return loops[:-1], read_along, loops[-1]


def _transposition(machine: Machine, source: View, target: View) -> Launch | None:
    sides = _sides(source, target)
    if sides is None:
        return None
    loops, read_along, written_along = sides
    reads_are_long = read_along[0] > written_along[0]
    # The short side is the inner loop. Writes to many places at once are not prefetched.
    if (
        _MOST_STREAMS < read_along[0] <= written_along[0]
        and written_along[0] * 64 <= machine.cache_bytes // 4
    ):
        reads_are_long = True
    long, short = (read_along, written_along) if reads_are_long else (written_along, read_along)
    inner = long[0], (1, 1)
    tiling = walk.tile(machine, loops, inner, 100 * ceil_div(short[0], machine.lanes))
    arguments = walk.walk_arguments([source, target], loops, inner, tiling) | {
        "short": short[0],
        "source_step": written_along[1][0] * source.item_size,
        "target_step": read_along[1][1] * target.item_size,
    }
    kernel = Kernel(transpose_kernel, (source.dtype, target.dtype, reads_are_long))
    return Launch(Call(kernel, arguments), tiling.tasks, "transpose")


def transpose_kernel(k: Builder, source_type: str, target_type: str, reads_are_long: bool) -> None:
    task, _ = k.parameters(2)
    first_row, last_row, first, last = walk.task_tile(k, task)
    source, target = Access(source_type), Access(target_type)
    starts, _ = walk.operand_steps(k, [source, target])
    short = k.argument("short")
    with (
        walk.rows(k, k.argument("loops"), first_row, last_row, starts) as (origin, destination),
        k.loop(first, last, k.lanes) as i,
        k.loop(0, short, k.lanes) as j,
    ):
        sides = [(i, last - i), (j, short - j)][:: 1 if reads_are_long else -1]
        (across, height), (along, width) = sides
        corner = origin + across * source.size + along * k.argument("source_step")
        offsets = [k.min(width - 1, lane) * k.argument("source_step") for lane in range(k.lanes)]
        lines = transpose(k, [read(k, source, corner + offset) for offset in offsets])
        corner = destination + along * target.size + across * k.argument("target_step")
        # AVX-512's masks cost nothing, and half the code compiles in half the time.
        for whole in [False] if k.lanes == 16 else k.either(width >= k.lanes):
            mask = None if whole else first_lanes(k, width)
            for lane, line in enumerate(lines):
                with k.when(height > lane):
                    write(k, target, line, corner + k.argument("target_step") * lane, mask=mask)
