"""Random sequences of pycaffe actions must show the same numbers here as in real Caffe."""

import os
import random
from typing import NamedTuple

import numpy as np
import pytest

import caffe
from tests.support.numbers import assert_close
from tests.support.pycaffe import conv, fc, given, in_place, layer, pool, write

SESSIONS = int(os.environ.get("RECAFFE_SESSIONS", "5"))
GLOBAL = "pool: AVE global_pooling: true"


class Case(NamedTuple):
    text: str
    # Whether backward reads just the buffers that Caffe's does, and so agrees even on stale ones.
    any_backward: bool = True


CASES = {
    "chain": Case(
        given("data", 2, 3, 6, 6)
        + conv("c1", "data")
        + in_place("ReLU", "r1", "c1")
        + pool("p1", "c1")
        + conv("c2", "p1", 5)
        + layer("Sigmoid", "s2", "c2")
        + pool("p2", "s2", GLOBAL)
        + fc("f1", "p2", 6)
        + in_place("ReLU", "r2", "f1")
        + fc("f2", "f1")
        + layer("Softmax", "prob", "f2")
    ),
    "branches": Case(
        given("data", 2, 4, 5, 5)
        + in_place("ReLU", "r0", "data")
        + conv("a", "data")
        + conv("b", "data", kernel=1)
        + layer("Eltwise", "sum", "a b data")
        + in_place("ReLU", "r1", "sum")
        + layer("Concat", "joined", "sum a")
        + conv("side", "joined", 2, 1)
        + pool("p", "joined", GLOBAL)
        + layer("Reshape", "flat", "p", None, "reshape_param { shape { dim: 0 dim: -1 } }")
        + fc("out", "flat")
    ),
    "normalised": Case(
        given("data", 3, 2, 5, 5)
        + conv("c1", "data")
        + in_place("BatchNorm", "bn1", "c1")
        + in_place("Scale", "sc1", "c1", "scale_param { bias_term: true }")
        + in_place("ReLU", "r1", "c1")
        + conv("c2", "c1")
        + layer("BatchNorm", "bn2", "c2")
        + layer("Scale", "sc2", "bn2")
        + layer("Eltwise", "sum", "sc2 c1")
        + pool("p", "sum", GLOBAL)
        + fc("f", "p")
        + layer("TanH", "t", "f", None, "loss_weight: 0.5"),
        any_backward=False,
    ),
    "tied": Case(
        given("data", 2, 3, 4, 4)
        + conv("c1", "data", 3, settings='param { name: "w" } param { name: "b" }')
        + in_place("ReLU", "r1", "c1")
        + conv("c2", "c1", 3, settings='param { name: "w" } param { name: "b" }')
        + layer("Reshape", "rows", "c2", None, "reshape_param { shape { dim: 0 dim: 3 dim: -1 } }")
        + in_place("ReLU", "r2", "rows")
        + layer("Softmax", "prob", "rows")
    ),
}


def play(path, phase, actions, keywords):
    net = caffe.Net(str(path), phase, **keywords)
    layers, held, seen = list(net._layer_names), [], []

    def view(name, index, field):
        return getattr(net.blobs[name] if index is None else net.params[name][index], field)

    def fill(array, seed, positive=False):
        values = np.random.RandomState(seed).uniform(-1, 1, array.shape)
        array[...] = 1 + values / 2 if positive else values

    for number, (action, *what) in enumerate(actions):
        if action == "write":
            fill(view(*what), number, what[0].startswith("bn"))
        elif action == "read":
            seen.append((number, view(*what).copy()))
        elif action == "hold":
            held.append((what[0], view(*what)[1:]))
        elif action == "write held" and held:
            name, array = held[what[0] % len(held)]
            fill(array, number, name.startswith("bn"))
        elif action == "read held":
            seen += [(number, array.copy()) for _, array in held]
        elif action == "drop":
            held = held[what[0] :]
        elif action == "forward":
            outputs = net.forward(start=layers[what[0]], end=layers[what[1]])
            seen += [(number, outputs[name].copy()) for name in sorted(outputs)]
            del outputs
        elif action == "backward":
            net.backward(start=layers[what[1]], end=layers[what[0]])
        elif action == "clear":
            net.clear_param_diffs()
        elif action == "reshape":
            held, array = [], None
            net.blobs["data"].reshape(what[0], net.blobs["data"].shape[1], what[1], what[2])
            if what[3]:
                net.reshape()
                seen += [(number, np.array(list(blob.shape))) for blob in net.blobs.values()]
    return seen


