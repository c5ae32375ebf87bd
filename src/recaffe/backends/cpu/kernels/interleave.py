"""A channel shuffle: a few runs of channels are dealt, in turn, into each pixel of the output."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.launch import Call, Launch, Machine
from recaffe.codegen.access import ELEMENTS, Access
from recaffe.codegen.builder import Builder, Value
from recaffe.codegen.jit import Kernel
from recaffe.graph.views import View, channels_last, merge_axes

MOST_PARTS = 8


def interleave_launch(machine: Machine, parts: Sequence[View], output: View) -> Launch:
    """Deal the parts' channels in turn into one image.

    Channels are innermost, and each part has a vector of them at least.
    """
    views = [view.permute(channels_last(len(output.shape))) for view in (*parts, output)]
    loops = merge_axes(views[-1].shape[:-1], [view.strides for view in views])
    inner = parts[0].shape[1], (1,) * len(views)
    # A task takes whole pixels, as if each were one element.
    tiling = walk.tile(machine, loops, (1, inner[1]), output.shape[1] // 4)
    kernel = Kernel(interleave_kernel, (len(parts), output.dtype))
    call = Call(kernel, walk.walk_arguments(views, loops, inner, tiling))
    return Launch(call, tiling.tasks, "shuffle")


def interleave_kernel(k: Builder, count: int, dtype: str) -> None:
    task, _ = k.parameters(2)
    first_row, last_row, _, _ = walk.task_tile(k, task)
    size, length = Access(dtype).size, k.argument("length")
    starts, _ = walk.operand_steps(k, [Access(dtype)] * (count + 1))
    with (
        walk.rows(k, k.argument("loops"), first_row, last_row, starts) as (*sources, target),
        k.loop(0, length, k.lanes) as channel,
    ):
        at = k.min(channel, length - k.lanes) * size
        parts = [k.load(k.vector(ELEMENTS[dtype]), source, at) for source in sources]
        for number in range(count):
            k.store(_dealt(k, parts, number), target + at * count, number * k.lanes * size)


def _dealt(k: Builder, parts: Sequence[Value], number: int) -> Value:
    """Vector `number` of the parts' lanes taken in turn."""
    places = [divmod(number * k.lanes + lane, len(parts)) for lane in range(k.lanes)]
    result, order = parts[0], [lane for lane, _ in places]
    for index, part in enumerate(parts[1:], 1):
        taken = zip(order, places, strict=True)
        lanes = [k.lanes + lane if owner == index else kept for kept, (lane, owner) in taken]
        result, order = k.shuffle(result, part, lanes), list(range(k.lanes))
    return result
