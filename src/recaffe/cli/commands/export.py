"""Write a trained net as ONNX, for ONNX Runtime, OpenVINO, TensorRT and the like.

Inputs and outputs keep their blobs' names. The batch size is free and the other sizes are fixed.
Any layer that cannot be exported is named. The result is first compared with the net. It needs
recaffe[onnx].

  recaffe export deploy.prototxt net.caffemodel net.onnx
  recaffe export deploy.prototxt net.caffemodel net.onnx --shape 1,3,480,640 --fixed_batch
"""

import argparse

from recaffe.cli.flags import Parser
from recaffe.cli.shared import converting, model_files
from recaffe.convert.export import export_onnx
from recaffe.inspection.wording import printable

QUIET = True


def add_flags(parser: Parser) -> None:
    model_files.add_flags(parser, trained=True)
    parser.add_argument("output", metavar="OUT.onnx", help="the file to write")
    parser.add_argument(
        "--precision",
        choices=("float32", "int8"),
        default="float32",
        help="int8 writes a QDQ model",
    )
    parser.add_argument(
        "--calibration", metavar="FILE", help="for int8 (default: WEIGHTS.calibration)"
    )
    parser.add_switch("fixed_batch", "keep the definition's batch size, as some toolchains need")
    converting.add_check_flags(parser)


def run(flags: argparse.Namespace) -> None:
    model_files.settle_weights(flags, "output")
    where = model_files.keywords(flags) | {
        "precision": flags.precision,
        "calibration": flags.calibration,
    }
    errors: list[float] = []
    where |= converting.keywords(flags) | {"on_checked": errors.append}
    model = export_onnx(
        flags.model, flags.weights, flags.output, fixed_batch=flags.fixed_batch, **where
    )
    print(f"Wrote {flags.output}")
    for role, values in (("input ", model.graph.input), ("output", model.graph.output)):
        for value in values:
            sizes = [
                dim.dim_param or str(dim.dim_value) for dim in value.type.tensor_type.shape.dim
            ]
            print(f"  {role} {printable(value.name)} ({printable(', '.join(sizes))})")
    converting.print_check(max(errors, default=None))
