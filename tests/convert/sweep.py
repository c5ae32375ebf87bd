"""Each family of nets, from both of PyTorch's exporters: python -m tests.convert.sweep

Each file is imported, and compared with ONNX Runtime: as it is on a device, and in real Caffe
once it is rewritten for that. It needs torch, torchvision and onnxscript.
"""

import argparse
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch

import recaffe
from recaffe.convert.importing import import_onnx
from recaffe.errors import DefinitionError
from tests.convert.families import FAMILIES, build
from tests.convert.imports import in_caffe
from tests.convert.runtimes import onnx_runtime
from tests.support import references
from tests.support.numbers import relative_error
from tests.support.oracle import Oracle

# The exporter, the opset, and whether the batch size is left free.
EXPORTS = {
    "script-9": (False, 9, False),
    "script-11": (False, 11, True),
    "script-20": (False, 20, False),
    "dynamo-18": (True, 18, True),
    "dynamo-23": (True, 23, False),
    # As `import_torch` exports: with none of the exporter's own folding.
    "unfolded-20": (True, 20, False),
}


def export(family, way, path):
    (net, x), (dynamo, opset, is_free) = build(family), EXPORTS[way]
    settings = {"input_names": ["data"], "opset_version": opset, "verbose": False}
    settings["optimize"] = not way.startswith("unfolded")
    if is_free and dynamo:
        x, settings["dynamic_shapes"] = torch.cat([x, x]), [{0: "batch"}]
    elif is_free:
        settings["dynamic_axes"] = {"data": {0: "batch"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(net, (x,), path, dynamo=dynamo, **settings)


def errors(path, shape, device, oracle):
    """Against ONNX Runtime: ours, and real Caffe's or else why it cannot have the model."""
    model, prefix = onnx.load(path), path.with_suffix("")
    x = np.random.default_rng(1).standard_normal(shape, np.float32)
    names = [value.name for value in model.graph.output]
    expected = dict(zip(names, onnx_runtime(model)({"data": x}), strict=True))

    def error(outputs):
        return max(relative_error(outputs[name], expected[name]) for name in names)

    done = import_onnx(path, prefix)
    ours = error(recaffe.load(done.model, done.weights, device=device).run(x))
    try:
        done = import_onnx(path, f"{prefix}-bvlc", target="bvlc")
    except DefinitionError as refusal:
        if "no exact form" not in str(refusal):
            raise
        return ours, str(refusal).splitlines()[1].strip()
    return ours, error(oracle.call(in_caffe, done.model, done.weights, {"data": x}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for FAMILY.EXPORTER-OPSET")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--keep", type=Path, help="a folder for the files; they are used again")
    flags = parser.parse_args()
    oracle, worst = Oracle(references.ORACLE), 0.0
    with tempfile.TemporaryDirectory() as temporary:
        folder = flags.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        for family, way in ((f, w) for f in FAMILIES for w in EXPORTS):
            path, shape = folder / f"{family}.{way}.onnx", FAMILIES[family][1]
            if not re.search(flags.only, path.stem):
                continue
            try:
                if not path.exists():
                    export(family, way, path)
            except RuntimeError as error:
                print(f"{path.stem:28} PyTorch cannot export it: {str(error)[:70]!r}")
                continue
            batch = 3 if EXPORTS[way][2] else 1
            try:
                found = errors(path, (batch, *shape[1:]), flags.device, oracle)
            except recaffe.RecaffeError as error:
                found = np.inf, str(error)
            ours, caffes = (each if isinstance(each, str) else f"{each:.1e}" for each in found)
            print(f"{path.stem:28} recaffe {ours}  Caffe {caffes}", flush=True)
            worst = max(worst, *(each for each in found if not isinstance(each, str)))
    oracle.close()
    print(f"The largest error is {worst:.1e}.")
    return int(worst > 1e-4)


if __name__ == "__main__":
    raise SystemExit(main())
