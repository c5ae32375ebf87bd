"""Classify image files, prepared exactly as the model's were in training.

A training definition gives the size, colour, mean, crop and scale, with the data that it names.
A plain deploy definition needs them as flags.
"""

import argparse
import json
import math
import os

from recaffe.cli.flags import Parser, at_least
from recaffe.cli.shared import classifiers, images, model_files
from recaffe.errors import DivergenceError
from recaffe.vision.folders import image_files
from recaffe.workflows.classify import best, class_count, labels_for, scored

QUIET = True


def add_flags(parser: Parser) -> None:
    model_files.add_model_and_weights(parser, "a training or deploy definition")
    images.add_arguments(parser)
    parser.add_argument("--top", type=at_least(1), default=3, help="classes to show for an image")
    parser.add_switch("json", "print a line of JSON for each image")
    classifiers.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    model_files.settle_weights(flags, "images")
    model = classifiers.load(flags, flags.precision)
    count = class_count(model, flags.model)
    names = labels_for(flags.labels, count) if flags.labels else model.labels
    if len(names) != count:
        names = [*map(str, range(count))]

    files = image_files(flags.images)
    widths = max(len(_shown(file)) for file in files), min(max(map(len, names)), 24)
    for file, scores in scored(model, files, flags.batch):
        top = [(index, float(str(scores[index]))) for index in best(scores, flags.top)]
        if not all(math.isfinite(score) for _, score in top):
            weights = flags.weights or flags.model
            raise DivergenceError(f"{weights} gives {file} scores that are not finite.")
        if flags.json:
            entries = [{"class": i, "label": names[i], "score": score} for i, score in top]
            print(json.dumps({"file": file, "top": entries}))
        else:
            cells = (f"{score:.4f} {names[index]:{widths[1]}}" for index, score in top)
            print(f"{_shown(file):{widths[0]}}", "  ".join(cells).rstrip(), sep="  ")


def _shown(file: str) -> str:
    """A name that can be printed, and that stays on its line."""
    text = os.fsencode(file).decode(errors="replace")
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
