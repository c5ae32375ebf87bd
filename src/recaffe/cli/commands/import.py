"""Write an ONNX model as a Caffe definition and weights, which can be read, edited and trained.

The result is first compared with the source. Every node that cannot be converted is named, and
nothing is written. Only to run a model, give the .onnx file itself to any command. It needs
recaffe[onnx].

  recaffe import resnet18.onnx
  recaffe import yolov8n.onnx yolo --shape 1,3,640,640 --target bvlc --allow Upsample,Permute
"""

import argparse

from recaffe.cli.flags import Parser
from recaffe.cli.shared import converting, model_files
from recaffe.convert.importing import import_onnx
from recaffe.inspection.wording import printable

QUIET = True


def add_flags(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL.onnx", help="the file to convert")
    converting.add_output_flags(
        parser,
        "MODEL's name, in the working directory",
        "the tensors, nodes or modules to end at (default: the graph's outputs)",
    )
    model_files.add_shape_flag(parser)


def run(flags: argparse.Namespace) -> None:
    shapes = dict(flags.shape or ())
    done = import_onnx(flags.model, flags.prefix, shapes=shapes, **converting.keywords(flags))
    print(f"Wrote {done.model} and {done.weights}: {done.layers} layers")
    for role, blobs in (("input ", done.inputs), ("output", done.outputs)):
        for name, shape in blobs.items():
            print(f"  {role} {printable(name)} {shape}")
    converting.print_check(done.error)
