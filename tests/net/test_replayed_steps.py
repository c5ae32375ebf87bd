"""A solver's step on a large net stores few blobs. A script must not be able to tell."""

import numpy as np
import pytest

import caffe
from recaffe.net.plans import planner
from tests.support import training as t
from tests.support.numbers import assert_close
from tests.support.pycaffe import in_place, noise


def everything(net):
    return {
        f"{name} {part}": getattr(blob, part).copy()
        for name, blob in net.blobs.items()
        for part in ("data", "diff")
    }


def change_weights_then_read(solver):
    for weights in solver.net.params.values():
        weights[0].data[...] = noise(weights[0].shape)
    solver.test_nets[0].forward()
    return everything(solver.net)


def hold_a_view(solver):
    view = solver.net.blobs["a1"].diff
    solver.step(2)
    return {"view": view.copy(), "other": solver.net.blobs["b2"].data.copy()}


def forward_then_read(solver):
    solver.net.forward()
    return everything(solver.net)


def backward_again(solver):
    solver.net.blobs["out"].diff[...] = 1
    solver.net.backward(start="out")
    return everything(solver.net)


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        (change_weights_then_read, {}),
        (change_weights_then_read, {"iter_size": 2}),
        (hold_a_view, {}),
        (forward_then_read, {}),
        (backward_again, {}),
    ],
)
def test_scripts_see_what_they_would_if_all_were_stored(
    workdir, device, monkeypatch, script, fields
):
    body = t.residual().replace(
        'layer { name: "mean"', in_place("Dropout", "drop", "b") + 'layer { name: "mean"'
    )
    t.small_project(body)
    path, found = t.write_solver(test_iter=1, test_interval=100, **fields), []
    for least in (1 << 40, 0):
        monkeypatch.setattr(planner, "LEAST_REPLAYED", least)
        solver = caffe.get_solver(path)
        solver.step(2)
        blob = solver.net.blobs["a1"]
        assert blob.data_memory.is_deferred == blob.diff_memory.is_deferred == (least == 0)
        found.append(script(solver))
    for name, expected in found[0].items():
        assert np.isfinite(expected).all()
        assert_close(found[1][name], expected, 1e-4, name)
