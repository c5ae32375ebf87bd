"""The threaded copy into pinned memory."""

import ctypes

import numpy as np
import pytest

from recaffe.backends.gpu import staging


@pytest.mark.parametrize("size", [0, 5, 256 << 10, (3 << 20) + 77])
def test_exactly_the_source_is_copied(monkeypatch, size):
    monkeypatch.setattr(staging, "_BYTES_BEFORE_HELP", 0)
    source = np.random.default_rng(size).integers(1, 256, size + 3, np.uint8)[3:]
    target = np.zeros(size + 9, np.uint8)
    staging.copy(target, source)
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
    assert staging.copy(pinned, source, onward) == 700
    np.testing.assert_array_equal(device, source)
