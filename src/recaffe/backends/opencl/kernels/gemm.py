"""Tiled products of matrices that may be views of an image's windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from recaffe.backends.gpu.kernel import Kernel, Launch, Target, ceil_div
from recaffe.backends.gpu.templates import epilogue_macros, storing, template
from recaffe.backends.gpu.total import stacked_scratch, total_launch
from recaffe.backends.gpu.walk import Epilogue, Walk, extent, is_contiguous
from recaffe.backends.opencl.hardware import Engine
from recaffe.graph.ops import Shape
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import Order, View, merge_axes

_ENGINES = {"float": 0, "half": 1, "tensor": 2}


class Tile(NamedTuple):
    """A group's rows and columns, each thread's, and the words of a step along k: 8 or 16."""

    rows: int
    columns: int
    own_rows: int
    own_columns: int
    depth: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}/{self.own_rows}x{self.own_columns}"

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.own_rows * self.own_columns)

    def step(self, engine: Engine) -> int:
        return self.depth * (1 if engine == "float" else 2)

    def local_bytes(self, engine: Engine) -> int:
        padding = 16 if engine == "tensor" else 0
        return 8 * (self.depth * (self.rows + self.columns + padding) + 64)


class Axes(NamedTuple):
    """Which axes of a view make a stack of matrices. For a result, `inner` are its columns."""

    batch: Order
    outer: Order
    inner: Order


class Bound(NamedTuple):
    """Elements exist where `start` plus the sum of each index times its step is in range(size)."""

    start: int
    steps: Shape
    size: int


class Matrix(NamedTuple):
    """The strides of `view` may be negative. Its first element is `shift` from its offset."""

    view: View
    axes: Axes
    bounds: Sequence[Bound] = ()
    shift: int = 0


class Multiplier(NamedTuple):
    """Writes the launches of one step's products."""

    target: Target
    step: Step
    engine: Engine
    tile: Tile
    splits: int

    def __call__(self, a: Matrix, b: Matrix, epilogue: Epilogue, axes: Axes) -> list[Launch]:
        output, terms = epilogue.outputs[0], extent(a.view.shape, a.axes.inner)
        step = self.tile.step(self.engine)
        share = max(ceil_div(terms, self.splits * step), 1) * step
        splits, order = ceil_div(terms, share), (*axes.batch, *axes.outer, *axes.inner)
        columns = [output.strides[axis] for axis in axes.inner if output.shape[axis] > 1]
        if splits == 1 and columns == sorted(columns, reverse=True):
            return [self._launch(a, b, share, epilogue, axes, ())]
        partials = stacked_scratch(self.step, splits, output.shape, order)
        stacked = Axes(*[tuple([axis + 1 for axis in part]) for part in axes])
        sums = [self._launch(a, b, share, storing(partials), stacked, (0,))] if splits else []
        return [*sums, total_launch(self.target, partials, epilogue)]

    def _launch(
        self, a: Matrix, b: Matrix, share: int, epilogue: Epilogue, axes: Axes, split: Order
    ) -> Launch:
        tile, output = self.tile, epilogue.outputs[0]
        batch, rows, columns = (extent(output.shape, part) for part in axes)
        terms = extent(a.view.shape, a.axes.inner)
        views = [*self.step.inputs, *epilogue.operands, *epilogue.outputs]
        reach = max(rows, terms, a.view.span, b.view.span)
        kernel = Kernel(self.target, "gemm", views, reach)
        across = ceil_div(columns, tile.columns)
        sizes = {"A_count": rows, "B_count": columns, "tiles_across": across}
        for name, value in {**sizes, "terms": terms, "share": share}.items():
            kernel.index(value, name)

        widths = (8, 4) if self.engine == "tensor" and output.item_size == 2 else (4,)
        width = next((n for n in widths if is_contiguous(output, output.shape, axes.inner, n)), 1)
        counters = {"GROUP_Y": split, "batch": axes.batch, "row": axes.outer, "column": axes.inner}
        macros = {
            "ENGINE": _ENGINES[self.engine],
            "DEPTH": tile.depth,
            "OWN_ROWS": tile.own_rows,
            "OWN_COLUMNS": tile.own_columns,
            "BAND(n)": kernel.divisor(across).format("n"),
            "WATCH(value)": "" if self.engine == "float" else kernel.watch("value"),
            **_operand_macros(kernel, "A", a, tile.rows),
            **_operand_macros(kernel, "B", b, tile.columns),
            **epilogue_macros(Walk(kernel, output.shape, counters, width), epilogue),
        }
        groups = ceil_div(rows, tile.rows) * across, ceil_div(terms, share), batch
        return kernel.launch(template("gemm", __package__), groups, tile.threads, macros)


def _operand_macros(kernel: Kernel, name: str, matrix: Matrix, side: int) -> dict[str, object]:
    view, axes, bounds, shift = matrix
    kernel.pointer(view, name)
    coefficients = [view.strides, *[bound.steps for bound in bounds]]
    outer, inner = (merge_axes(view.shape, coefficients, part) for part in axes[1:])
    runs = [(_run(matrix, part), part is axes.inner) for part in axes[1:]]
    run, along_k = max(runs)
    if run == 1:
        inner_step, outer_step = (abs(x[-1][1][0]) if x else float("inf") for x in (inner, outer))
        along_k, k_fastest = False, inner_step <= outer_step
    else:
        k_fastest = along_k
    base = Walk(kernel, view.shape, {"batch": axes.batch}).offset(view.strides)
    starts = [f"{base} + {kernel.index(shift)}", *[kernel.index(bound.start) for bound in bounds]]
    inside = [f"(p[{n}] + q[{n}] < {kernel.index(x.size)})" for n, x in enumerate(bounds, 1)]
    macros = {
        "SIDE": side,
        "RUN": run,
        "ALONG_K": along_k,
        "K_FASTEST": k_fastest,
        "SHARES": len(coefficients),
        "OUTER(index, shares)": _shares(kernel, outer, starts),
        "INNER(index, shares)": _shares(kernel, inner, ["0"] * len(coefficients)),
        "INSIDE(p, q)": f"({' & '.join(inside) or 1})",
    }
    return {f"{name}_{key}": value for key, value in macros.items()}


def _run(matrix: Matrix, axes: Order) -> int:
    """How many elements along `axes` make one aligned load that is wholly in or out of bounds."""
    view = matrix.view._replace(offset=matrix.view.offset + matrix.shift)
    loops = merge_axes(view.shape, [view.strides, *[bound.steps for bound in matrix.bounds]], axes)
    for width in (8, 4) if view.item_size == 2 else (4,):
        if is_contiguous(view, view.shape, axes, width):
            count, (_, *steps) = loops[-1]
            if count % width == 0 and not any(steps):
                return width
    return 1


def _shares(kernel: Kernel, loops: Sequence[tuple[int, Shape]], starts: Sequence[str]) -> str:
    """C that takes `index` apart into its loops' digits, and weighs them into each of `shares`."""
    lines, sums, rest = [], [[start] for start in starts], "index"
    for number, (count, weights) in reversed([*enumerate(loops)]):
        digit = rest
        if number:
            lines.append(f"const index_t above{number} = {kernel.divisor(count).format(rest)};")
            digit, rest = f"({rest} - above{number} * {kernel.index(count)})", f"above{number}"
        for terms, weight in zip(sums, weights, strict=True):
            if weight:
                terms.append(digit if weight == 1 else f"{digit} * {kernel.index(weight)}")
    lines += [f"shares[{n}] = {' + '.join(terms)};" for n, terms in enumerate(sums)]
    return f"{{ {' '.join(lines)} }}"
