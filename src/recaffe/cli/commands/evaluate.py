"""Score a classifier on class folders, a list of images and labels, or a database.

It prints the accuracy, each class's precision and recall, and the worst mistakes. With two
precisions, it also says how often they agree.

  recaffe evaluate deploy.prototxt model.caffemodel photos --confusion confusion.png
  recaffe evaluate train_val.prototxt net.caffemodel test_lmdb --precision float32,int8
"""

import argparse
import math

from rich.cells import cell_len

from recaffe.cli.flags import Parser, at_least, comma_list
from recaffe.cli.shared import classifiers, model_files
from recaffe.formats.atomic import protect_inputs
from recaffe.inspection.wording import printable
from recaffe.workflows.evaluate.evaluation import Evaluation
from recaffe.workflows.evaluate.picture import check_name
from recaffe.workflows.evaluate.run import evaluate

QUIET = True


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    model_files.add_model_and_weights(parser, "a training or deploy definition")
    add("data", metavar="DATA", help="a folder of class folders, a list, or a database")
    add("--root", metavar="DIR", help="the folder that a list's names are relative to")
    add("--batch", type=at_least(1), default=16, help="images in one pass")
    add("--worst", type=at_least(0), default=10, help="how many mistakes to list")
    add("--confusion", metavar="IMAGE", help="draw the confusion matrix in this file")
    add("--font", metavar="FILE", help="a TrueType font, for names that are not in Latin letters")
    classifiers.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    model_files.settle_weights(flags, "data")
    if flags.confusion:
        check_name(flags.confusion)
        protect_inputs([flags.model, flags.weights, flags.data, flags.labels], flags.confusion)
    settings = {"labels": flags.labels, "root": flags.root, "batch": flags.batch}
    models = {name: classifiers.load(flags, name) for name in comma_list(flags.precision) or [""]}
    (precision, first), *others = (
        (name, evaluate(model, flags.data, show_progress=True, **settings))
        for name, model in models.items()
    )
    print(f"Accuracy in {precision}: {first.accuracy:.2%} of {len(first.images):,} images")
    for name, other in others:
        same = other.agreement(first)
        print(f"Accuracy in {name}: {other.accuracy:.2%}, with {same:.2%} of the answers the same")
    if first.unreadable:
        print(f"{len(first.unreadable)} more could not be read.")
    print("", *_class_table(first), sep="\n")
    if mistakes := first.worst(flags.worst):
        print("\nThe worst mistakes:")
    for image, label, answer, score in mistakes:
        print(printable(f"  {image}: {label}, taken for {answer} ({score:.3f})"))
    if flags.confusion:
        first.draw(flags.confusion, flags.font)
        print(f"\nWrote {flags.confusion}")


def _class_table(result: Evaluation) -> list[str]:
    rows = [("Class", "Images", "Precision", "Recall")]
    columns = result.labels, result.support, result.precision, result.recall
    for name, count, *shares in zip(*columns, strict=True):
        if not all(map(math.isnan, shares)):
            precision, recall = ("-" if math.isnan(share) else f"{share:.1%}" for share in shares)
            rows.append((printable(name), f"{count:,}", precision, recall))
    width = max(cell_len(row[0]) for row in rows)
    return [
        name + " " * (width - cell_len(name)) + "".join(f"{cell:>11}" for cell in cells)
        for name, *cells in rows
    ]
