"""Run one random net here and in real Caffe, and compare every blob and gradient.

For thousands of nets:

    python -m tests.differential.compare --device cpu --count 3000
"""

import argparse
import contextlib
import logging
import os
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import caffe
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from tests.differential.generator import draw
from tests.differential.recipes import RECIPES
from tests.support import references
from tests.support.oracle import Oracle

TOLERANCE = 1e-4
# Values are of the order of 1, so less than this is what remains of a sum that should be 0.
NOISE = 2e-6


def exercise(path, phase, weights, passes, write_diffs, jitter=0):
    """Everything that each forward and backward leaves. Runs on either pycaffe."""
    net = caffe.Net(path, phase)
    noise = np.random.RandomState(jitter)

    def moved(values):
        # Whole numbers are labels and indices.
        if not jitter or (values == np.round(values)).all():
            return values
        return values * (1 + noise.uniform(-3e-7, 3e-7, values.shape))

    for name, arrays in weights.items():
        for index, array in enumerate(arrays):
            net.params[name][index].data[...] = moved(array)
    found = {}
    for number, inputs in enumerate(passes):
        for name, values in inputs.items():
            net.blobs[name].data[...] = moved(values)
        net.forward()
        # The outputs come first, as fused code left them.
        for name in net.outputs + list(net.blobs):
            found.setdefault((number, "data", name), net.blobs[name].data.copy())
        for index, name in enumerate(net.outputs if write_diffs else []):
            if not net.blob_loss_weights[name]:
                blob = net.blobs[name]
                diff = np.random.RandomState(index).standard_normal(tuple(blob.shape))
                blob.diff[...] = moved(np.asarray(diff))
        net.clear_param_diffs()
        net.backward()
        for name, blob in net.blobs.items():
            found[number, "diff", name] = blob.diff.copy()
        for name, blobs in net.params.items():
            for index, blob in enumerate(blobs):
                found[number, "weight", f"{name}[{index}]"] = blob.data.copy()
                found[number, "weight diff", f"{name}[{index}]"] = blob.diff.copy()
    return found


def _train_unwatched(net, sketch):
    """As `caffe train` runs it: forward and backward as one program, keeping only the outputs."""
    weights = {blob.name: blob for wired in net.layers for blob in wired.weights}
    for name, arrays in sketch.weights.items():
        for index, array in enumerate(arrays):
            weights[f"{name}[{index}]"].data[...] = array
    found = {}
    for number, inputs in enumerate(sketch.inputs):
        for name, values in inputs.items():
            net.blobs[name].data[...] = values
        net.clear_weight_diffs()
        net.runner.forward_backward()
        found.update({(number, "data", name): net.blobs[name].data.copy() for name in net.outputs})
        for name, blob in weights.items():
            found[number, "weight", name] = blob.data.copy()
            found[number, "weight diff", name] = blob.diff.copy()
    return found


def compare(oracle, seed, folder):
    """Counts the arrays that agree `strictly`, and `within Caffe's own noise`. Raises on others."""
    sketch = draw(seed, RECIPES)
    path, phase = Path(folder) / "net.prototxt", pb.TRAIN if sketch.training else pb.TEST
    path.write_text(sketch.text)
    arguments = (str(path), phase, sketch.weights, sketch.inputs, sketch.forced)
    expected = oracle.call(exercise, *arguments)

    unwatched = Net(path, phase, exposes_blobs=False)
    if sketch.training and not sketch.forced and seed % 2:
        actual = _train_unwatched(unwatched, sketch)
    else:
        actual = exercise(*arguments)
        assert actual.keys() == expected.keys(), f"net {seed} has other blobs\n{sketch.text}"
    # Caffe uses the diffs that backward does not ask for as scratch space.
    unasked = sketch.shared_diffs | {
        blob.name
        for wired in unwatched.layers
        for blob, wanted in zip(wired.bottoms, wired.bottom_gradients, strict=True)
        if not wanted
    }

    counts, jittered = Counter(), []
    for key, array in actual.items():
        if key[1] == "diff" and key[2] in unasked:
            continue
        if "diff" in key[1] and sketch.large and not sketch.smooth:
            continue
        place = f"net {seed}, {pb.Phase.Name(phase)}, pass {key[0]}: the {key[1]} of {key[2]}"
        wanted = expected[key]
        assert array.shape == wanted.shape, f"{place} is {array.shape}, not {wanted.shape}"
        error, size = _largest(array - wanted), _largest(wanted)
        if error <= TOLERANCE * size + NOISE:
            counts["strictly"] += 1
            continue
        # Some nets amplify rounding. Caffe shows by how much, when its inputs move by a few ulps.
        jittered = jittered or [oracle.call(exercise, *arguments, jitter) for jitter in range(1, 9)]
        own = max(_largest(other[key] - wanted) for other in jittered)
        assert error <= 4 * own, (
            f"{place} is off by {error:.3g} in {size:.3g}; Caffe's own noise is {own:.3g}\n"
            f"{sketch.text}"
        )
        counts["within Caffe's own noise"] += 1
    return counts


def _largest(array):
    return float(np.abs(array).max(initial=0))


def main():
    parser = argparse.ArgumentParser(description="Compare random nets with real Caffe.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=3000)
    options = parser.parse_args()
    os.environ["RECAFFE_DEVICE"] = options.device
    logging.disable(logging.WARNING)
    oracle, counts, failed = Oracle(references.ORACLE), Counter(), []
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(oracle):
        for seed in range(options.first, options.first + options.count):
            try:
                counts += compare(oracle, seed, folder)
            except Exception:
                failed.append(seed)
                print(f"Seed {seed}:\n{traceback.format_exc(limit=-3)}", flush=True)
    print(f"{options.count} nets on {options.device}. Arrays that agree: {dict(counts)}")
    print(f"Seeds that failed: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
