"""Write a plainer Caffe model that gives the same outputs, for Caffe and the tools that read it.

BatchNorm, Scale and Bias are folded into the weights before them. Dropout, layers that no output
needs and forks' hints are removed.
A Darknet model becomes a Caffe one. recaffe does not need this: it folds as it runs.

  recaffe optimize deploy.prototxt net.caffemodel
  recaffe optimize deploy.prototxt net.caffemodel features --outputs pool5
"""

import argparse

from recaffe.cli.flags import Parser, comma_list
from recaffe.cli.shared import model_files
from recaffe.convert.optimize import optimize

QUIET = True


def add_flags(parser: Parser) -> None:
    model_files.add_flags(parser, trained=True)
    parser.add_argument(
        "prefix",
        metavar="OUT",
        nargs="?",
        help="writes OUT.prototxt and OUT.caffemodel (default: MODEL's name with _optimized, in "
        "the working directory)",
    )
    parser.add_argument(
        "--outputs",
        type=comma_list,
        default="",
        metavar="A,B",
        help="the blobs to keep (default: the net's outputs)",
    )


def run(flags: argparse.Namespace) -> None:
    where = model_files.keywords(flags)
    done = optimize(flags.model, flags.weights, flags.prefix, outputs=flags.outputs, **where)
    print(f"Wrote {done.model} and {done.weights}")
    print(f"{done.layers} layers: {done.folded} folded, {done.removed} removed")
