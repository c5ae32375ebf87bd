"""Write a plainer Caffe model that gives the same outputs, for Caffe and the tools that read it.

BatchNorm, Scale and Bias are folded into the weights before them. Dropout, layers that no output
needs and forks' hints are removed.
A Darknet model becomes a Caffe one. recaffe does not need this: it folds as it runs.

  recaffe optimize deploy.prototxt net.caffemodel
  recaffe optimize deploy.prototxt net.caffemodel features --outputs pool5
"""

import argparse
import logging
from pathlib import Path

from recaffe.cli import model_files
from recaffe.cli.flags import Parser, comma_list
from recaffe.export.plain import simplify
from recaffe.export.portable import needs_a_fork
from recaffe.formats.atomic import atomic_file
from recaffe.formats.prototxt import to_text
from recaffe.formats.weights import write_weights

log = logging.getLogger(__name__)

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
    prefix = flags.prefix or f"{Path(flags.model).stem}_optimized"
    prefix = prefix.removesuffix(".prototxt").removesuffix(".caffemodel")
    definition, weights = f"{prefix}.prototxt", f"{prefix}.caffemodel"
    model_files.protect_inputs(flags, definition, weights)
    plain = simplify(model_files.trained_net(flags), flags.outputs)
    with atomic_file(definition) as staged:
        staged.write_text(to_text(plain.definition), "utf-8")
        write_weights(weights, plain.name, [(s.definition, s.weights, None) for s in plain.steps])
    print(f"Wrote {definition} and {weights}")
    print(f"{len(plain.steps)} layers: {len(plain.folded)} folded, {len(plain.removed)} removed")

    layers = plain.definition.layer
    if foreign := dict.fromkeys(layer.type for layer in layers if needs_a_fork(layer)):
        log.warning(
            "BVLC Caffe cannot read its %s layers, which need a fork. --outputs can end the net "
            "before them.",
            ", ".join(foreign),
        )
    if any(x.type in ("Clip", "Swish") or x.pooling_param.HasField("round_mode") for x in layers):
        log.warning("Clip, Swish and round_mode need BVLC's master branch; Caffe 1.0 lacks them.")
