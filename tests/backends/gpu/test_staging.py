"""The threaded copy into pinned memory."""

import ctypes

import numpy as np
import pytest

from recaffe.backends.gpu import staging
from recaffe.backends.host import HostMemory


@pytest.mark.parametrize("size", [0, 5, 256 << 10, (3 << 20) + 77])
@pytest.mark.parametrize(("copy", "start"), [("copy", 0), ("stage", 0), ("stage", 8)])
def test_exactly_the_source_is_copied(monkeypatch, size, copy, start):
    monkeypatch.setattr(staging, "_BYTES_BEFORE_HELP", 0)
    source = np.random.default_rng(size).integers(1, 256, size + 3, np.uint8)[3:]
    target = HostMemory(size + 17).bytes[start : start + size + 9]
    getattr(staging, copy)(target, source)
    np.testing.assert_array_equal(target, np.pad(source, (0, 9)))


@pytest.mark.parametrize("size", [5, (3 << 20) + 77])
def test_each_chunk_goes_onward_once_it_is_there(monkeypatch, size):
    monkeypatch.setattr(staging, "_BYTES_BEFORE_HELP", 0)
    source = np.random.default_rng(size).integers(1, 256, size, np.uint8)
    pinned, device, statuses = np.zeros_like(source), np.zeros_like(source), [0, 0, 700]

    @staging._Send
    def send(target, origin, count, stream):
        ctypes.memmove(target, origin, count * (stream == 7))
        return statuses.pop()

    onward = staging.Onward(ctypes.cast(send, ctypes.c_void_p).value, device.ctypes.data, 7)
    assert staging.stage(pinned, source, onward) == 700
    np.testing.assert_array_equal(device, source)


def test_floats_are_halved_as_numpy_rounds_them(monkeypatch):
    monkeypatch.setattr(staging, "_BYTES_BEFORE_HELP", 0)
    monkeypatch.setattr(staging, "_CHUNK_BYTES", 256 << 10)
    random = np.random.default_rng(0)
    floats = (random.standard_normal(300_032) * 10 ** random.uniform(-9, 6, 300_032)).astype("f4")
    floats[:3] = np.nan, -np.inf, 2049
    if not staging.can_halve(floats):
        pytest.skip("this processor has no F16C")
    assert not staging.can_halve(floats[1:])
    device = np.zeros(floats.size, np.float16)
    send = staging._Send(lambda target, origin, count, _: not ctypes.memmove(target, origin, count))
    onward = staging.Onward(ctypes.cast(send, ctypes.c_void_p).value, device.ctypes.data, 0)
    assert not staging.stage(HostMemory(device.nbytes).bytes, floats.view("u1"), onward, True)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(device, floats.astype(np.float16))
