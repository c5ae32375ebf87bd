"""The onnx package's own tests, imported: python -m tests.convert.conformance

Each passes, is refused, or is wrong. Nothing checks a conversion here, so a wrong one shows.
Those that pass are also rewritten for BVLC Caffe, and run in it.
"""

import argparse
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests

from recaffe.convert.bvlc import for_bvlc
from recaffe.convert.check import TOLERANCE, difference
from recaffe.errors import RecaffeError
from recaffe.formats.onnx.source import declared_shapes, with_functions_inlined
from recaffe.formats.onnx.walk import convert
from tests.convert.imports import outputs_here, outputs_in_caffe
from tests.support import references
from tests.support.oracle import Oracle, OracleError


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


def cases(kind):
    """Each one's name, model, inputs and expected outputs. What is not a tensor is None."""
    if kind == "light":
        for path in sorted(Path(DATA_DIR, kind).glob("*.onnx")):
            model = onnx.load(path)
            (shape,) = declared_shapes(model).values()
            ramp = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) / np.prod(shape)
            expected = onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb"))
            yield path.stem, model, [np.float32(ramp)], [as_array(expected)]
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind=kind)
    for test in sorted(tests, key=lambda test: test.name):
        if test.model:
            yield test.name, test.model, *([*map(as_array, side)] for side in test.data_sets[0])
            continue
        folder = Path(test.model_dir)
        model = onnx.load(folder / "model.onnx")
        inputs = [value for value in model.graph.input if value.name in declared_shapes(model)]
        sides = [
            [
                as_array(onnx.load_tensor(folder / "test_data_set_0" / f"{side}_{index}.pb"))
                if value.type.HasField("tensor_type")
                else None
                for index, value in enumerate(values)
            ]
            for side, values in (("input", inputs), ("output", model.graph.output))
        ]
        yield test.name, model, *sides


def imported(model, inputs):
    """The tests pass weights and axes as inputs. If that is refused, only the first stays one."""
    model = with_functions_inlined(model, "the model")
    given = dict(zip(declared_shapes(model), inputs, strict=True))
    shapes = {name: () if x is None else x.shape for name, x in given.items()}
    try:
        return convert(model, "the model", shapes).draft, given
    except RecaffeError:
        constants = {name: x for name, x in [*given.items()][1:] if x is not None}
        if not constants:
            raise
    frozen = onnx.ModelProto()
    frozen.CopyFrom(model)
    frozen.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in constants.items())
    shapes = {name: shape for name, shape in shapes.items() if name not in constants}
    return convert(frozen, "the model", shapes).draft, given


def verdict(actual, expected):
    """A result passes by our measure, or by the tests' own, since some hold only four digits."""
    for ours, theirs in zip(actual, expected, strict=True):
        theirs = np.asarray(theirs, np.float64)
        error = difference(ours, theirs)
        if error > TOLERANCE and not (error < 1 and np.allclose(ours, theirs, 1e-3, 1e-7)):
            return "WRONG", f"error {error:.1e}"
    return "pass", ""


def judge(model, inputs, expected, oracle, folder):
    """A verdict and its reason, for recaffe and then perhaps for real Caffe."""
    try:
        draft, given = imported(model, inputs)
        here = verdict(outputs_here(draft, given), expected)
    except RecaffeError as error:
        return [("refused", str(error))]
    if here[0] != "pass":
        return [here]
    try:
        rewritten = for_bvlc(draft, (), "the model")
        given = {value.name: np.asarray(given[value.name], np.float32) for value in draft.inputs}
        return [here, verdict(outputs_in_caffe(oracle, rewritten, given, folder), expected)]
    except RecaffeError as error:
        return [here, ("refused", str(error))]
    except OracleError as error:
        return [here, ("WRONG", str(error))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["node", "simple", "light"])
    parser.add_argument("--only", default="", help="a pattern for the names of the tests")
    parser.add_argument("--refusals", action="store_true", help="print why each is refused")
    flags = parser.parse_args()
    oracle, wrong = Oracle(references.ORACLE), 0
    print(f"onnx {onnx.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for kind in flags.kinds:
            counts = {"recaffe": Counter(), "bvlc": Counter()}
            for name, *case in cases(kind):
                found = judge(*case, oracle, Path(folder)) if re.search(flags.only, name) else []
                for target, (result, reason) in zip(counts, found, strict=False):
                    counts[target][result] += 1
                    if result == "WRONG" or (flags.refusals and reason):
                        print(name, target, result, " ".join(reason.split()))
            for target, count in counts.items():
                print(kind, target, *(f"{r}: {count[r]}" for r in ("pass", "refused", "WRONG")))
                wrong += count["WRONG"]
    oracle.close()
    return int(wrong > 0)


if __name__ == "__main__":
    raise SystemExit(main())
