"""Ending a sum that several work-groups have shared."""

from __future__ import annotations

from recaffe.backends.gpu.kernel import Kernel, Launch, Target, ceil_div
from recaffe.backends.gpu.templates import epilogue_macros, template
from recaffe.backends.gpu.walk import Epilogue, Walk, widest
from recaffe.graph.ops import Shape
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import Order, View, dense_strides

_THREADS_PER_UNIT = 512
_LEAST_PARTS_A_THREAD = 4


def stacked_scratch(step: Step, splits: int, shape: Shape, order: Order) -> View:
    """Room for `splits` partial results, each lying in `order`."""
    shape = (splits, *shape)
    strides = dense_strides(shape, (0, *[axis + 1 for axis in order]))
    return step.new_scratch(shape)._replace(strides=strides)


def total_launch(target: Target, partials: View, epilogue: Epilogue) -> Launch:
    output, splits = epilogue.outputs[0], partials.shape[0]
    wanted = target.units * _THREADS_PER_UNIT
    is_wide = output.size >= wanted and splits < 32
    width = widest([output], output.shape, output.order) if is_wide else 1
    sharers = 1
    for more in (8, 32):
        if output.size * sharers < wanted and splits >= more * _LEAST_PARTS_A_THREAD:
            sharers = more

    kernel = Kernel(target, "total", [partials, *epilogue.operands, *epilogue.outputs])
    kernel.index(output.size, "count")
    kernel.index(splits, "splits")
    counters = {"split": [0], "i": [axis + 1 for axis in output.order]}
    macros = {
        "SHARERS": sharers,
        "LOAD": Walk(kernel, partials.shape, counters, width).load(partials, "part"),
        **epilogue_macros(Walk(kernel, output.shape, {"i": output.order}, width), epilogue),
    }
    groups = ceil_div(output.size * sharers, width * target.group_size)
    return kernel.launch(template("total"), (groups,), macros=macros)
