"""Every op on every tuned back end against the reference, on odd shapes."""

import numpy as np
import pytest

from recaffe.graph import functions as fn
from recaffe.graph import ops, scalar
from recaffe.graph.ops import Window
from recaffe.graph.tensor import Function, elementwise
from recaffe.layers.normalization import standardize
from tests.backends.harness import Case

SPECIAL = [0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-30, -1e-6, 1e-3, 20, -20, 87, -87, 89, -104, 1e30]
SPECIAL += [np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("name", sorted(scalar.UNARY | scalar.BINARY))
def test_scalar_operation(tuned_device, name):
    case = Case()
    shapes = [(37, 1), (41,)][: 1 + (name in scalar.BINARY)]
    case.check(tuned_device, elementwise(name, *map(case.input, shapes)), tolerance=2e-6)


@pytest.mark.parametrize("name", sorted(scalar.UNARY | scalar.BINARY))
def test_scalar_operation_on_special_values(tuned_device, name):
    case, count = Case(), len(SPECIAL)
    operands = [case.input((count,), SPECIAL)]
    if name in scalar.BINARY:
        operands.append(case.input((count, 1), np.reshape(SPECIAL, (-1, 1))))
    output = elementwise(name, *operands)
    function = Function(operands, case.graph.nodes, [output])
    actual, expected = (case.run(device, function)[0] for device in (tuned_device, "reference"))
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("seed", range(24))
def test_maps_and_reductions_over_any_layout(tuned_device, seed):
    case = Case(seed)
    choose = case.random.choice
    shape = tuple(int(choose([1, 2, 3, 7, 17, 35])) for _ in range(choose([1, 2, 3, 4])))
    x = case.input(shape, last=seed % 2)
    y = case.input(shape, last=seed % 3)
    z = case.input(tuple(int(choose([1, n])) for n in shape))
    axes = [axis for axis in range(len(shape)) if choose(2)]
    value = fn.where(x > z, x * y, z - 0.5)
    case.check(tuned_device, [value, (value * y).sum(axes), (value * y).max(axes), x.sum()])


@pytest.mark.parametrize("shape", [(3, 70, 41, 39), (2, 5, 130, 129), (70001, 3), (2, 300001)])
@pytest.mark.parametrize("last", [False, True])
def test_large_reductions(tuned_device, shape, last):
    case = Case()
    x = case.input(shape, case.random.standard_normal(shape) + 100, last=last)
    y, mean, variance = standardize(x, [axis for axis in range(x.ndim) if axis != 1], 1e-5)
    outputs = [mean, variance, x.sum(), x.max([1]), x.sum(range(1, x.ndim))]
    case.check(tuned_device, outputs + case.with_gradients(y, x), tolerance=2e-4)


def test_a_maximum_keeps_nan(tuned_device):
    case = Case()
    values = case.random.standard_normal((5, 40))
    values[1, 7] = values[3, 39] = np.nan
    x = case.input(values.shape, values)
    case.check(tuned_device, [x.max([0]), x.max([1]), x.max()])


def test_integer_types(tuned_device):
    case = Case()
    pixels = case.input((3, 37), case.random.integers(0, 256, (3, 37)), "uint8")
    scaled = (pixels - 100.0) * 1.5
    case.check(tuned_device, [scaled, scaled.astype("uint8"), scaled.astype("int8") * 2])


def test_empty_tensors(tuned_device):
    case = Case()
    x, w = case.input((0, 4, 5, 5)), case.input((6, 4, 3, 3))
    y = fn.relu(fn.convolution(x, w, Window((3, 3), (1, 1), (1, 1), (1, 1)), 1, (5, 5)))
    rows = x.reshape((0, 100))
    outputs = [x.sum([0]), x.max([0]), rows.transpose() @ rows]
    case.check(tuned_device, outputs + case.with_gradients(y, x, w))


@pytest.mark.parametrize("last", [False, True])
def test_views_and_assembly(tuned_device, last):
    case = Case()
    x, y = case.input((2, 5, 7, 3), last=last), case.input((2, 19, 7, 3), last=True)
    inner = fn.concatenate([x * 2, fn.relu(y), x], 1)
    doubled = inner.slice(1, 3, 8) * 2
    outer = fn.concatenate([inner, doubled, doubled], 1)
    padded = fn.pad(outer + 1, (0, 2, 1, 0), (3, 42, 10, 4))
    flat = padded.permute((0, 2, 3, 1)).reshape((3, 1680))
    outputs = [x, x.transpose(), doubled, outer.reshape((2, 39 * 21))]
    case.check(tuned_device, outputs + case.with_gradients(flat, x, y))


def test_updates_see_old_values(tuned_device):
    case = Case()
    a, b, c, d = (case.input((9, 9)) for _ in range(4))
    new_a = a * 0.5 + 1
    late = (new_a @ a).sum()
    updates = [(a, new_a), (b, c), (c, b), (d, d.transpose() + 1)]
    case.check(tuned_device, [late, a, new_a], updates)


def test_random(tuned_device):
    case = Case()
    key = case.input((2,), [123456789, -7], "int32")
    noise = case.graph.apply(ops.Random(3), [key], (3, 19, 11, 7))
    case.check(tuned_device, [noise, noise * case.input(noise.shape, last=True)], tolerance=0)


@pytest.mark.parametrize("last", [False, True])
def test_gather_and_scatter(tuned_device, last):
    case = Case()
    x = case.input((3, 18, 9, 11), last=last)
    rows = case.input((3, 1, 21, 1), case.random.uniform(-2, 11, (3, 1, 21, 1)))
    columns = case.input((3, 1, 1, 5), [np.nan, 3, 3, 1e20, 2.9])
    batch = case.input((7, 1, 1, 1), case.random.integers(0, 3, (7, 1, 1, 1)))
    everywhere = case.input((3, 18, 4, 11), case.random.integers(0, 9, (3, 18, 4, 11)))
    pixels = case.input(x.shape, case.random.integers(0, 256, x.shape), "uint8")
    mean = case.input((1, 18, 9, 11))
    outputs = [fn.gather(pixels, {2: rows, 3: columns})]
    for source, indices in [
        (x, {2: rows, 3: columns}),
        (mean, {2: rows, 3: columns}),
        (x, {0: batch}),
        (x, {2: everywhere}),
    ]:
        outputs += case.with_gradients(fn.gather(source, indices), source)
    case.check(tuned_device, outputs)


PRODUCTS = [(1, 1, 1), (1, 700, 333), (3, 129, 70), (4, 2100, 600), (37, 5, 1), (64, 800, 500)]
PRODUCTS += [(9, 1, 17), (130, 67, 259), (5, 3000, 7), (32, 1500, 1100), (1030, 70, 1)]
PRODUCTS += [(50, 259, 8)]


@pytest.mark.parametrize("sizes", PRODUCTS, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_matrix_product(tuned_device, sizes, transposed):
    rows, inner, columns = sizes
    case = Case()
    x, bias = case.input((rows, inner)), case.input((columns,))
    w = case.input((columns, inner) if transposed else (inner, columns), stable=rows % 2)
    y = fn.tanh((x @ (w.transpose() if transposed else w)) * 0.02 + bias)
    y, dx, dw = case.with_gradients(y, x, w)
    case.check(tuned_device, [y, dx], [] if rows % 2 else [(w, w - dw)])
    case.check(tuned_device, dw)


def window_of(rank, kernel, stride=1, pad=0, dilation=1):
    spread = [(n,) * rank if isinstance(n, int) else n for n in (kernel, stride, pad, dilation)]
    return Window(*spread)


# input shape, outputs, groups, then kernel, stride, pad and dilation
CONVOLUTIONS = [
    ((2, 1, 28, 28), 20, 1, 5),
    ((3, 20, 12, 12), 50, 1, 5),
    ((2, 3, 37, 41), 64, 1, 7, 2, 3),
    ((1, 3, 51, 51), 96, 1, 11, 4),
    ((2, 3, 19, 18), 10, 1, 3, 1, 1),
    ((2, 70, 9, 11), 130, 1, 1),
    ((3, 300, 7, 7), 208, 1, 1),
    ((2, 64, 14, 15), 48, 1, 1, 2),
    ((1, 32, 30, 29), 48, 1, 3, 1, 1),
    ((3, 67, 13, 14), 83, 1, 3, 1, 1),
    ((1, 256, 7, 7), 272, 1, 3, 1, 1),
    ((2, 40, 23, 9), 33, 1, 3),
    ((2, 64, 17, 17), 96, 2, 3, 1, 1),
    ((2, 96, 15, 14), 128, 2, 5, 1, 2),
    ((1, 32, 14, 14), 64, 1, 5, 1, 2),
    ((2, 33, 15, 16), 40, 1, 3, 2, 1),
    ((2, 16, 15, 16), 24, 1, 3, 1, 2, 2),
    ((2, 6, 13, 17), 9, 3, (2, 3), (3, 2), (1, 4), (2, 3)),
    ((1, 4, 4, 4), 5, 1, 5, 2),
    ((2, 32, 15, 14), 32, 32, 3, 1, 1),
    ((2, 72, 15, 14), 72, 72, 3, 2, 1),
    ((1, 21, 9, 20), 21, 21, 5, 1, 4, 2),
    ((2, 19, 9, 8), 19, 19, 4, 2, 1),
    ((2, 5, 9, 8), 15, 5, 3, 1, 1),
    ((3, 17, 45), 18, 1, 4, 3, 2),
    ((1, 1, 9, 10, 11), 24, 1, 3, 1, 1),
    ((2, 32, 5, 12, 9), 32, 1, 3, 1, 1),
    ((2, 24, 6, 8, 10), 32, 1, 2, 2),
    ((1, 20, 5, 6, 7), 20, 20, 3, 1, 1),
    ((1, 3, 4, 5, 4, 5), 4, 1, 2, 1, 1),
    # These become matrix products in one direction or more.
    ((2, 3, 25, 30), 5, 1, (3, 2), 9, 1),
    ((2, 4, 25, 30), 6, 2, (17, 7), 8, (2, 0), (1, 2)),
    ((2, 3, 12, 11), 4, 1, 11),
    ((2, 1, 9, 10), 12, 1, 3, 1, 1),
    ((2, 17, 25, 22), 5, 1, (16, 19), 8, (0, 3)),
    ((1, 2, 11, 3), 24, 1, (4, 3), 1, (1, 0)),
]


def convolution_case(shape, outputs, groups, *settings, stable=False):
    case, window = Case(), window_of(len(shape) - 2, *settings)
    size = tuple(
        int((n + 2 * p - d * (k - 1) - 1) / s) + 1
        for n, k, s, p, d in zip(shape[2:], *window, strict=True)
    )
    x = case.input(shape, last=shape[1] > 3)
    w = case.input((outputs, shape[1] // groups, *window.kernel), stable=stable)
    return case, x, w, fn.convolution(x, w, window, groups, size)


@pytest.mark.parametrize("settings", CONVOLUTIONS, ids=str)
def test_convolution_and_its_gradients(tuned_device, settings):
    case, x, w, y = convolution_case(*settings)
    y, dx, dw = case.with_gradients(y, x, w)
    case.check(tuned_device, [y, dx, dw])
    case.check(tuned_device, fn.where(x > 0, dx, 0), [(w, w - 0.01 * dw)])


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_slices_that_lack_only_alignment(tuned_device, dtype):
    case = Case()
    x = case.input((2, 16, 3, 5), case.random.integers(-9, 9, (2, 16, 3, 5)), last=True)
    stored = (x * 2).astype(dtype)
    padded = fn.pad(stored, (0, 8, 0, 0), (2, 32, 3, 5))
    shifts = [padded.slice(1, n, n + 16) * n for n in (1, 6, 8, 11, 15, 16)]
    case.check(tuned_device, sum(shifts[1:], shifts[0]), tolerance=0)


@pytest.mark.parametrize("settings", CONVOLUTIONS, ids=str)
def test_convolution_with_folded_weights_and_an_epilogue(tuned_device, settings):
    case, _, _, y = convolution_case(*settings, stable=True)
    per_channel = (y.shape[1],) + (1,) * (y.ndim - 2)
    mean, scale, shift = (case.input(per_channel, stable=True) for _ in range(3))
    residual = case.input(y.shape, last=True) * 3
    # Through a sum, the residual is stored, and so can be overwritten in place.
    total = (residual * residual).sum()
    y = fn.relu((y - mean) * scale + shift + residual)
    case.check(tuned_device, [fn.concatenate([residual.slice(1, 0, 1), y], 1), total])


POOLS = [
    ((2, 20, 24, 24), (12, 12), 2, 2),
    ((2, 67, 13, 14), (6, 7), 3, 2),
    ((1, 32, 9, 7), (9, 7), 3, 1, 1),
    ((3, 3, 8, 11), (5, 4), (3, 2), (2, 3), (1, 0)),
    ((2, 5, 5, 5), (3, 3), 1, 3),
    ((1, 18, 20, 19), (1, 1), (20, 19), 1),
    ((2, 17, 5, 6, 7), (3, 3, 4), 2, 2),
    ((2, 4, 33), (11,), 5, 3, 2),
    ((1, 18, 14, 11), (3, 2), (12, 10), 1),
    ((2, 17, 9, 8), (9, 8), 9, 1, 4),
    ((2, 3, 260, 1), (1, 1), (260, 1), 1),
    ((1, 8, 9, 1), (4, 1), (3, 1), 2),
    ((1, 18, 30, 21), (3, 3), (19, 9), 9, 2),
    ((2, 2, 5, 6, 7), (3, 2, 7), (3, 2, 1), (2, 6, 1), (1, 0, 0)),
]


@pytest.mark.parametrize("settings", POOLS, ids=str)
def test_pooling_and_its_gradients(tuned_device, settings):
    shape, size, *rest = settings
    case, window = Case(), window_of(len(size), *rest)
    # Few distinct values, so that there are ties.
    x = case.input(shape, case.random.integers(-3, 4, shape), last=shape[1] > 4)
    largest, taps = fn.max_pool(x, window, size)
    case.check(tuned_device, largest)
    largest, dx = case.with_gradients(largest, x)
    case.check(tuned_device, [largest, taps, fn.where(x > 0, dx, 0)])
    case.check(tuned_device, case.with_gradients(fn.sum_pool(x, window, size) * 0.25, x))
