"""The checks that other tests rely on can fail."""

import numpy as np
import pytest

from tests.support.numbers import assert_close
from tests.support.oracle import OracleError


def test_error_is_relative_to_the_largest_reference():
    assert_close([100, 0.009], [100, 0], 1e-4)
    assert_close(np.zeros((0, 3)), np.zeros((0, 3)), 0)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([100, 0.011], [100, 0]),
        ([np.nan], [np.nan]),
        ([np.inf], [np.inf]),
        ([1e-30], [0]),
        ([[1]], [1]),
    ],
)
def test_differences_fail(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(actual, expected, 1e-4)


def test_the_oracle_answers_and_survives_an_abort(oracle, tmp_path):
    def double(array, path):
        import caffe

        return {"twice": array * 2, "sum": array.sum(), "path": path, "at": caffe.__file__}

    with pytest.raises(OracleError, match="ZeroDivisionError"):
        oracle.script("1 / 0")
    with pytest.raises(OracleError, match=r"(?s)died.*absent"):
        oracle.script("caffe.get_solver('absent')")
    answer = oracle.call(double, np.arange(3, dtype=np.float32), path=tmp_path)
    assert answer.pop("twice").tolist() == [0, 2, 4]
    assert answer.pop("at").startswith(str(oracle.root))
    assert answer == {"sum": 3, "path": str(tmp_path)}
