"""The threaded copy into pinned memory."""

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
