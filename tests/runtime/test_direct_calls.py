"""A model that is called again with the same sizes reads its caller's array where it lies."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from recaffe.backends.cpu.direct_call import CpuDirectCall
from recaffe.backends.host import SLACK
from tests.runtime.test_callers import NET, four_cores, load  # noqa: F401 (a fixture)
from tests.support.pycaffe import conv, fc, given, in_place, layer, noise, pool

SHAPE = 1, 3, 48, 48
START = given("data", *SHAPE)
NETS = {
    "usual": NET,
    "unpadded": (START, conv("a", "data", 20, 1), conv("b", "a")),
    "pooled": (START, pool("p", "data", "pool: MAX kernel_size: 3 stride: 2 pad: 1")),
    "product": (START, fc("f", "data")),
    "two outputs": (START, conv("a", "data", 40), layer("Softmax", "s", "data")),
    "in place": (START, in_place("ReLU", "r", "data"), conv("a", "data")),
}


@pytest.fixture
def direct_calls(monkeypatch):
    made, call = [], CpuDirectCall.__call__
    monkeypatch.setattr(CpuDirectCall, "__call__", lambda c, x: made.append(c) or call(c, x))
    return made


def assert_same(results, wanted):
    assert results.keys() == wanted.keys()
    assert all(np.array_equal(results[name], wanted[name]) for name in wanted)


@pytest.mark.parametrize("name", NETS)
@pytest.mark.usefixtures("four_cores")
def test_any_order_of_calls_gives_the_bits_of_a_first_call(tmp_path, direct_calls, name):
    model, other = (load(tmp_path, NETS[name], device="cpu", scale=1) for _ in range(2))
    random = np.random.default_rng(0)
    forms = [
        lambda: noise(SHAPE, random.integers(99)),
        lambda: noise((2, *SHAPE[1:]), random.integers(99)),
        lambda: noise(SHAPE, random.integers(99))[..., ::-1],
        lambda: random.integers(0, 256, (48, 48, 3), np.uint8),
        lambda: random.integers(0, 256, (48, 48, 3), np.uint8)[::-1],
        lambda: random.integers(0, 256, SHAPE, np.uint8),
    ]
    inputs = [form() for form in random.choice(forms, 16) for _ in range(random.integers(1, 6))]
    copies, results = [x.copy() for x in inputs], [model.run(x) for x in inputs]
    count = len(direct_calls)
    for x, copy, result in zip(inputs, copies, results, strict=True):
        other.run(noise((3, *SHAPE[1:])))
        assert_same(result, other.run(x))
        assert np.array_equal(x, copy)
    assert len(direct_calls) == count > 0


def test_a_net_that_remembers_is_never_called_directly(tmp_path, direct_calls):
    counting = "batch_norm_param { use_global_stats: false }"
    model = load(tmp_path, (START, layer("BatchNorm", "n", "data", None, counting)), device="cpu")
    for _ in range(4):
        model(noise(SHAPE))
    assert not direct_calls


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.parametrize("name", NETS)
def test_nothing_is_read_from_the_pages_around_an_array(tmp_path, direct_calls, name):
    model, x, page = load(tmp_path, NETS[name], device="cpu"), noise(SHAPE), mmap.PAGESIZE
    size = x.nbytes + SLACK + -(x.nbytes + SLACK) % page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    memory[:] = 0xFF
    for start in (0, page + size):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0)
    wanted, _ = model.run(x), model.run(x)
    for start in (page, page + size - x.nbytes - SLACK, page + size - x.nbytes):
        placed = memory[start : start + x.nbytes].view(np.float32).reshape(SHAPE)
        placed[...] = x
        assert_same(model.run(placed), wanted)
    assert len(direct_calls) == 3
