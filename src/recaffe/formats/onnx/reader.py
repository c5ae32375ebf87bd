"""The reader of ONNX models."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recaffe.errors import DefinitionError, UsageError
from recaffe.formats.draft.model import Draft
from recaffe.formats.metadata import read_properties
from recaffe.formats.model_file import ModelFile
from recaffe.graph.ops import Shape

try:
    from onnx import ModelProto
except ImportError:
    raise UsageError('Reading ONNX needs one more package: pip install "recaffe[onnx]"') from None

from recaffe.formats.onnx.source import declared_shapes, input_shapes, read_onnx
from recaffe.formats.onnx.walk import convert

# Free sizes are tried at these too. Few nets that divide and join their sizes take the odd side.
_OTHER_BATCH, _OTHER_SIDES = 3, (320, 225)


@dataclass(frozen=True, eq=False, kw_only=True)
class OnnxFile(ModelFile):
    # Kept only if the layers depend on sizes that the file leaves free.
    source: ModelProto | None = None

    def for_shapes(self, shapes: Mapping[str, Sequence[int]]) -> ModelFile:
        return self if self.source is None else from_model(self.source, self.origin, shapes)


def read_model(path: str) -> ModelFile:
    return from_model(read_onnx(path), path)


def from_model(
    model: ModelProto, origin: str, given: Mapping[str, Sequence[int]] | None = None
) -> ModelFile:
    shapes = input_shapes(model, origin, given)
    draft = convert(model, origin, shapes).draft
    draft.name = Path(origin).stem
    file = OnnxFile(origin, draft.definition(), own_weights=draft.stored_weights())
    if fixed := fixed_sizes(model, origin, draft, shapes):
        file = dataclasses.replace(file, source=model, fixed_sizes=fixed)
    return file.with_metadata(metadata_of(model, origin))


def metadata_of(model: ModelProto, origin: str) -> dict[str, Any]:
    """The labels and the preparation that `recaffe export` has put in it."""
    return read_properties({entry.key: entry.value for entry in model.metadata_props}, origin)


def fixed_sizes(
    model: ModelProto,
    origin: str,
    draft: Draft,
    shapes: Mapping[str, Shape],
    outputs: Sequence[str] = (),
) -> dict[str, dict[int, int]]:
    """The free sizes that the layers turn out to depend on, by input and axis."""
    free = [
        (name, axis)
        for name, sizes in declared_shapes(model).items()
        for axis in range(len(shapes[name]))
        if sizes is None or sizes[axis] is None
    ]
    batches, sides = ([p for p in free if bool(p[1]) == is_side] for is_side in (False, True))
    fixed: dict[str, dict[int, int]] = {}
    for places, trials in ((batches, [_OTHER_BATCH]), (sides, _OTHER_SIDES)):
        for number, size in enumerate(trials if places else ()):
            other = {
                name: tuple(
                    size * (1 + (n == size)) if (name, axis) in places else n
                    for axis, n in enumerate(shape)
                )
                for name, shape in shapes.items()
            }
            try:
                is_same = _same_layers(draft, convert(model, origin, other, outputs).draft)
            except DefinitionError:
                is_same = number > 0
            for name, axis in () if is_same else places:
                fixed.setdefault(name, {})[axis] = shapes[name][axis]
    return fixed


def _same_layers(draft: Draft, other: Draft) -> bool:
    steps, others = ([s for s in d.steps if s.definition.type != "Input"] for d in (draft, other))
    return len(steps) == len(others) and all(
        a.definition == b.definition and all(map(np.array_equal, a.weights, b.weights))
        for a, b in zip(steps, others, strict=True)
    )
