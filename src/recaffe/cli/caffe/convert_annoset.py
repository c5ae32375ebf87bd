"""Convert images and their annotations into a database for SSD's AnnotatedData layer.

With --anno_type=detection, each line of LIST is an image and its annotation, both under ROOT:
`JPEGImages/000012.jpg Annotations/000012.xml`. Otherwise it is an image and a label.
"""

import argparse

from recaffe.cli.caffe import convert_imageset
from recaffe.cli.flags import Parser
from recaffe.cli.shared import conversion
from recaffe.workflows.databases.annoset import (
    ANNO_TYPES,
    LABEL_TYPES,
    AnnotationJob,
    convert_annoset,
)


def add_flags(parser: Parser) -> None:
    convert_imageset.add_flags(parser)
    parser.add_argument(
        "--anno_type",
        choices=ANNO_TYPES,
        default="classification",
        help="what follows each image in the list: a label, or an annotation file",
    )
    parser.add_argument(
        "--label_type",
        choices=LABEL_TYPES,
        default="xml",
        help="Pascal VOC, one COCO image, or lines of label xmin ymin xmax ymax",
    )
    parser.add_argument("--label_map_file", metavar="FILE", help="the classes' names and labels")
    parser.add_switch("check_label", "fail if the label map has a name twice")
    for flag, effect in (("min_dim", "enlarge the shorter"), ("max_dim", "shrink the longer")):
        parser.add_argument(
            f"--{flag}", type=int, default=0, metavar="N", help=f"{effect} side to this"
        )


def run(flags: argparse.Namespace) -> None:
    settings = conversion.settings(flags, AnnotationJob)
    convert_annoset(flags.root, flags.list, flags.database, **settings)
