"""Every algorithm, vector width and way of sharing out work, against the reference."""

import numpy as np
import pytest

from recaffe.backends.base import Options
from recaffe.backends.cpu import algorithms
from recaffe.backends.cpu.compiler import CpuBackend
from recaffe.backends.cpu.kernels import scheduling
from recaffe.backends.cpu.kernels.launch import Machine
from recaffe.codegen.jit import Jit, Kernel, Loaded, compile_kernel
from recaffe.codegen.target import Target, host_target
from recaffe.graph import functions as fn
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function
from tests.backends import test_ops as ops
from tests.backends.harness import Case


def force(monkeypatch, outputs):
    every = algorithms.candidates
    used = []

    def only(machine, problem):
        used.append(problem.direction)
        return [next(c for c in every(machine, problem) if c.outputs == outputs)]

    monkeypatch.setattr(algorithms, "candidates", only)
    return used


WINOGRAD = [(3, n) for n in (0, 2, 4, 5, 6)] + [(5, n) for n in (0, 2, 3, 4)]


@pytest.mark.parametrize(("kernel", "outputs"), WINOGRAD)
@pytest.mark.parametrize(
    ("shape", "columns", "groups", "pad"),
    [((3, 19, 43, 38), 37, 1, 1), ((1, 96, 9, 7), 160, 2, 5), ((2, 512, 7, 8), 24, 1, 0)],
    ids=str,
)
def test_each_winograd_size(monkeypatch, kernel, outputs, shape, columns, groups, pad):
    used = force(monkeypatch, outputs)
    case, x, w, y = ops.convolution_case(shape, columns, groups, kernel, 1, pad)
    # As after a ReLU. A mean away from zero is harder on the transforms.
    case.arrays[x] = np.maximum(case.arrays[x], 0)
    case.check("cpu", case.with_gradients(y, x, w))
    assert set(used) == {"forward", "data", "weights"}


def random_convolution(random):
    def pick(*choices):
        return int(random.choice(choices))

    rank = pick(1, 2, 2, 2, 3)
    if pick(0, 1):
        window = (pick(3, 3, 5),) * rank, 1, pick(0, 1, 2), 1
    else:
        window = tuple(
            tuple(pick(*c) for _ in range(rank))
            for c in ((1, 2, 3, 4), (1, 1, 2, 3), (0, 1, 3), (1, 1, 2))
        )
    channels, columns, groups = pick(1, 3, 5, 16, 23, 48), pick(1, 7, 16, 33, 80), pick(1, 1, 2)
    if not pick(0, 1, 1, 1):
        channels, columns, groups = 1, 1, pick(2, 17, 40)
    size = [pick(7, 8, 11, 23 if rank < 3 else 9) for _ in range(rank)]
    return ((pick(1, 2, 5), channels * groups, *size), columns * groups, groups, *window)


@pytest.mark.parametrize(("limit", "threads"), [(None, 1), (None, 7), ("avx2", 3), ("sse4", 2)])
@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(use_cpu, limit, threads, seed):
    use_cpu(limit, threads)
    settings = random_convolution(np.random.default_rng([seed, threads]))
    ops.test_convolution_and_its_gradients("cpu", settings)
    ops.test_convolution_with_folded_weights_and_an_epilogue("cpu", settings)


@pytest.mark.parametrize(
    "settings", [((4, 600, 15, 15), 200, 1, 3, 2, 1), ((9, 8, 90, 90), 8, 1, 1)]
)
def test_long_depths_are_taken_in_parts(settings):
    ops.test_convolution_and_its_gradients("cpu", settings)


@pytest.mark.parametrize(("limit", "threads"), [("avx2", 3), (None, 16)])
def test_the_other_kernels(use_cpu, limit, threads):
    use_cpu(limit, threads)
    for settings in ops.POOLS[:5]:
        ops.test_pooling_and_its_gradients("cpu", settings)
    for sizes in ops.PRODUCTS:
        ops.test_matrix_product("cpu", sizes, transposed=True)
    ops.test_large_reductions("cpu", (3, 70, 41, 39), last=True)
    ops.test_views_and_assembly("cpu", last=False)
    ops.test_gather_and_scatter("cpu", last=True)
    ops.test_random("cpu")


def small_net():
    case = Case()
    x, window = case.input((4, 3, 30, 30)), ops.window_of(2, 3, 1, 1)
    weights = [case.input(shape) for shape in ((32, 3, 3, 3), (32, 32, 3, 3), (32, 1, 3, 3))]
    y = x
    for w, groups in zip(weights, (1, 1, 32), strict=True):
        y = fn.tanh(fn.convolution(y, w, window, groups, (30, 30)) * 0.1)
    rows = fn.max_pool(y, ops.window_of(2, 2, 2), (15, 15))[0].reshape((4, 7200))
    weights.append(case.input((10, 7200)))
    loss = fn.log(fn.exp(rows @ weights[-1].transpose() * 0.01).sum([1]))
    return case, prune(Function(list(case.arrays), case.graph.nodes, [loss])), weights


def training_function():
    case, forward, weights = small_net()
    outputs = case.with_gradients(forward.outputs[0], *weights)
    return case, prune(Function(list(case.arrays), case.graph.nodes, outputs))


@pytest.mark.parametrize("rows", [64, 65, 546, 2000])
def test_a_sum_of_like_rows_does_not_drift(use_cpu, rows):
    """As global pooling's gradient is. One running total of 2,000 is off by 3e-5."""
    use_cpu(None, 1)
    case, row = Case(), np.linspace(1, 2, 40, dtype=np.float32)
    x = case.input((rows, 40), row)
    function = Function([x], case.graph.nodes, [x.sum([0]), (x * 2).sum([0])])
    once, twice, _ = case.run("cpu", function)
    assert np.abs(once / (np.float64(row) * rows) - 1).max() < 2e-6
    assert np.array_equal(twice, 2 * once)


def test_the_same_threads_give_the_same_bits(use_cpu):
    use_cpu(threads=7)
    case, function = training_function()
    first = case.run("cpu", function)
    for _ in range(5):
        for actual, expected in zip(case.run("cpu", function), first, strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("target", "elf_machine"),
    [
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon"), 183),
        (Target("x86_64-pc-windows-msvc-elf", "skylake-avx512", "+avx512bw"), 62),
    ],
    ids=["arm", "windows"],
)
def test_kernels_compile_for_other_platforms(monkeypatch, target, elf_machine):
    """They are planned and compiled, but cannot be run here."""
    compiled = {}
    backend = CpuBackend(host_target(), 1)
    backend.machine = Machine(target, 4)

    def load(jit, kernel):
        if kernel not in compiled:
            compiled[kernel] = compile_kernel(kernel, target, "kernel")
        return Loaded(0, tuple(compiled[kernel][0]))

    monkeypatch.setattr(Jit, "load", load)
    _, function = training_function()
    backend.compiler(Options()).compile(function, [backend.empty(v.shape) for v in function.inputs])
    for template in (scheduling.lead, scheduling.follow):
        load(None, Kernel(template))
    templates = {kernel.template.__name__ for kernel in compiled}
    assert {"tile_kernel", "transform_kernel", "outer_kernel", "window_kernel"} <= templates
    for _, code in compiled.values():
        assert int.from_bytes(code[18:20], "little") == elf_machine
        # Windows would have to supply this for a large stack frame.
        assert b"chkstk" not in code
