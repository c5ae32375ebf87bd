"""The kernels of Winograd's transforms. A thread takes one channel of one tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from recaffe.backends.convolution.winograd import Matrix
from recaffe.backends.cuda.own_ops import FromTiles, ToTiles
from recaffe.backends.gpu.kernel import Kernel, Launch, Target, ceil_div
from recaffe.backends.gpu.walk import Epilogue, Walk
from recaffe.graph.ops import Shape
from recaffe.graph.views import View

_GROUP_SIZE = 128


def to_tiles_launch(target: Target, op: ToTiles, image: View, tiles: View) -> Launch:
    kernel = Kernel(target._replace(group_size=_GROUP_SIZE), "to_tiles", [image, tiles])
    lines = [_locate(kernel, tiles, op.counts, op.steps, op.pad)]
    sample, channel, *strides = map(kernel.index, image.strides)
    limits, source = [kernel.index(size) for size in image.shape[2:]], kernel.pointer(image)
    corner = " + ".join(f"c{axis} * {stride}" for axis, stride in enumerate(strides))
    lines.append(f"const index_t corner = n * {sample} + c * {channel} + {corner};")
    names: dict[Shape, str] = {}
    for place in itertools.product(*[range(len(matrix[0])) for matrix in op.matrices]):
        inside = " && ".join(f"c{axis} + {j} < {limits[axis]}" for axis, j in enumerate(place))
        offset = " + ".join(f"{j} * {stride}" for j, stride in zip(place, strides, strict=True))
        names[place] = name = f"x{len(names)}"
        value = f"from_{image.dtype}({source}[corner + {offset}])"
        lines.append(f"const float {name} = {inside} ? {value} : 0.0f;")
    results = _multiply(op.matrices, names, lines)
    points, stride = kernel.pointer(tiles), kernel.index(tiles.strides[0])
    lines += [f"{points}[home + {n} * {stride}] = {name};" for n, name in enumerate(results)]
    return kernel.launch_over("\n".join(lines), math.prod(tiles.shape[1:]))


def from_tiles_launch(target: Target, op: FromTiles, tiles: View, epilogue: Epilogue) -> Launch:
    shape, steps = epilogue.outputs[0].shape, tuple(map(len, op.matrices))
    views = [tiles, *epilogue.operands, *epilogue.outputs]
    kernel = Kernel(target._replace(group_size=_GROUP_SIZE), "from_tiles", views)
    counts = tuple(map(ceil_div, shape[2:], steps))
    lines = [_locate(kernel, tiles, counts, steps, (0,) * len(steps))]
    points, stride = kernel.pointer(tiles), kernel.index(tiles.strides[0])
    places = itertools.product(*[range(len(matrix[0])) for matrix in op.matrices])
    names = {place: f"m{n}" for n, place in enumerate(places)}
    lines += [f"const float m{n} = {points}[home + {n} * {stride}];" for n in range(len(names))]
    results = _multiply(op.matrices, names, lines)

    axes = range(len(steps))
    walk = Walk(kernel, shape, {"n": [0], "c": [1], **{f"q{a}": [a + 2] for a in axes}})
    here = ", ".join(f"q{a} = c{a} + j / {math.prod(steps[a + 1 :])} % {steps[a]}" for a in axes)
    inside = " && ".join(f"q{a} < {kernel.index(shape[a + 2])}" for a in axes)
    lines.append(f"""
const float results[] = {{{", ".join(results)}}};
EACH(j, {len(results)}) {{
    const index_t {here};
    if ({inside}) {walk.apply_epilogue(epilogue, "results[j]")}
}}""")
    return kernel.launch_over("\n".join(lines), math.prod(tiles.shape[1:]))


def _locate(kernel: Kernel, tiles: View, counts: Shape, steps: Shape, pad: Shape) -> str:
    """Declares sample `n`, channel `c`, the corner `c0, c1 ...`, and `home` among the tiles."""
    _, groups, _, channels = tiles.shape
    group, tile, channel = map(kernel.index, tiles.strides[1:])
    each, total = kernel.index(channels), kernel.index(groups * channels)
    lines = [
        f"index_t n = {kernel.divisor(groups * channels).format('i')}, next;",
        f"const index_t c = i - n * {total}, g = {kernel.divisor(channels).format('c')};",
        f"const index_t home = g * {group} + n * {tile} + (c - g * {each}) * {channel};",
    ]
    for axis in reversed(range(len(counts))):
        lines.append(f"next = {kernel.divisor(counts[axis]).format('n')};")
        corner = f"(n - next * {kernel.index(counts[axis])}) * {steps[axis]}"
        lines.append(f"const index_t c{axis} = {corner} - {kernel.index(pad[axis])}; n = next;")
    return "\n".join(lines)


def _multiply(matrices: Sequence[Matrix], names: dict[Shape, str], lines: list[str]) -> list[str]:
    """Add the lines that apply each matrix along its axis, and name the results in row order."""
    for axis, matrix in enumerate(matrices):
        sums: dict[Shape, list[str]] = {}
        for place, name in names.items():
            for row, factors in enumerate(matrix):
                if factor := factors[place[axis]]:
                    term = name if factor == 1 else f"{factor!r}f * {name}"
                    sums.setdefault((*place[:axis], row, *place[axis + 1 :]), []).append(term)
        names = {place: f"s{axis}_{n}" for n, place in enumerate(sorted(sums))}
        lines += [f"const float {name} = {' + '.join(sums[at])};" for at, name in names.items()]
    return list(names.values())
