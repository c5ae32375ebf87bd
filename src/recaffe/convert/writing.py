"""Writing a draft as Caffe's two files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from recaffe.formats.atomic import atomic_file, protect_inputs
from recaffe.formats.caffe.prototxt import to_text
from recaffe.formats.caffe.weights import write_weights
from recaffe.formats.draft.model import Draft
from recaffe.formats.files import PathLike
from recaffe.formats.metadata import as_comments


def output_paths(output: PathLike, inputs: Iterable[PathLike | None]) -> tuple[str, str]:
    """OUTPUT.prototxt and OUTPUT.caffemodel, neither of which may be one of the `inputs`."""
    prefix = os.fspath(output).removesuffix(".prototxt").removesuffix(".caffemodel")
    paths = f"{prefix}.prototxt", f"{prefix}.caffemodel"
    protect_inputs(inputs, *paths)
    return paths


def write_draft(draft: Draft, paths: tuple[str, str], metadata: Mapping[str, Any]) -> None:
    definition = draft.definition()
    weights = [step.weights for step in draft.steps] + [[]]  # It may end with a Silence.
    layers = [(layer, own, None) for layer, own in zip(definition.layer, weights, strict=False)]
    with atomic_file(paths[0]) as staged:
        staged.write_text(as_comments(metadata) + to_text(definition), "utf-8")
        write_weights(paths[1], draft.name, layers)
