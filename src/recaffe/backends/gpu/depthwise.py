"""Convolutions in which each channel has a filter to itself, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.backends.convolution.problem import AnyConvolution
from recaffe.backends.gpu.kernel import Kernel, Launch, Target, ceil_div
from recaffe.backends.gpu.partial_sums import adding_launches, new_partials
from recaffe.backends.gpu.templates import epilogue_macros, seen_through, storing, template
from recaffe.backends.gpu.total import stacked_scratch, total_launch
from recaffe.backends.gpu.walk import Epilogue, Walk, is_contiguous
from recaffe.graph import ops
from recaffe.graph.ops import Shape, Window
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View

_RUN, _LONG_RUN, _WIDTH = 4, 8, 4
# The most inputs of a line that a thread holds.
_LONGEST_SPAN = 12
# As many as run at once, which is fewer if the epilogue takes many registers.
_THREADS_PER_UNIT, _HEAVY_THREADS_PER_UNIT = 768, 512


def launches(
    target: Target, step: Step, op: AnyConvolution, inputs: Sequence[View], epilogue: Epilogue
) -> list[Launch]:
    window, is_transposed = op.window, isinstance(op, ops.ConvolutionDataGradient)
    size, stride, _, dilation = (numbers[-1] for numbers in window)
    for_weights = isinstance(op, ops.ConvolutionWeightGradient)
    run = _LONG_RUN if for_weights and stride == 1 and (size - 1) * dilation <= 2 else _RUN
    if _RUN % stride or (_RUN - 1) * stride + (size - 1) * dilation >= _LONGEST_SPAN:
        # Too long to unroll, so it becomes an outer axis, before a last one of size 1.
        window = Window(*[(*old, new) for old, new in zip(window, (1, 1, 0, 1), strict=True)])
        inputs, epilogue, run = [*map(_deepened, inputs)], seen_through(epilogue, _deepened), 1
    if for_weights:
        return _weight_gradient(target, step, window, run, inputs, epilogue)

    (x, weights), output = inputs, epilogue.outputs[0]
    kernel = Kernel(target, "depthwise", [*inputs, *epilogue.operands, *epilogue.outputs])
    width, channels = _width([x, output]), x.shape[1]
    loops, inside = [], ["true"]
    for axis, (size, stride, pad, dilation) in enumerate([*zip(*window, strict=True)][:-1]):
        reach, j = (size - 1) * dilation + 1, f"j{axis}"
        count = ceil_div(reach, stride) if is_transposed else size
        loop = f"{'UNROLL ' * (count <= 3)}for (index_t {j} = 0; {j} < {count}; {j}++) {{"
        if is_transposed:
            here = f"(place{axis} + {pad})"
            distance = f"({here} % {stride} + {j} * {stride})"
            loop += f" const index_t source{axis} = {here} / {stride} - {j};"
            loop += (
                f" const index_t tap{axis} = min({distance}, (index_t){reach - 1}) / {dilation};"
            )
            inside.append(f"tap{axis} * {dilation} == {distance}")
        else:
            loop += f" const index_t tap{axis} = {j}, {_source(window, axis)};"
        loops.append(loop)
        inside.append(f"source{axis} < {kernel.index(x.shape[axis + 2])}")
    workers = runs = _runs(output.shape, run)
    if epilogue.sums:
        threads = _HEAVY_THREADS_PER_UNIT if len(epilogue.operands) > 2 else _THREADS_PER_UNIT
        workers = max(min(target.units * threads * width // channels, runs), 1)
    for name, value in {"channels": channels, "runs": runs, "workers": workers}.items():
        kernel.index(value, name)
    partials = new_partials(step, workers)
    totals = [
        f"store{width}_float32({kernel.pointer(view)} + i, totals[{n}]);"
        for n, view in enumerate(partials)
    ]
    macros = {
        **_line_macros(kernel, window, run, is_transposed, x, output, width),
        "WORKER(n)": kernel.divisor(channels).format("n"),
        "PLACE": _place(kernel, output.shape, run),
        "STORE_TOTALS": " ".join(totals),
        "FOR_EACH_LINE": f"{' '.join(loops)} const bool inside = {' && '.join(inside)};",
        "END_OF_LINES": "}" * len(loops),
        "LOAD_WEIGHT": _walk(kernel, weights, "tap", width).load(weights, "weight"),
        **epilogue_macros(_walk(kernel, output, "place", width), epilogue),
    }
    launch = kernel.launch_over(template("depthwise"), workers * channels, width, macros)
    return [launch, *adding_launches(target, step, partials)]


def _weight_gradient(
    target: Target, step: Step, window: Window, run: int, inputs: Sequence[View], epilogue: Epilogue
) -> list[Launch]:
    (x, y), shape = inputs, epilogue.outputs[0].shape
    width, channels, rank = _width(inputs), x.shape[1], len(shape)
    lines, runs = math.prod(window.kernel[:-1]), _runs(y.shape, run)
    workers = target.units * _THREADS_PER_UNIT * width // (channels * lines)
    workers = max(min(workers, runs // 2), 1)
    partials = stacked_scratch(step, workers, shape, (*range(1, rank), 0))
    kernel = Kernel(target, "depthwise_weights", [*inputs, partials])
    sizes = {"channels": channels, "lines": lines, "runs": runs, "workers": workers}
    for name, value in sizes.items():
        kernel.index(value, name)

    place, inside = [_place(kernel, y.shape, run)], ["true"]
    for axis, size in enumerate(window.kernel[:-1]):
        tap = f"line / {math.prod(window.kernel[axis + 1 : -1])} % {size}"
        place.append(f"const index_t tap{axis} = {tap}, {_source(window, axis)};")
        inside.append(f"source{axis} < {kernel.index(x.shape[axis + 2])}")
    counters = {"worker": [0], "line": range(3, rank), "tap": [rank], "channel": [1]}
    macros = {
        **_line_macros(kernel, window, run, False, x, y, width),
        "JOB(n)": kernel.divisor(channels).format("n"),
        "WORKER(n)": f"n / {lines}",
        "PLACE": f"{' '.join(place)} const bool inside = {' && '.join(inside)};",
        "LOAD_OUTPUT": _walk(kernel, y, "place", width).load(y, "output", "place < length"),
        **epilogue_macros(Walk(kernel, partials.shape, counters, width), storing(partials)),
    }
    count = workers * lines * channels
    sums = kernel.launch_over(template("depthwise_weights"), count, width, macros)
    return [sums, total_launch(target, partials, epilogue)]


def _line_macros(
    kernel: Kernel, window: Window, run: int, is_transposed: bool, x: View, y: View, width: int
) -> dict[str, object]:
    size, stride, pad, dilation = (numbers[-1] for numbers in window)
    reach = (size - 1) * dilation
    kernel.index(x.shape[-1], "source_length")
    kernel.index(y.shape[-1], "length")
    if is_transposed:
        lowest = (pad - reach) // stride
        distance = f"(r + {pad - lowest * stride} - t * {dilation})"
        seen = f"({distance} % {stride} ? -1 : {distance} / {stride})"
        start, span = f"first / {stride} + {lowest}", (run - 1 + pad) // stride - lowest + 1
    else:
        seen = f"(r * {stride} + t * {dilation})"
        start, span = f"first * {stride} - {pad}", (run - 1) * stride + reach + 1
    macros = {"RUN": run, "TAPS": size, "SPAN": span, "START": start, "SEEN(r, t)": seen}
    return {**macros, "LOAD_INPUT": _walk(kernel, x, "source", width).load(x, "input", "is_seen")}


def _walk(kernel: Kernel, view: View, name: str, width: int) -> Walk:
    """A Walk over an image or a filter.

    The spatial counters are `name` with an axis's number, or alone for the last axis.
    """
    last = len(view.shape) - 1
    counters = {f"{name}{axis - 2}": [axis] for axis in range(2, last)} | {name: [last]}
    counters |= {"channel": [0]} if name == "tap" else {"image": [0], "channel": [1]}
    return Walk(kernel, view.shape, counters, width)


def _place(kernel: Kernel, shape: Shape, run: int) -> str:
    """C that takes a run's `number` apart."""
    counts = {f"place{axis}": size for axis, size in enumerate(shape[2:-1])}
    lines, rest = [], "number"
    for name, count in reversed((counts | {"run": ceil_div(shape[-1], run)}).items()):
        lines.append(f"const index_t above_{name} = {kernel.divisor(count).format(rest)};")
        lines.append(f"const index_t {name} = {rest} - above_{name} * {kernel.index(count)};")
        rest = f"above_{name}"
    return f"{' '.join(lines)} const index_t image = {rest};"


def _source(window: Window, axis: int) -> str:
    _, stride, pad, dilation = (numbers[axis] for numbers in window)
    return f"source{axis} = place{axis} * {stride} - {pad} + tap{axis} * {dilation}"


def _runs(shape: Shape, run: int) -> int:
    return shape[0] * math.prod(shape[2:-1]) * ceil_div(shape[-1], run)


def _width(views: Sequence[View]) -> int:
    return _WIDTH if all(is_contiguous(view, view.shape, [1], _WIDTH) for view in views) else 1


def _deepened(view: View) -> View:
    return view._replace(shape=(*view.shape, 1), strides=(*view.strides, 0))
