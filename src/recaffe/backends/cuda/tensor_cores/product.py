"""Launches of product.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from recaffe.backends.cuda.launch import ALIGNMENT
from recaffe.backends.cuda.tensor_cores import instructions
from recaffe.backends.cuda.tensor_cores.tiling import BLOCK_BYTES, Sizes, Tiling
from recaffe.backends.gpu.dialect import source_file
from recaffe.backends.gpu.kernel import Kernel, Launch, Target, ceil_div
from recaffe.backends.gpu.partial_sums import adding_launches, new_partials
from recaffe.backends.gpu.templates import epilogue_macros, is_stream, storing
from recaffe.backends.gpu.total import stacked_scratch, total_launch
from recaffe.backends.gpu.walk import Epilogue, Walk
from recaffe.graph.ops import Window
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View

# A thread stores at least this many neighbouring columns at once.
COLUMN_MULTIPLE = 4
# With more, whole rows of tiles would leave too many multiprocessors idle.
_MOST_TILES_ACROSS = 16
_CACHE_LINE_BYTES = 128


class Product(NamedTuple):
    """The operands of one matrix product, a b, and its epilogue.

    `b` is (batch, terms, columns), and the epilogue's views are (batch, *rows, columns). Without a
    window, `a` is (batch, rows, terms). With one it is (batch, images, *size, channels), and a
    row's terms are what the window sees, tap by tap.
    """

    a: View
    b: View
    epilogue: Epilogue
    window: Window | None = None

    @property
    def sizes(self) -> Sizes:
        batch, *rows, columns = self.epilogue.outputs[0].shape
        streams = sum(map(is_stream, self.epilogue.operands))
        held = streams, len(self.epilogue.operands) - streams, self.epilogue.sums
        return Sizes(batch, math.prod(rows), columns, self.b.shape[1], self.a.item_size, *held)

    @property
    def is_supported(self) -> bool:
        """Whether our kernel can read the operands.

        It copies them in aligned chunks, and transposes only float32 on the way.
        """
        operands = self.a, self.b.permute((0, 2, 1))
        return self.b.shape[2] % COLUMN_MULTIPLE == 0 and all(
            lies_in_chunks(view, len(view.shape) - 1)
            or (view.dtype == "float32" and len(view.shape) == 3 and lies_in_chunks(view, 1))
            for view in operands
        )


def lies_in_chunks(view: View, axis: int) -> bool:
    """Whether it can be read along `axis`, 16 aligned bytes at a time."""
    others = [s for n, s in enumerate(view.broadcast_strides(len(view.shape))) if n != axis]
    counts = view.offset, view.shape[axis], *others
    return view.strides[axis] == 1 and not any(n * view.item_size % ALIGNMENT for n in counts)


def launches(
    target: Target, capability: int, product: Product, tiling: Tiling, step: Step
) -> list[Launch]:
    """The launches that compute a product. A split sum adds scratch to the step."""
    if tiling.parts == 1:
        across = ceil_div(product.sizes.columns, tiling.columns)
        rows = new_partials(step, _groups(target, product.sizes, tiling) // across)
        return [
            _launch(target, capability, product, tiling, 0, rows),
            *adding_launches(target, step, rows),
        ]
    shape = product.epilogue.outputs[0].shape
    partials = stacked_scratch(step, tiling.parts, shape, tuple(range(len(shape))))
    first = _launch(target, capability, product._replace(epilogue=storing(partials)), tiling, 1)
    return [first, total_launch(target, partials, product.epilogue)]


def _groups(target: Target, sizes: Sizes, tiling: Tiling) -> int:
    """How many groups share the tiles. In whole rows of tiles, each keeps its columns."""
    across, most = ceil_div(sizes.columns, tiling.columns), target.units * tiling.residents
    if sizes.sums or _keeps_b(sizes, tiling):
        most = max(most - most % across, across)
    return min(tiling.tiles(sizes), most)


def _keeps_b(sizes: Sizes, tiling: Tiling) -> bool:
    """Whether a stage can get the same block of `b` every time round, and so fetch it only once."""
    is_narrow = sizes.columns <= _MOST_TILES_ACROSS * tiling.columns
    return is_narrow and sizes.batch == tiling.parts == 1 and tiling.stages % sizes.blocks == 0


def _launch(
    target: Target,
    capability: int,
    product: Product,
    tiling: Tiling,
    first_axis: int,
    partials: Sequence[View] = (),
) -> Launch:
    """One launch of product.cu.

    With a `first_axis` of 1, the epilogue's views have the parts as axis 0. `partials` take the
    groups' sums by column.
    """
    a, b, epilogue, window = product
    shape = epilogue.outputs[0].shape
    batch, *places, columns = shape[first_axis:]
    sizes = Sizes(batch, math.prod(places), columns, b.shape[1], a.item_size, sums=epilogue.sums)
    kernel = Kernel(target, "product", [a, b, *epilogue.operands, *epilogue.outputs])
    kernel.pointer(a, "a")
    kernel.pointer(b, "b")
    for name in ("rows", "columns", "terms"):
        kernel.index(getattr(sizes, name), name)
    tiles, blocks = tiling.tiles(sizes), ceil_div(sizes.blocks, tiling.parts)
    groups = _groups(target, sizes, tiling)
    kernel.word(tiling.stages if _keeps_b(sizes, tiling) else -1, "b_fetches")
    for name, value in {"tiles": tiles, "groups": groups, "blocks": blocks}.items():
        kernel.word(value, name)

    is_split, is_across = a.dtype == "float32", not lies_in_chunks(b, 1)
    kernel.index(b.strides[1], "b_stride")
    width = 8 if columns % 8 == 0 and not is_split else COLUMN_MULTIPLE
    last = len(shape) - 1
    counters = {"part": range(first_axis), "batch": [first_axis]}
    counters |= {"row": range(first_axis + 1, last), "column": [last]}
    walk = Walk(kernel, shape, counters, width)
    macros = {
        "COLUMNS": tiling.columns,
        "STAGES": tiling.stages,
        "IS_SPLIT": is_split,
        "SUM": instructions.sum_type(a.dtype),
        "MULTIPLY": f"multiply_{a.dtype}",
        # No other group would keep the tensor cores busy between two blocks.
        "PENDING": tiling.residents == 1 and not is_split,
        "LOCATE(tile)": _locate(kernel, sizes, tiling),
        "B_ACROSS": is_across,
        "B_START": f"batch * {kernel.index(b.strides[0])} + column * {kernel.index(b.strides[2])}",
        **(_windows(kernel, a, window, places) if window else _matrix(kernel, a)),
        **epilogue_macros(walk, epilogue, holds_all=True),
        **_prefetches(walk, epilogue),
        **_totals(kernel, partials, ceil_div(columns, tiling.columns)),
    }
    body = source_file(__package__, "product.cu")
    launch = kernel.launch(body, (groups,), 2 * tiling.rows, macros, tiling.residents)
    # Splitting makes two planes of `b`, and fills one pair of them while the other is read.
    lines = tiling.stages * (tiling.rows + tiling.columns) + 4 * tiling.columns * is_split
    return launch._replace(
        shared_bytes=lines * BLOCK_BYTES,
        definitions=instructions.definitions(a.dtype, tiling.columns, capability),
    )


def _prefetches(walk: Walk, epilogue: Epilogue) -> dict[str, object]:
    streams = [view for view in epilogue.operands if is_stream(view)]
    if not streams:
        return {}
    places = [f"{walk.kernel.pointer(view)} + {walk.offset(view.strides)}" for view in streams]
    return {
        "PREFETCH": " ".join(f"prefetch({place});" for place in places),
        "LINE": _CACHE_LINE_BYTES // max(view.item_size for view in streams),
    }


def _totals(kernel: Kernel, partials: Sequence[View], across: int) -> dict[str, object]:
    if not partials:
        return {}
    place = f"{kernel.divisor(across).format('GROUP_X')} * columns + column"
    stores = [f"{kernel.pointer(view)}[{place}] = totals[{n}];" for n, view in enumerate(partials)]
    return {"STORE_TOTALS": " ".join(stores)}


def _locate(kernel: Kernel, sizes: Sizes, tiling: Tiling) -> str:
    """C that finds a tile's place from its number.

    Tiles that share rows of `a` are neighbours, so that they find those in the cache.
    """
    across, down = ceil_div(sizes.columns, tiling.columns), ceil_div(sizes.rows, tiling.rows)
    return f"""
