"""The registry of model formats. Each reader turns its files into a Caffe definition and weights.

A new format is one function and one row here. Every command and every front then takes it.
"""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import NamedTuple

from recaffe.errors import UsageError
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ModelFile


class Reader(NamedTuple):
    # It has `read_model(path: str) -> ModelFile`, and is imported only when it is needed.
    module: str
    model_suffixes: tuple[str, ...]
    # None of these, for a format that keeps its weights in the model's own file.
    weights_suffixes: tuple[str, ...] = ()


READERS = {
    "darknet": Reader("recaffe.formats.darknet.reader", (".cfg",), (".weights",)),
    "onnx": Reader("recaffe.formats.onnx.reader", (".onnx",)),
    "caffe": Reader("recaffe.formats.model_file", (".prototxt",), (".caffemodel",)),
}


def read_model(path: PathLike, format: str | None = None) -> ModelFile:
    """A model of any format. Its suffix tells which, and one that tells nothing is Caffe's."""
    suffix = Path(path).suffix.lower()
    by_suffix = (name for name, reader in READERS.items() if suffix in reader.model_suffixes)
    format = format or next(by_suffix, "caffe")
    if format not in READERS:
        raise UsageError(f"{format!r} is not a model format; choose one of {', '.join(READERS)}")
    model: ModelFile = importlib.import_module(READERS[format].module).read_model(os.fspath(path))
    return model


def format_of(*paths: PathLike) -> str | None:
    """The format that the suffix of any of a model's files points to."""
    suffixes = {Path(path).suffix.lower() for path in paths}
    for name, reader in READERS.items():
        if suffixes.intersection(reader.model_suffixes + reader.weights_suffixes):
            return name
    return None


def is_weights_file(path: PathLike) -> bool:
    return any(Path(path).suffix.lower() in each.weights_suffixes for each in READERS.values())


def holds_its_weights(model: PathLike) -> bool:
    return not READERS[format_of(model) or "caffe"].weights_suffixes
