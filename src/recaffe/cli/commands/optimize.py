"""Write a plainer Caffe model that gives the same outputs, for Caffe and the tools that read it.

BatchNorm, Scale and Bias are folded into the weights before them. Dropout, layers that no output
needs and forks' hints are removed. A Darknet or ONNX model becomes a Caffe one. The result is
first compared with the original. recaffe does not need this: it folds as it runs.

  recaffe optimize deploy.prototxt net.caffemodel
  recaffe optimize deploy.prototxt net.caffemodel features --outputs pool5
  recaffe optimize yolov3.cfg yolov3.weights --target bvlc --allow Upsample
"""

import argparse

from recaffe.cli.flags import Parser
from recaffe.cli.shared import converting, model_files
from recaffe.convert.optimize import optimize

QUIET = True


def add_flags(parser: Parser) -> None:
    model_files.add_flags(parser, trained=True)
    converting.add_output_flags(
        parser,
        "MODEL's name with _optimized, in the working directory",
        "the blobs to keep (default: the net's outputs)",
    )


def run(flags: argparse.Namespace) -> None:
    model_files.settle_weights(flags, "prefix")
    settings = model_files.keywords(flags) | converting.keywords(flags)
    done = optimize(flags.model, flags.weights, flags.prefix, **settings)
    print(f"Wrote {done.model} and {done.weights}")
    print(f"{done.layers} layers: {done.folded} folded, {done.removed} removed")
    converting.print_check(done.error)
