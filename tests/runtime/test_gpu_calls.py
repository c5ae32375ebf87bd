"""The way to and from a GPU: DLPack, bytes, divided batches and batches in flight."""

import numpy as np
import pytest

import recaffe
from recaffe import DivergenceError, UsageError
from recaffe.backends.cuda import device
from recaffe.backends.gpu import staging
from recaffe.runtime import parts
from recaffe.runtime.context import ExecutionContext
from tests.backends.cuda.conftest import (  # noqa: F401 (fixtures)
    _emulator,
    cuda,
    emulated,
    install,
    real,
)
from tests.support import pycaffe as p
from tests.support.numbers import assert_close

SHAPE = (4, 3, 5, 6)
NET = p.conv("conv", "data", 8, 1), p.in_place("ReLU", "relu", "conv"), p.fc("out", "conv")


class Emulated:
    """A host array that claims to be on cuda:0, which is where the emulator looks for it."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__

    def __dlpack_device__(self):
        return 2, 0


@pytest.fixture
def models(cuda, tmp_path):  # noqa: F811
    """`models(layers)` is that net on the GPU, and on the reference."""

    def load(layers=NET, precision="float32", **keywords):
        net = p.build(tmp_path, p.given("data", *SHAPE), *layers, device="reference")
        net.save(str(tmp_path / "net.caffemodel"))
        paths = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
        return (
            recaffe.load(*paths, device="cuda:0", precision=precision, **keywords),
            recaffe.load(*paths, device="reference", **keywords),
        )

    return load


@pytest.fixture
def to_gpu(cuda):  # noqa: F811
    """`to_gpu(array, view)` is `view` of a copy of the array on the GPU."""
    if cuda.runtime.model == "Emulator":
        return lambda array, view=lambda x: x: Emulated(view(array.copy()))
    torch = pytest.importorskip("torch")
    return lambda array, view=lambda x: x: view(torch.from_numpy(array).cuda())


def pictures(count, size=SHAPE[2:]):
    return np.random.default_rng(0).integers(256, size=(count, *size, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("array", "view"),
    [
        (p.noise(SHAPE), lambda x: x),
        (p.noise(SHAPE), lambda x: x[1:]),
        (p.noise((2, 6, 5, 3)), lambda x: x.swapaxes(1, 3)),
        (p.noise(SHAPE), lambda x: x[::2]),
        (p.noise(SHAPE).astype(np.float16), lambda x: x),
        (pictures(2, (7, 9)), lambda x: x),
    ],
    ids=["dense", "misaligned", "transposed", "spaced", "halves", "pictures"],
)
def test_arrays_on_the_gpu_give_results_there(models, to_gpu, array, view):
    model, exact = models(mean=100, crop=SHAPE[2:])
    results = [model(to_gpu(array // n, view)) for n in (1, 2, 3)]
    for n, result in enumerate(results, 1):
        assert result.__dlpack_device__() == (2, 0)
        assert_close(np.asarray(result), exact(view(array // n)))
    assert_close(model(view(array)), exact(view(array)))


@pytest.mark.gpu
@pytest.mark.parametrize("cuda", ["real"], indirect=True)
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_other_libraries_take_a_result_without_a_copy(models, to_gpu, name):
    (model, exact), library = models(), pytest.importorskip(name)
    result = model(library.from_dlpack(to_gpu(p.noise(SHAPE))))
    tensor = library.from_dlpack(result)
    tensor += 1
    assert_close(np.asarray(result), exact(p.noise(SHAPE)) + 1)


def test_what_a_gpu_array_cannot_be_is_said(models, to_gpu):
    model, exact = models(mean=100)
    with pytest.raises(UsageError, match=r"input 'data'.*another device than.*reference"):
        exact(to_gpu(p.noise(SHAPE)))
    with pytest.raises(UsageError, match=r"input 'data': the array is float64; convert it"):
        model(to_gpu(np.zeros(SHAPE)))
    with pytest.raises(UsageError, match=r"not resized.*\(9, 9, 3\)"):
        model(to_gpu(pictures(1, (9, 9))))


def test_bytes_in_caffes_order_are_numbers(models):
    (model, exact), planes = models(), pictures(4).transpose(0, 3, 1, 2)
    for array in (planes, planes + np.float32(0.5), planes[:2]):
        assert_close(model(array), exact(np.float32(array)))


@pytest.fixture
def starts(monkeypatch):
    """The size of each batch that is started. Any batch is large enough to be divided."""
    monkeypatch.setattr(parts, "LEAST_BYTES", 1)
    sizes, start = [], ExecutionContext._start

    def noting(self, inputs, names):
        sizes.extend(len(inputs["data"]) for _ in range("data" in inputs))
        return start(self, inputs, names)

    monkeypatch.setattr(ExecutionContext, "_start", noting)
    return sizes


@pytest.mark.parametrize(
    ("last", "sizes"),
    [
        (p.layer("Softmax", "prob", "out"), [2, 2]),
        (p.layer("Softmax", "prob", "out", None, "softmax_param { axis: 0 }"), [4]),
        (p.layer("Reshape", "flat", "out", None, "reshape_param { shape { dim: [4, 3] } }"), [4]),
        (p.layer("Reshape", "flat", "out", None, "reshape_param { shape { dim: [-1, 6] } }"), [4]),
    ],
    ids=["apart", "mixed", "fixed", "paired"],
)
def test_a_batch_is_divided_only_if_its_samples_are_independent(models, starts, last, sizes):
    model, exact = models([*NET, last])
    assert_close(model(p.noise(SHAPE)), exact(p.noise(SHAPE)))
    assert starts == sizes


@pytest.mark.parametrize(
    ("precision", "first", "is_halved"),
    [("fp16", [], True), ("fp16", [p.in_place("TanH", "t", "data")], False), ("bf16", [], False)],
)
def test_floats_cross_the_bus_as_halves_only_if_no_bit_changes(
    models,
    cuda,  # noqa: F811
    monkeypatch,
    precision,
    first,
    is_halved,
):
    model, _ = models([*first, NET[0], p.pool("p", "conv", "global_pooling: true")], precision)
    # More than one chunk, for a real bus.
    array = p.noise((16, 3, 320, 320) if cuda.runtime.model != "Emulator" else (2, 3, 112, 112))
    wanted, answers, can_halve = model(array), [], staging.can_halve
    monkeypatch.setattr(device, "_LEAST_HALVED_BYTES", 0)
    monkeypatch.setattr(staging, "_BYTES_BEFORE_HELP", 0)
    monkeypatch.setattr(staging, "can_halve", lambda x: answers.append(x) or can_halve(x))
    assert not np.array_equal(model(array * 2), wanted)
    assert np.array_equal(model(array), wanted)
    assert bool(answers) == is_halved
    if is_halved:
        array[1, 1, 1, 1] = 1e6
        with pytest.raises(DivergenceError, match="layer 'conv' overflows"):
            model(array)


def test_an_overflow_in_an_early_part_is_named(models, starts):
    (model, _), array = models(precision="fp16"), p.noise(SHAPE)
    array[0] = 1e6
    with pytest.raises(DivergenceError, match="layer 'conv' overflows"):
        model(array)


@pytest.mark.parametrize("kind", ["floats", "pictures"])
@pytest.mark.parametrize("place", [0, 2, 3])
def test_an_overflow_in_a_stream_is_named_at_its_item(models, kind, place):
    model, exact = models(precision="fp16", scale=1000)
    items = np.zeros((4, *SHAPE), np.float32) if kind == "floats" else pictures(4) * 0
    items[place] = 1e6 if kind == "floats" else 255
    results = []
    with pytest.raises(DivergenceError, match="overflows FP16"):
        results.extend(model.stream(items))
    for result, item in zip(results, items[:place], strict=True):
        assert_close(result, exact(item), 1e-2)


def test_an_overflow_to_minus_infinity_alone_is_named(models):
    ones = "convolution_param { num_output: 8 kernel_size: 1 weight_filler { value: 1 } }"
    model, _ = models([p.layer("Convolution", "conv", "data", None, ones)], "fp16")
    with pytest.raises(DivergenceError, match="layer 'conv' overflows"):
        model(np.full(SHAPE, -1e5, np.float32))


def test_a_stream_keeps_its_order_while_the_source_reuses_its_arrays(models):
    model, exact = models(mean=100)
    items = [
        *pictures(5),
        *pictures(2, (9, 9)),
        p.noise(SHAPE),
        *pictures(6).reshape(3, 2, 5, 6, 3),
    ]

    def source():
        places = {item.shape: np.empty_like(item) for item in items}
        for item in items:
            places[item.shape][...] = item
            yield places[item.shape]
        yield items[0]
        raise OSError("the camera is gone")

    results = []
    with pytest.raises(OSError, match="camera"):
        results.extend(model.stream(source(), batch=2))
    for result, item in zip(results, [*items, items[0]], strict=True):
        assert_close(result, exact(item))


def test_a_stream_starts_a_batch_before_it_waits_for_the_last(models, starts):
    next(models()[0].stream(p.noise((9, *SHAPE))))
    assert starts == [4, 4]


@pytest.mark.gpu
def test_a_device_too_full_for_landings_still_takes_its_input(real, monkeypatch):  # noqa: F811
    import cupy

    from recaffe.backends.cuda import transfers

    refused = []

    def refuse(size):
        refused.append(size)
        return cupy.cuda.Memory(1 << 50)

    monkeypatch.setattr(real.runtime._transfers, "_landings", transfers._ring(1, refuse))
    array, view, busy = p.noise((1 << 20,)), real.empty((1 << 20,)), real.empty((1 << 28,))
    for _ in range(200):
        real.copy(busy.box((0,), (1 << 27,)), busy.box((1 << 27,), (1 << 27,)))
    real.upload(view, array)
    real.download(view, result := np.empty_like(array))
    assert refused and np.array_equal(result, array)