def draw_actions(net, case, rng):
    last = len(net.layers) - 1
    weights = [(name, i) for name, blobs in net.params.items() for i in range(len(blobs))]
    data = [(name, None, "data") for name in net.blobs] + [(*w, "data") for w in weights]
    diffs = [(name, None, "diff") for name in net.blobs]
    # Caffe's BatchNorm leaves its statistics' diffs alone, and nothing reads them.
    diffs += [(*w, "diff") for w in weights if not w[0].startswith("bn")]
    new_input = [("write", "data", None, "data"), ("forward", 0, last)]
    new_diffs = [("write", name, None, "diff") for name in net.outputs]

    def layer_range():
        return sorted(
            rng.choice([0, last, rng.randint(0, last), rng.randint(0, last)]) for _ in "ab"
        )

    actions = [("write", *weight, "data") for weight in weights] + new_input
    # Some sessions never go backward, which is when the most is optimised away.
    kinds = ["write", "read", "read", "hold", "write held", "read held", "drop", "forward", "new"]
    kinds += ["reshape", *rng.choice([[], ["backward", "backward", "clear"]])]
    for kind in rng.choices(kinds, k=14):
        if kind in ("write", "read", "hold"):
            actions.append((kind, *rng.choice(rng.choice([data, data, diffs]))))
        elif kind == "forward":
            actions.append((kind, *layer_range()))
        elif kind == "backward":
            actions += [] if case.any_backward else new_input
            actions += rng.choice([[], new_diffs])
            actions += [
                (kind, *rng.choice([(0, last), layer_range()])),
                ("read", *rng.choice(diffs)),
            ]
        elif kind == "new":
            actions += new_input * rng.randint(1, 3)
        elif kind == "reshape":
            sizes = rng.randint(2, 4), rng.randint(4, 7), rng.randint(4, 7)
            actions += [(kind, *sizes, rng.random() < 0.5), *new_input]
            # What a resized diff holds depends on the largest size that it has ever had.
            actions += [("write", *place) for place in diffs]
        else:
            actions.append((kind, rng.randint(0, 3)))
    everything = [("read", *place) for place in data + diffs]
    return [*actions, ("read held",), *rng.sample(everything, len(everything))]


@pytest.mark.parametrize("phase", [caffe.TRAIN, caffe.TEST], ids=["train", "test"])
@pytest.mark.parametrize("name", CASES)
def test_sessions_agree_with_caffe(oracle, tmp_path, name, phase, device):
    case = CASES[name]
    for seed in range(SESSIONS):
        rng = random.Random(f"{name} {phase} {seed}")
        forced = rng.random() < 0.8
        path = write(tmp_path, "force_backward: true\n" * forced, case.text)
        actions = draw_actions(caffe.Net(path, phase, device=device), case, rng)
        expected = oracle.call(play, path, phase, actions, {})
        actual = play(path, phase, actions, {"device": device})
        for (number, ours), (_, theirs) in zip(actual, expected, strict=True):
            story = f"seed {seed}, forced {forced}: the last of {actions[: number + 1]}"
            # A gradient that cancels, as a bias's before BatchNorm does, is only rounding.
            scale = max(1, np.abs(theirs).max(initial=0))
            assert_close(np.append(ours, scale), np.append(theirs, scale), 1e-3, story)
            assert ours.shape == theirs.shape, story
