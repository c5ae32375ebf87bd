"""Depthwise and narrow groups, thin deconvolutions and channel shuffles, against the reference."""

import pytest

from recaffe.backends.base import Options
from recaffe.graph import functions as fn
from tests.backends import test_ops as ops
from tests.backends.cpu.test_precision import kernel_names
from tests.backends.harness import Case

# The kernel that should run, the processor's limit and threads, and `convolution_case`'s settings.
GROUPED = [
    ("depthwise", None, 16, ((1, 200, 7, 7), 200, 200, 3, 1, 1)),
    ("depthwise", None, 2, ((2, 19, 9, 20), 19, 19, 3, 2, 1)),
    ("depthwise", None, 2, ((1, 3, 6, 5), 3, 3, (1, 2))),
    ("depthwise", "avx2", 3, ((1, 21, 3, 9), 21, 21, 3, 1, 4, 3)),
    ("narrow groups", None, 2, ((2, 24, 5, 11), 24, 6, 3, 1, 1)),
    ("narrow groups", "sse4", 2, ((1, 6, 9, 9), 6, 3, 3, 2, 1)),
    ("direct", None, 2, ((1, 48, 9, 9), 48, 6, 3, 2, 1)),
    ("direct", None, 2, ((1, 6, 9, 9), 12, 6, 3, 2, 1)),
]


@pytest.mark.parametrize(("kernel", "limit", "threads", "settings"), GROUPED, ids=str)
def test_groups(use_cpu, poisoned_memory, kernel, limit, threads, settings):
    use_cpu(limit, threads)
    poisoned_memory()
    case, _, _, y = ops.convolution_case(*settings, stable=True)
    y = fn.minimum(y + case.input((y.shape[1], 1, 1), stable=True), 2)
    case.check("cpu", y)
    assert any(kernel in name for name in kernel_names(case, y, Options()))
    # Here the result replaces an operand, so a pixel that was computed twice would show.
    ops.test_convolution_with_folded_weights_and_an_epilogue("cpu", settings)


@pytest.mark.parametrize(("groups", "kernel", "stride", "pad"), [(1, 9, 3, 3), (2, (2, 5), 2, 0)])
def test_a_deconvolution_to_few_channels(groups, kernel, stride, pad):
    case, window = Case(), ops.window_of(2, kernel, stride, pad)
    x, w = case.input((2, 12, 7, 9), last=True), case.input((12, 3, *window.kernel), stable=True)
    size = tuple((n - 1) * stride + k - 2 * pad for n, k in zip((7, 9), window.kernel, strict=True))
    case.check("cpu", fn.deconvolution(x, w, window, groups, size))


@pytest.mark.parametrize(
    ("groups", "length", "joined"), [(2, 58, True), (3, 16, False), (8, 17, True)]
)
def test_a_channel_shuffle_has_its_own_kernel(groups, length, joined):
    case = Case()
    x = case.input((2, groups * length, 5, 3), last=True)
    if joined:
        x = fn.concatenate([case.input((2, length, 5, 3), last=True) for _ in range(groups)], 1)
    y = x.reshape((2, groups, length, 5, 3)).permute((0, 2, 1, 3, 4)).reshape(x.shape)
    case.check("cpu", y, tolerance=0)
    assert "shuffle" in kernel_names(case, y, Options())


def test_squeeze_and_excite_scales_in_the_convolutions_epilogue(use_cpu):
    use_cpu(None, 1)
    case, _, _, y = ops.convolution_case((2, 16, 9, 8), 40, 1, 1, stable=True)
    y = y + case.input((40, 1, 1), stable=True)
    gate = fn.sigmoid(fn.sum_pool(y, ops.window_of(2, (9, 8)), (1, 1)) / 72)
    y = fn.relu(y * gate + case.input(y.shape, last=True))
    case.check("cpu", y)
    assert not any("map" in name for name in kernel_names(case, y, Options()))
