"""Running one of the self-check's nets: against the reference, or against the clock."""

from __future__ import annotations

import statistics
import time

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Options
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from recaffe.workflows.self_check.nets import Trial

_LEAST_PASSES, _LEAST_SECONDS = 3, 0.5


def largest_error(trial: Trial, device: str, options: Options) -> float:
    """The worst relative error among the output and all gradients. NaN counts as infinite."""
    expected = _results(_prepared(trial, "reference", Options()))
    actual = _results(_prepared(trial, device, options))
    pairs = zip(actual, expected, strict=True)
    errors = [np.abs(ours - wanted).max() / np.abs(wanted).max() for ours, wanted in pairs]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def milliseconds(trial: Trial, device: str, options: Options) -> float:
    """The median time of a pass, once it is compiled."""
    net = _prepared(trial, device, options)
    _run(net)
    times: list[float] = []
    while len(times) < _LEAST_PASSES or sum(times) < _LEAST_SECONDS:
        started = time.perf_counter()
        _run(net)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def _prepared(trial: Trial, device: str, options: Options) -> Net:
    """The net, with the same weights, input and output gradient on every device."""
    model, random = trial.model(), np.random.default_rng(0)
    model.definition.force_backward = trial.trains
    phase = pb.TRAIN if trial.trains else pb.TEST
    seed = np.random.SeedSequence(0)
    net = Net(model, phase, device=device, options=options, exposes_blobs=trial.trains, seed=seed)
    # Every precision holds these exactly, so all devices agree on which of two is larger.
    net.blobs["x"].assign(random.integers(-128, 128, trial.shape).astype(np.float32) / 64)
    if trial.trains:
        output = net.blobs["y"]
        output.diff_memory.assign(random.standard_normal(output.shape, np.float32))
    return net


def _run(net: Net) -> None:
    net.forward()
    if net.training:
        net.clear_weight_diffs()
        net.backward()
    net.backend.synchronize()


def _results(net: Net) -> list[NDArray[np.float32]]:
    _run(net)
    learned = [each.blob for each in net.learnables if each.lr_mult]
    with_gradients = [net.blobs["x"], *learned] if net.training else []
    return [net.blobs["y"].read(), *(blob.diff_memory.copy(blob.shape) for blob in with_gradients)]
