"""Writing a plainer Caffe model with the same outputs."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from recaffe.convert.plain import simplify
from recaffe.convert.portable import needs_a_fork
from recaffe.formats.atomic import atomic_file, protect_inputs
from recaffe.formats.caffe.prototxt import to_text
from recaffe.formats.caffe.schema import Message
from recaffe.formats.caffe.weights import write_weights
from recaffe.formats.files import PathLike
from recaffe.runtime.nets import open_model, open_trained, with_shapes

log = logging.getLogger(__name__)


class Optimized(NamedTuple):
    """The two files that were written, and how many layers are left, folded and removed."""

    model: str
    weights: str
    layers: int
    folded: int
    removed: int


def optimize(
    model: PathLike,
    weights: PathLike | None,
    output: PathLike | None = None,
    *,
    outputs: str | Sequence[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    level: int | None = None,
    stages: Sequence[str] = (),
) -> Optimized:
    """Fold and trim a model's TEST phase, and write OUTPUT.prototxt and OUTPUT.caffemodel.

    By default OUTPUT is the model's name with _optimized, in the working directory. `outputs`
    names the blobs to keep, and `shapes` gives inputs other shapes.
    """
    prefix = os.fspath(output or f"{Path(model).stem}_optimized")
    prefix = prefix.removesuffix(".prototxt").removesuffix(".caffemodel")
    paths = f"{prefix}.prototxt", f"{prefix}.caffemodel"
    protect_inputs([model, weights], *paths)
    file = with_shapes(open_model(model, level, stages), shapes)
    net = open_trained(file, weights, device="reference")
    plain = simplify(net, [outputs] if isinstance(outputs, str) else outputs)
    with atomic_file(paths[0]) as staged:
        staged.write_text(to_text(plain.definition), "utf-8")
        write_weights(paths[1], plain.name, [(s.definition, s.weights, None) for s in plain.steps])
    _warn_of_forks(plain.definition.layer)
    return Optimized(*paths, len(plain.steps), len(plain.folded), len(plain.removed))


def _warn_of_forks(layers: Sequence[Message]) -> None:
    if foreign := dict.fromkeys(layer.type for layer in layers if needs_a_fork(layer)):
        log.warning(
            "BVLC Caffe cannot read its %s layers, which need a fork. --outputs can end the net "
            "before them.",
            ", ".join(foreign),
        )
    if any(x.type in ("Clip", "Swish") or x.pooling_param.HasField("round_mode") for x in layers):
        log.warning("Clip, Swish and round_mode need BVLC's master branch; Caffe 1.0 lacks them.")
