import numpy as np
import pytest

from recaffe.backends.cpu.team import ThreadPool
from recaffe.backends.host import HostBackend


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_the_team_copies_large_arrays_exactly(use_cpu, monkeypatch, axes):
    backend = use_cpu(None, 7)
    monkeypatch.setattr(ThreadPool, "is_awake", lambda _: True)
    monkeypatch.delattr(HostBackend, "upload")
    monkeypatch.delattr(HostBackend, "download")
    values = np.random.default_rng(0).standard_normal((1, 67, 41, 51), np.float32)
    view = backend.empty(values.shape)
    backend.upload(view, values)
    expected = values.transpose(axes)
    guarded = np.full(values.size + 64, 7, np.float32)
    backend.download(view.permute(axes), guarded[: values.size].reshape(expected.shape))
    np.testing.assert_array_equal(guarded, np.append(expected, [7] * 64))
