"""Pooling and its gradients. Each thread gathers one result, so nothing is added twice."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.backends.gpu.kernel import Kernel, Launch, Target, ceil_div
from recaffe.backends.gpu.walk import Epilogue, Walk, is_contiguous, widest
from recaffe.graph import ops
from recaffe.graph.views import View

Pooling = ops.MaxPool | ops.SumPool | ops.MaxPoolGradient | ops.SumPoolGradient

# Larger windows tend to follow the input's size, so they are arguments.
_LARGEST_UNROLLED = 3


def pool_launch(
    target: Target, op: Pooling, inputs: Sequence[View], epilogue: Epilogue, taps: Sequence[View]
) -> Launch:
    """The kernel of a pooling or its gradient. `taps` is MaxPool's second output, if it has one."""
    output, window = epilogue.outputs[0], op.window
    shape, rank = output.shape, len(window.kernel)
    is_gradient = isinstance(op, ops.MaxPoolGradient | ops.SumPoolGradient)
    views = [*inputs, *epilogue.operands, *epilogue.outputs, *taps]
    kernel = Kernel(target, type(op).__name__, views)
    order = [axis for axis in output.order if shape[axis] > 1]
    width = widest([output], shape, [1]) if order[-1:] == [1] else 1
    while width > 1 and not all(is_contiguous(x, x.shape, [1], width) for x in inputs):
        width = 4 if width == 8 else 1
    walk = Walk(kernel, shape, {"i": order}, width)

    is_small = max(*window.kernel, *window.stride) <= _LARGEST_UNROLLED
    lines, loops, inside, number = [], [], [], "0"
    for axis, (size, stride, pad, dilation) in enumerate(zip(*window, strict=True)):
        reach = (size - 1) * dilation + 1
        k, s, r, count = (
            str(n) if is_small else kernel.index(n)
            for n in (size, stride, reach, ceil_div(reach, stride) if is_gradient else size)
        )
        here, j = walk.coordinate(axis + 2), f"j{axis}"
        limit = kernel.index(inputs[0].shape[axis + 2])
        quotient = f"{{}} / {s}" if is_small or not is_gradient else kernel.divisor(stride)
        first = "0"
        if is_gradient and not is_small:
            # A large window may reach a pixel from far more places than the output has.
            last = f"(index_t)({quotient.format(f'c{axis}')})"
            first = f"({last} < {limit} ? 0 : {last} - {limit} + 1)"
            count = f"{count} && {j} <= {last}"
        loop = f"{'UNROLL ' * is_small}for (index_t {j} = {first}; {j} < {count}; {j}++) {{"
        if is_gradient:
            lines.append(f"const index_t c{axis} = {here} + {kernel.index(pad)};")
            loop += f" const index_t q{axis} = {quotient.format(f'c{axis}')} - {j};"
            loop += f" const index_t d{axis} = c{axis} - q{axis} * {s};"
            inside.append(f"d{axis} < {r} && d{axis} % {dilation} == 0")
            j = f"d{axis} / {dilation}"
        else:
            lines.append(f"const index_t c{axis} = {here} * {s} - {kernel.index(pad)};")
            loop += f" const index_t q{axis} = c{axis} + {j} * {dilation};"
        loops.append(loop)
        inside.append(f"q{axis} < {limit}")
        number = f"({number} * {k} + {j})"

    # Loading from a safe place, rather than not at all, lets all of a window's loads overlap.
    visit = [f"const bool inside = {' && '.join(inside)};"]
    for n, view in enumerate(inputs):
        plane = walk.offset((*view.broadcast_strides(rank + 2)[:2], *(0,) * rank))
        within = " + ".join(f"q{a} * {kernel.index(s)}" for a, s in enumerate(view.strides[2:]))
        address = f"{kernel.pointer(view)} + ({plane} + (inside ? {within} : 0))"
        visit.append(f"float seen{n}[{width}]; load{width}_{view.dtype}({address}, seen{n});")
    start, take = "value[l] = 0.0f;", "if (inside) value[l] += seen0[l];"
    if isinstance(op, ops.MaxPool):
        start = f"value[l] = -3.402823466e38f; tap[l] = {kernel.number(math.prod(window.kernel))};"
        take = f"if (inside && seen0[l] > value[l]) {{ value[l] = seen0[l]; tap[l] = {number}; }}"
        if not taps:
            take = "if (inside) value[l] = fmax(value[l], seen0[l]);"
    elif isinstance(op, ops.MaxPoolGradient):
        take = f"if (inside && seen1[l] == (float){number}) value[l] += seen0[l];"
    lines += [f"float value[{width}], tap[{width}];", walk.lanewise(start), *loops, *visit]
    lines += [walk.lanewise(take), "}" * rank, walk.apply_epilogue(epilogue)]
    lines += [walk.store(view, "tap") for view in taps]
    return kernel.launch_over("\n".join(lines), output.size, width)
