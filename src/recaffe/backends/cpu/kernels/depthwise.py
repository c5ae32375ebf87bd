"""Two-dimensional convolution of groups that are one channel wide, or a few.

A block of output pixels stays in registers from its first tap to the end of its epilogue, so each
input is loaded once for all the taps that reach it. A group's channels meet by shuffling lanes.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from recaffe.backends.cpu.kernels import walk
from recaffe.backends.cpu.kernels.contraction import share
from recaffe.backends.cpu.kernels.elementwise import lifted
from recaffe.backends.cpu.kernels.epilogue import Epilogue
from recaffe.backends.cpu.kernels.launch import Call, Launch, Machine, ceil_div, round_up
from recaffe.backends.cpu.kernels.partial_sums import add_to_sums
from recaffe.backends.cpu.kernels.scalars import evaluate, read_parameters
from recaffe.codegen.access import Access, first_lanes, read, write
from recaffe.codegen.builder import Builder, Value, Variable
from recaffe.codegen.jit import Kernel
from recaffe.graph.ops import Shape, Window
from recaffe.graph.scalar import Expression
from recaffe.graph.views import View

# The pixels in a line of a block.
_WIDTHS = (7, 4)
# Bounds on the code: the weights that one output meets, in blocks of one line and of two.
_MOST_WEIGHTS, _MOST_WEIGHTS_IN_PAIRS = 49, 25


class _Block(NamedTuple):
    """What is baked into the kernel, besides its epilogue."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    group: int
    lines: int
    pixels: int
    # How many columns, at either end of those that a block reads, can lie outside the image.
    margin: int
    dtype: str
    # A block that would overhang moves back over its neighbour. Whether it must then leave that
    # one's outputs alone, because they are summed or may have replaced operands of the epilogue.
    writes_once: bool
    is_masked: bool
    sums: int

    def sources(self, axis: int) -> dict[int, list[tuple[int, int]]]:
        """For each input along an axis, the outputs that it reaches and by which taps."""
        found: dict[int, list[tuple[int, int]]] = {}
        counts = (self.lines, self.pixels)[axis], self.kernel[axis]
        for output, tap in itertools.product(*map(range, counts)):
            source = output * self.stride[axis] + tap * self.dilation[axis]
            found.setdefault(source, []).append((output, tap))
        return dict(sorted(found.items()))


def fits(window: Window, group: int, shape: Shape) -> bool:
    """Whether this kernel can compute an output of `shape`, in groups of so many channels."""
    is_small = math.prod(window.kernel) * group <= _MOST_WEIGHTS
    return len(shape) == 4 and shape[-1] >= min(_WIDTHS) and group in (1, 2, 4) and is_small


