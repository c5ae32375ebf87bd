"""Callers of one model run side by side, and `stream` keeps them all busy."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import recaffe
from recaffe import FileError, UsageError, backends
from recaffe.backends.cpu.compiler import CpuBackend
from recaffe.codegen.target import host_target
from recaffe.cores import thread_count
from tests.support.numbers import assert_close
from tests.support.pycaffe import build, conv, fc, given, in_place, layer, noise, pool

NET = (
    given("data", 1, 3, 48, 48),
    conv("a", "data"),
    in_place("ReLU", "r", "a"),
    conv("b", "a"),
    pool("p", "b", "pool: AVE global_pooling: true"),
    fc("f", "p"),
)


@pytest.fixture
def four_cores(monkeypatch):
    """The CPU, whatever this machine has."""
    backend, select = CpuBackend(host_target(), 4), backends.select
    monkeypatch.setattr(backends, "select", lambda n=None: backend if n == "cpu" else select(n))
    return backend


def load(folder, parts=NET, **keywords):
    build(folder, *parts, device="reference").save(folder / "weights")
    return recaffe.load(folder / "net.prototxt", folder / "weights", **keywords)


def contexts(model, count):
    """So many of its contexts, held at the same time."""
    if not count:
        return []
    return model._loaded.with_context(lambda held: [held, *contexts(model, count - 1)])


def test_callers_get_the_bits_that_one_alone_gets(tmp_path, four_cores):
    model = load(tmp_path, device="cpu")
    inputs = [noise((1 + seed % 3, 3, 48, 40 + seed % 2), seed) for seed in range(24)]
    expected = [model(x) for x in inputs]
    assert len(set(contexts(model, 4))) == 4
    with ThreadPoolExecutor(7) as callers:
        for result, wanted in zip(callers.map(model, inputs * 10), expected * 10, strict=True):
            assert np.array_equal(result, wanted)
    assert model._loaded._count == 4


def test_a_further_caller_allocates_no_weights_and_compiles_nothing(
    tmp_path, four_cores, monkeypatch
):
    wide = conv("c", "data", 256)
    model = load(tmp_path, (given("data", 1, 256, 4, 4), wide), device="cpu")
    x, sizes = {"data": noise((1, 256, 4, 4))}, []
    expected = model(**x)
    allocate = four_cores.allocate
    monkeypatch.setattr(four_cores, "allocate", lambda size: sizes.append(size) or allocate(size))
    monkeypatch.setattr("recaffe.backends.cpu.compiler.lower", None)
    for context in contexts(model, 3)[1:]:
        assert np.array_equal(context.run(x, ["c"])["c"], expected)
    assert 0 < sum(sizes) < 4 * 256 * 256 * 9 // 10


@pytest.mark.parametrize(
    ("limits", "sizes"),
    [
        ([4], [4]),
        ([2], [2]),
        ([4, 4], [2, 2]),
        ([4, 1], [3, 1]),
        ([4] * 3, [1, 1, 2]),
        ([4] * 5, [1] * 5),
    ],
)
def test_the_cores_are_shared_out_and_never_oversubscribed(four_cores, monkeypatch, limits, sizes):
    pool, seen, waiting = four_cores.pool, [], list(limits)

    def start_the_next(*_):
        if waiting:
            pool.run(0, 0, 0, waiting.pop(0))
        else:
            seen.extend(pool.team_sizes())

    monkeypatch.setattr(pool, "_lead", start_the_next)
    start_the_next()
    assert seen == sizes


def test_threads_limits_one_call(tmp_path, four_cores, monkeypatch):
    model, seen, lead = load(tmp_path, device="cpu", threads=2), set(), four_cores.pool._lead
    pool = four_cores.pool
    monkeypatch.setattr(pool, "_lead", lambda *a: (seen.update(pool.team_sizes()), lead(*a)))
    x = noise((2, 3, 48, 48))
    result = model(x)
    assert seen == {2}
    reference = recaffe.load(tmp_path / "net.prototxt", tmp_path / "weights", device="reference")
    assert_close(result, reference(x))


def test_a_net_that_remembers_has_one_context(tmp_path, four_cores):
    lstm = layer("LSTM", "h", "x cont", None, "recurrent_param { num_output: 2 }")
    model = load(tmp_path, (given("x", 1, 1, 3), given("cont", 1, 1), lstm), device="cpu")
    assert model._loaded.most_callers == 1
    assert load(tmp_path, device="cpu")._loaded.most_callers == 4


def test_planning_leaves_the_collector_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "disable", None)
    assert load(tmp_path, device="cpu")(noise((1, 3, 9, 9))).shape == (1, 3)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_stream_gives_what_calls_give_in_order(tmp_path, device, batch):
    model, random = load(tmp_path, scale=1 / 255), np.random.default_rng(0)
    items = [random.integers(256, size=(20 + n, 30, 3), dtype=np.uint8) for n in range(11)]
    items[4], items[9] = noise((2, 3, 9, 9)), noise((1, 3, 48, 48))
    expected = [model(item) for item in items]
    items[9] = {"data": items[9]}
    for result, wanted in zip(model.stream(items, batch=batch), expected, strict=True):
        assert_close(result, wanted)


def test_a_stream_reads_only_a_little_ahead_and_copies_a_reused_array(tmp_path):
    model = load(tmp_path, (given("data", 1, 1), layer("Power", "out", "data")))
    frame, taken = np.zeros((1, 1), np.float32), itertools.count()

    def camera():
        for number in taken:
            frame[...] = number
            yield frame

    results = [result.item() for result in itertools.islice(model.stream(camera()), 200)]
    assert results == list(range(200))
    assert next(taken) <= 200 + 4 * thread_count() + 8


def test_a_streams_errors_come_in_their_turn(tmp_path):
    model, good = load(tmp_path, scale=1), np.zeros((9, 9, 3), np.uint8)
    results = list(model.stream([good, "absent.png", good], batch=2, return_exceptions=True))
    assert [type(result) for result in results] == [np.ndarray, FileError, np.ndarray]
    stream = model.stream([good, "absent.png", good])
    assert next(stream).shape == (1, 3)
    with pytest.raises(FileError):
        next(stream)

    def failing():
        yield from [good] * 3
        raise KeyError

    stream = model.stream(failing(), batch=2)
    assert len(list(itertools.islice(stream, 3))) == 3
    with pytest.raises(KeyError):
        next(stream)
    with pytest.raises(UsageError, match="batch must be"):
        next(model.stream([good], batch=0))


def test_a_failed_call_gives_its_context_back(tmp_path):
    model = load(tmp_path, device="reference")
    with pytest.raises(recaffe.ShapeError):
        model(noise((1, 2, 9, 9)))
    other = threading.Thread(target=model, args=[noise((1, 3, 9, 9))], daemon=True)
    other.start()
    other.join(60)
    assert not other.is_alive()