const index_t number = {kernel.in_turn("(tile)", tiling.tiles(sizes) - 1)};
const index_t band = {kernel.divisor(across).format("number")};
const index_t plane = {kernel.divisor(down).format("band")};
const index_t batch = {kernel.divisor(tiling.parts).format("plane")};
const index_t part = plane - batch * {kernel.index(tiling.parts)};
const index_t left = (number - band * {kernel.index(across)}) * COLUMNS;
const index_t top = (band - plane * {kernel.index(down)}) * ROWS;"""


def _matrix(kernel: Kernel, a: View) -> dict[str, object]:
    batch, row, term = map(kernel.index, a.strides)
    is_across = not lies_in_chunks(a, 2)
    return {
        "AXES": 1,
        "A_ACROSS": is_across,
        "A_ROW(start, corner)": f"start = batch * {batch} + row * {row}; corner[0] = 0;",
        "A_TERM": f"const index_t offset = term{f' * {term}' * is_across};",
        "A_INSIDE(corner)": "!corner[0]",
    }


def _windows(kernel: Kernel, a: View, window: Window, places: list[int]) -> dict[str, object]:
    group, image, *strides = map(kernel.index, a.strides[:-1])
    row = [f"index_t rest = row, above; start = batch * {group};"]
    term = [
        f"index_t tap = {kernel.divisor(a.shape[-1]).format('term')}, above, shift[AXES];",
        f"index_t offset = term - tap * {kernel.index(a.shape[-1])};",
    ]
    inside = []
    for axis, (size, stride, pad, dilation) in reversed([*enumerate(zip(*window, strict=True))]):
        count = places[axis + 1]
        row.append(f"""
above = {kernel.divisor(count).format("rest")};
corner[{axis}] = (rest - above * {kernel.index(count)}) * {kernel.index(stride)};
corner[{axis}] -= {kernel.index(pad)};
start += corner[{axis}] * {strides[axis]};
rest = above;""")
        term.append(f"""
above = {kernel.divisor(size).format("tap") if axis else 0};
shift[{axis}] = (tap - above * {kernel.index(size)}) * {kernel.index(dilation)};
offset += shift[{axis}] * {strides[axis]};
tap = above;""")
        inside.append(f"corner[{axis}] + shift[{axis}] < {kernel.index(a.shape[axis + 2])}")
    return {
        "AXES": len(inside),
        "A_ACROSS": False,
        "A_ROW(start, corner)": f"{' '.join(row)} start += rest * {image};",
        "A_TERM": " ".join(term),
        "A_INSIDE(corner)": f"({' && '.join(inside)})",
    }
