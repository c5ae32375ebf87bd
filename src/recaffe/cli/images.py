"""What the commands that classify image files share."""

import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from recaffe.api.model import Model
from recaffe.cli.flags import Parser, at_least
from recaffe.cli.progress import progress
from recaffe.data.threads import map_on_threads
from recaffe.errors import DataError, FileError, UsageError
from recaffe.formats.images import ENCODINGS
from recaffe.formats.lists import read_labels

log = logging.getLogger(__name__)

Array = NDArray[np.float32]


def shape(text: str) -> tuple[int, ...]:
    """An argparse type: `3,224,224`."""
    return tuple(map(at_least(1), re.split("[,x]", text)))


def add_arguments(parser: Parser) -> None:
    parser.add_argument("images", metavar="IMAGE", nargs="+", help="image files, or folders")
    parser.add_argument("--batch", type=at_least(1), default=16, help="images in one pass")


def image_files(names: Sequence[str]) -> list[str]:
    """The files as named, and in order of name the images at any depth of the folders."""
    files = []
    for name in names:
        if not os.path.isdir(name):
            files.append(name)
            continue
        inside = [
            str(path)
            for path in sorted(Path(name).rglob("*"))
            if path.suffix.lower()[1:] in ENCODINGS and path.is_file()
            if not any(part.startswith(".") for part in path.relative_to(name).parts)
        ]
        if not inside:
            raise FileError(f"{name}: there is no image in this folder.")
        files += inside
    return files


def class_count(model: Model, origin: str) -> int:
    """Checks that the model takes images, and gives a row of scores for each."""
    if len(model.inputs) != 1 or len(next(iter(model.inputs.values()))) != 4:
        raise UsageError(f"{origin} must have one input, of images; it has {model.inputs}.")
    if len(model.outputs) != 1:
        raise UsageError(f"{origin} must have one output; it has {', '.join(model.outputs)}.")
    ((name, sizes),) = model.outputs.items()
    if len(sizes) < 2 or any(size != 1 for size in sizes[2:]):
        raise UsageError(f"{origin}: {name!r} is {sizes}, not a row of scores for each image.")
    return int(sizes[1])


def labels_for(path: str, count: int) -> list[str]:
    labels = read_labels(path)
    if len(labels) != count:
        raise FileError(f"{path} names {len(labels)} classes, but the net scores {count}.")
    return labels


def scored(
    model: Model, files: Sequence[str], prepare: Callable[[str], Array], batch: int
) -> Iterator[tuple[str, Array]]:
    """Each file with its scores. Unreadable ones are logged, and fail the command at its end."""

    def attempt(file: str) -> Array | DataError | FileError:
        try:
            return prepare(file)
        except (DataError, FileError) as error:
            return error

    failures = 0
    prepared = zip(files, map_on_threads(attempt, files), strict=True)
    with progress("Classifying", len(files)) as advance:
        while part := list(itertools.islice(prepared, batch)):
            images = []
            for file, result in part:
                if isinstance(result, np.ndarray):
                    images.append((file, result))
                elif len(files) == 1:
                    raise result
                else:
                    failures += 1
                    log.error("%s", result)
            if images:
                scores = model(np.stack([image for _, image in images]))
                rows = scores.reshape(len(images), -1)
                yield from zip((file for file, _ in images), rows, strict=True)
            advance(len(part))
    if failures:
        raise DataError(f"{failures} of the {len(files)} images could not be read.")


def best(scores: Array, count: int) -> list[int]:
    """The classes with the highest scores, highest first."""
    return [int(index) for index in np.argsort(-scores, kind="stable")[:count]]
