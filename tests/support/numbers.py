"""The one way that tests compare arrays."""

import numpy as np


def relative_error(actual, expected):
    """The largest absolute difference over the largest reference magnitude.

    It is infinite if either array holds NaN or infinity, or if a reference of zeros is missed.
    """
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if actual.shape != expected.shape:
        raise AssertionError(f"shape {actual.shape} is not the expected {expected.shape}")
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return np.inf
    difference = np.abs(actual - expected).max(initial=0)
    magnitude = np.abs(expected).max(initial=0)
    if difference == 0:
        return 0.0
    return float(difference / magnitude) if magnitude else np.inf


def assert_close(actual, expected, tolerance=1e-4, what="the array"):
    __tracebackhide__ = True
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if actual.shape != expected.shape:
        raise AssertionError(f"{what} has shape {actual.shape}, expected {expected.shape}")
    error = relative_error(actual, expected)
    if np.isfinite(error) and error <= tolerance:
        return
    with np.errstate(invalid="ignore"):
        worst = np.unravel_index(np.argmax(np.abs(actual - expected)), actual.shape)
    raise AssertionError(
        f"{what} has relative error {error:.3g}, above {tolerance:g}: at "
        f"{tuple(map(int, worst))} of {actual.shape} it is {actual[worst]:.8g}, "
        f"expected {expected[worst]:.8g}"
    )
