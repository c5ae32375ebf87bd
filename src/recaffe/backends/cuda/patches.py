"""The kernels of Unfold and Fold, which turn a convolution into a matrix product."""

from __future__ import annotations

import math

from recaffe.backends.cuda.own_ops import Fold, Unfold
from recaffe.backends.gpu.kernel import Kernel, Launch, Target
from recaffe.backends.gpu.walk import Epilogue, Walk, is_contiguous, widest
from recaffe.graph.views import View, channels_last


def unfold_launch(target: Target, op: Unfold, source: View, epilogue: Epilogue) -> Launch:
    output, window = epilogue.outputs[0], op.window
    channels, columns = source.shape[1] // op.groups, output.shape[1] // op.groups
    kernel = Kernel(target, "unfold", [source, *epilogue.operands, *epilogue.outputs])
    width = widest([output], output.shape, [1])
    walk = Walk(kernel, output.shape, {"i": channels_last(len(output.shape))}, width)
    # A run is as many of a thread's lanes as one load can fill.
    runs = [n for n in (width, 4) if not (width % n or channels % n or columns % n)]
    run = next((n for n in runs if is_contiguous(source, source.shape, [1], n)), 1)

    corners, places = [], []
    inside, offset = [f"tap < {math.prod(window.kernel)}"], f"c * {kernel.index(source.strides[1])}"
    for axis, (size, stride, pad, dilation) in enumerate(zip(*window, strict=True)):
        corners.append(f"const index_t c{axis} = {walk.coordinate(axis + 2)} * {stride} - {pad};")
        along = f"tap / {math.prod(window.kernel[axis + 1 :])} % {size}"
        places.append(f"const index_t q{axis} = c{axis} + {along} * {dilation};")
        inside.append(f"q{axis} < {kernel.index(source.shape[axis + 2])}")
        offset += f" + q{axis} * {kernel.index(source.strides[axis + 2])}"
    body = f"""
{" ".join(corners)}
const index_t sample = {walk.coordinate(0)} * {kernel.index(source.strides[0])};
const uint first = {walk.coordinate(1)};
float value[{width}];
EACH(r, {width // run}) {{
    const uint column = first + r * {run}, tap = column % {columns} / {channels};
    const uint c = column / {columns} * {channels} + column % {columns} % {channels};
    {" ".join(places)}
    const bool inside = {" && ".join(inside)};
    float seen[{run}];
    load{run}_{source.dtype}({kernel.pointer(source)} + (inside ? sample + {offset} : 0), seen);
    EACH(l, {run}) value[r * {run} + l] = inside ? seen[l] : 0.0f;
}}
{walk.apply_epilogue(epilogue)}"""
    return kernel.launch_over(body, output.size, width)


def fold_launch(target: Target, op: Fold, source: View, epilogue: Epilogue) -> Launch:
    """The kernel of Fold, Caffe's col2im.

    Each thread gathers its own sum, so the order of additions is fixed.
    """
    output, window = epilogue.outputs[0], op.window
    channels, columns = output.shape[1] // op.groups, source.shape[1] // op.groups
    kernel = Kernel(target, "fold", [source, *epilogue.operands, *epilogue.outputs])
    widths = [n for n in (8, 4) if n * source.item_size <= 16 and not (channels % n or columns % n)]
    width = next((n for n in widths if is_contiguous(source, source.shape, [1], n)), 1)
    walk = Walk(kernel, output.shape, {"i": channels_last(len(output.shape))}, width)

    lines, loops, inside, tap, offset = [], [], [], "0", ""
    for axis, (size, stride, pad, dilation) in enumerate(zip(*window, strict=True)):
        reach = (size - 1) * dilation + 1
        lines.append(f"const index_t c{axis} = {walk.coordinate(axis + 2)} + {pad};")
        loops.append(
            f"for (uint j{axis} = 0; j{axis} < {-(-reach // stride)}; j{axis}++) {{"
            f" const index_t q{axis} = c{axis} / {stride} - j{axis};"
            f" const uint d{axis} = c{axis} % {stride} + j{axis} * {stride};"
        )
        inside.append(f"d{axis} < {reach} && d{axis} % {dilation} == 0")
        inside.append(f"q{axis} < {kernel.index(source.shape[axis + 2])}")
        tap = f"({tap} * {size} + d{axis} / {dilation})"
        offset += f" + q{axis} * {kernel.index(source.strides[axis + 2])}"
    offset = f"sample + (first + {tap} * {channels}) * {kernel.index(source.strides[1])}{offset}"
    body = f"""
{" ".join(lines)}
const index_t sample = {walk.coordinate(0)} * {kernel.index(source.strides[0])};
const uint c = {walk.coordinate(1)}, first = c / {channels} * {columns} + c % {channels};
float value[{width}] = {{0}};
{" ".join(loops)}
    const bool inside = {" && ".join(inside)};
    float seen[{width}];
    load{width}_{source.dtype}({kernel.pointer(source)} + (inside ? {offset} : 0), seen);
    {walk.lanewise("if (inside) value[l] += seen[l];")}
{"}" * len(loops)}
{walk.apply_epilogue(epilogue)}"""
    return kernel.launch_over(body, output.size, width)