def depthwise_launch(
    machine: Machine, window: Window, transposed: bool, x: View, weights: View, epilogue: Epilogue
) -> Launch:
    """Convolve narrow groups, or take their data gradient.

    `weights` is (taps * a group's channels, channels). `transposed` needs a stride of 1.
    """
    batch, channels, height, width = epilogue.shape
    group, weights_step = weights.shape[0] // math.prod(window.kernel), weights.strides[0] * 4
    spans = [(n - 1) * d for n, d in zip(window.kernel, window.dilation, strict=True)]
    pad = window.pad
    if transposed:
        pad = tuple([span - p for span, p in zip(spans, pad, strict=True)])
        weights, weights_step = weights.box((weights.shape[0] - 1, 0), (1, channels)), -weights_step
    views = [*epilogue.operands, *epilogue.outputs]
    varies = tuple([any(view.strides[2:]) for view in views])
    writes_once = any(varies[: len(epilogue.operands)]) or epilogue.sum_count > 0
    in_pairs = machine.multiplier().registers == 32 and weights.shape[0] <= _MOST_WEIGHTS_IN_PAIRS
    block = _Block(
        window.kernel,
        window.stride,
        window.dilation,
        group,
        lines=2 if in_pairs else 1,
        pixels=min((n for n in _WIDTHS if n <= width), key=lambda n: ceil_div(width, n) * (n + 2)),
        margin=max(pad[1], (width - 1) * window.stride[1] + spans[1] - pad[1] - x.shape[3] + 1),
        dtype=x.dtype,
        writes_once=writes_once,
        is_masked=channels < machine.lanes or (writes_once and channels % machine.lanes > 0),
        sums=epilogue.sum_count,
    )
    bands, vectors = batch * ceil_div(height, block.lines), ceil_div(channels, machine.lanes)
    cycles_a_vector = weights.shape[0] + 8 * math.prod(window.stride)
    tasks = machine.tasks_for(batch * height * width * vectors * cycles_a_vector)
    band_blocks = min(bands, tasks)
    channel_blocks = min(round_up(tasks, band_blocks) // band_blocks, max(vectors // 4, 1))
    expression, parameters = lifted(epilogue.expression)
    inner = channels, tuple([view.strides[1] for view in views])
    arguments: dict[str, Any] = {
        "x": x,
        "weights": weights,
        "weights_step": weights_step,
        "bands": bands,
        "band_blocks": band_blocks,
        "vectors": vectors,
        "channel_blocks": channel_blocks,
        "height": height,
        "width": width,
        **dict(zip(("top", "left", "x_height", "x_width"), (*pad, *x.shape[2:]), strict=True)),
        **walk.operand_arguments(views, inner),
        **parameters,
        **(epilogue.sums.arguments() if epilogue.sums else {}),
    }
    for name, view in [("x", x), *((f"operand{n}", view) for n, view in enumerate(views))]:
        arguments |= {f"{name}_step{a}": view.strides[a] * view.item_size for a in (0, 2, 3)}
    kernel = Kernel(depthwise_kernel, (block, expression, walk.accesses(views, inner), varies))
    name = "depthwise" if group == 1 else "narrow groups"
    return Launch(Call(kernel, arguments), band_blocks * channel_blocks, name)


def depthwise_kernel(
    k: Builder,
    block: _Block,
    expression: Expression,
    kinds: tuple[Access, ...],
    varies: tuple[bool, ...],
) -> None:
    task, _ = k.parameters(2)
    blocks, width, channels = (
        k.argument("channel_blocks"),
        k.argument("width"),
        k.argument("length"),
    )
    bands = share(task // blocks, k.argument("band_blocks"), k.argument("bands"))
    first, last = share(task % blocks, blocks, k.argument("vectors"))
    bands_an_image = (k.argument("height") + block.lines - 1) // block.lines
    zeros = k.stack(k.lanes * 4)
    k.store(k.floats(0), zeros)

    with k.loop(*bands) as band, k.loop(0, width, block.pixels) as wanted:
        image, y = band // bands_an_image, band % bands_an_image * block.lines
        x = k.min(wanted, width - block.pixels)
        with k.loop(first * k.lanes, last * k.lanes, k.lanes) as channel:
            mask = first_lanes(k, channels - channel) if block.is_masked else None
            at = channel if block.is_masked else k.min(channel, channels - k.lanes)
            # Hidden from LLVM, which would keep every tap's address on the stack.
            place = tuple(map(k.opaque, (image, at, y, x)))
            totals = _convolve(k, block, place, zeros)
            sums = _store(k, block, expression, kinds, varies, place, totals, wanted - x, mask)
            add_to_sums(k, task, at, sums, mask)


def _convolve(
    k: Builder, block: _Block, place: tuple[Value, ...], zeros: Value
) -> list[list[Value]]:
    (image, channel, y, x), kind = place, Access(block.dtype)
    down, across = k.late_argument("x_step2"), k.late_argument("x_step3")
    top = y * block.stride[0] - k.late_argument("top")
    left = x * block.stride[1] - k.late_argument("left")
    corner = k.late_argument("x") + image * k.late_argument("x_step0") + channel * kind.size
    corner = corner + top * down + left * across
    totals = [[Variable(k.floats(0)) for _ in range(block.pixels)] for _ in range(block.lines)]
    rows, columns = block.sources(0), block.sources(1)

    def add_row(row: int) -> None:
        address, weights = corner + down * row, dict[int, Value]()
        first, step = k.late_argument("weights") + channel * 4, k.late_argument("weights_step")
        # The rows that the block below will be the first to read.
        is_last = max(rows) - row < block.lines * block.stride[0]
        for before, column in itertools.pairwise([0, *columns]):
            source = address = k.opaque(address + across * (column - before))
            if min(column, max(columns) - column) < block.margin:
                source = k.select((left + column).within(k.late_argument("x_width")), source, zeros)
            if is_last and column < block.pixels * block.stride[1]:
                k.prefetch(address, down * (block.lines * block.stride[0]), nearest=False)
            value = read(k, kind, source)
            for member in range(block.group):
                lanes = [lane - lane % block.group + member for lane in range(k.lanes)]
                factor = k.shuffle(value, value, lanes)
                for (line, down_tap), (pixel, tap) in itertools.product(rows[row], columns[column]):
                    number = (down_tap * block.kernel[1] + tap) * block.group + member
                    if number not in weights:
                        weights[number] = k.load(k.vector(), first, step * number)
                    total = totals[line][pixel]
                    total.set(k.fma(factor, weights[number], total.get()))

    for row in rows:
        with k.when((top + row).within(k.late_argument("x_height"))):
            add_row(row)
    return [[total.get() for total in line] for line in totals]


def _store(
    k: Builder,
    block: _Block,
    expression: Expression,
    kinds: tuple[Access, ...],
    varies: tuple[bool, ...],
    place: tuple[Value, ...],
    totals: list[list[Value]],
    written: Value,
    mask: Value | None,
) -> list[Variable]:
    """Apply the epilogue to a block, store it, and return its sums.

    The first `written` pixels of each line belong to the block before.
    """
    stored = len(expression.results) - block.sums
    (image, channel, y, x), count = place, len(kinds) - stored
    sums = [Variable(k.floats(0)) for _ in range(block.sums)]
    steps = [kind.step(k, f"step{n}") for n, kind in enumerate(kinds)]

    def stride(operand: int, axis: int) -> Value:
        return k.late_argument(f"operand{operand}_step{axis}")

    origins = [
        k.late_argument(f"operand{n}") + image * stride(n, 0) + channel * step
        for n, step in enumerate(steps)
    ]
    fixed = {
        n: read(k, kinds[n], origins[n], steps[n], mask) for n in range(count) if not varies[n]
    }
    parameters = read_parameters(k, expression)
    for number, line in enumerate(totals):
        # A line below the image is computed, and dropped.
        with k.when(y + number < k.late_argument("height") if number else k.constant("i1", 1)):
            addresses = {
                n: Variable(origin + (y + number) * stride(n, 2) + x * stride(n, 3))
                for n, origin in enumerate(origins)
                if n not in fixed
            }
            across = {n: stride(n, 3) for n in addresses}
            for pixel, total in enumerate(line):
                with k.when(written <= pixel if block.writes_once else k.constant("i1", 1)):
                    operands = [
                        fixed[n] if n in fixed else read(k, kind, addresses[n].get(), step, mask)
                        for n, (kind, step) in enumerate(zip(kinds[:count], steps, strict=False))
                    ]
                    results = evaluate(k, expression, [total, *operands], parameters)
                    for n, value in enumerate(results[:stored], count):
                        write(k, kinds[n], value, addresses[n].get(), steps[n], mask)
                    for running, term in zip(sums, results[stored:], strict=True):
                        running.add(term)
                for n, address in addresses.items():
                    if n < count and kinds[n].mode == "dense":
                        k.prefetch(address.get(), stride(n, 2) * block.lines, nearest=False)
                    address.add(across[n])
    return sums
