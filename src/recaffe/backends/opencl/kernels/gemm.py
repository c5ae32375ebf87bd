"""Tiled products of matrices that may be views of an image's windows."""

from __future__ import annotations

import math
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

# The terms in a word of 32 bits.
_PER_WORD: dict[Engine, int] = {"float": 1, "half": 2, "tensor": 2, "dot": 4, "byte tensor": 4}
_LONGEST_LOAD_BYTES = 16
_SHALLOW = 4


class Tile(NamedTuple):
    """A group's rows and columns, each thread's, and the words of a step along k."""

    rows: int
    columns: int
    own_rows: int
    own_columns: int
    depth: int
    # Whether the group is one sub-group, with no use for local memory.
    is_sub_group: bool = False
    # Among how many sets of threads each step's words are divided.
    slices: int = 1

    def __str__(self) -> str:
        sides = f"{self.rows}x{self.columns}x{self.depth}/{self.own_rows}x{self.own_columns}"
        return f"{sides} in a sub-group" if self.is_sub_group else sides

    @property
    def threads(self) -> int:
        return self.slices * self.rows * self.columns // (self.own_rows * self.own_columns)

    def step(self, engine: Engine) -> int:
        return self.depth * _PER_WORD[engine]

    def local_bytes(self, engine: Engine) -> int:
        padding, skew = 16 if "tensor" in engine else 0, 2 * max(self.depth, 32)
        words = self.depth * (self.rows + self.columns + padding) + skew
        return 0 if self.is_sub_group else 8 * words


class Axes(NamedTuple):
    """Which axes of a view make a stack of matrices. For a result, `inner` are its columns."""

    batch: Order
    outer: Order
    inner: Order


class Bound(NamedTuple):
    """The limit of a padded axis.

    Elements exist where `start` plus the sum of each index times its step is in range(size).
    """

    start: int
    steps: Shape
    size: int


class Matrix(NamedTuple):
    """An operand or result of a product.

    The strides of `view` may be negative. Its first element is `shift` from its offset.
    """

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

        has_tensor_cores, is_integer = "tensor" in self.engine, a.view.item_size == 1
        widths = (8, 4) if has_tensor_cores and output.item_size < 4 else (4,)
        width = next((n for n in widths if is_contiguous(output, output.shape, axes.inner, n)), 1)
        counters = {"GROUP_Y": split, "batch": axes.batch, "row": axes.outer, "column": axes.inner}
        loaded_columns = tile.own_columns if tile.is_sub_group else tile.columns
        if tile.is_sub_group and (b.bounds or max(_run(b, part, 4) for part in b.axes[1:]) == 1):
            # The addresses or the masks of a deeper step would not fit in registers.
            tile = tile._replace(depth=_SHALLOW)
        step = tile.step(self.engine)
        add = f"add_dot_{a.view.dtype}(s, a, b)" if is_integer else "s + as_float(a) * as_float(b)"
        at_once = "1" if tile.is_sub_group else "(HELD == 1 ? 4 : HELD == 2 ? 2 : 1)"
        macros = {
            "PER_WORD": _PER_WORD[self.engine],
            "TENSOR_CORES": has_tensor_cores,
            "A_IS_SIGNED": a.view.dtype != "uint8",
            "SUM": "int" if is_integer else "float",
            "MULTIPLY_ADD(s, a, b)": f"s = {add}",
            "TILE_ROWS": tile.rows,
            "TILE_COLUMNS": tile.columns,
            "DEPTH": tile.depth,
            "OWN_ROWS": tile.own_rows,
            "OWN_COLUMNS": tile.own_columns,
            "ROWS_AT_ONCE": at_once,
            "WHOLE_STEPS": tile.is_sub_group and terms % step == 0,
            "BAND(n)": kernel.divisor(across).format("n"),
            "WATCH(value)": kernel.watch("value") if _PER_WORD[self.engine] == 2 else "",
            **_operand_macros(kernel, "A", a, tile.rows, step, tile),
            **_operand_macros(kernel, "B", b, loaded_columns, step, tile),
            **epilogue_macros(Walk(kernel, output.shape, counters, width), epilogue),
        }
        groups = ceil_div(rows, tile.rows) * across, ceil_div(terms, share), batch
        parts = "operands", "sub_groups" if tile.is_sub_group else "gemm", "results"
        body = "\n".join(template(part, __package__) for part in parts)
        launch = kernel.launch(body, groups, tile.threads, macros)
        return _in_sub_groups(launch) if tile.is_sub_group else launch


def _in_sub_groups(launch: Launch) -> Launch:
    attribute = "__attribute__((intel_reqd_sub_group_size(GROUP_SIZE)))"
    return launch._replace(source=launch.source.replace("\nKERNEL(", f"\n{attribute} KERNEL("))


def _operand_macros(
    kernel: Kernel, name: str, matrix: Matrix, side: int, step: int, tile: Tile
) -> dict[str, object]:
    view, axes, bounds, shift = matrix
    kernel.pointer(view, name)
    coefficients = [view.strides, *[bound.steps for bound in bounds]]
    outer, inner = (merge_axes(view.shape, coefficients, part) for part in axes[1:])
    run, along_k = max(
        (_run(matrix, axes.outer, side), False), (_run(matrix, axes.inner, step), True)
    )
    if run == 1:
        inner_step, outer_step = (abs(x[-1][1][0]) if x else float("inf") for x in (inner, outer))
        # Lanes along k would each have to keep the place of every row.
        along_k, k_fastest = False, inner_step <= outer_step and not tile.is_sub_group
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


def _run(matrix: Matrix, axes: Order, most: int) -> int:
    """How many elements along `axes` make one aligned load that is wholly in or out of bounds."""
    view = matrix.view._replace(offset=math.gcd(matrix.view.offset, matrix.shift))
    loops = merge_axes(view.shape, [view.strides, *[bound.steps for bound in matrix.bounds]], axes)
    for width in (16, 8, 4):
        fits = most % width == 0 and width * view.item_size <= _LONGEST_LOAD_BYTES
        if fits and is_contiguous(view, view.shape, axes, width):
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
