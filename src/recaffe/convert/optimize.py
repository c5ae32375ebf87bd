"""Writing a plainer Caffe model with the same outputs."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from recaffe.convert.bvlc import check_target, for_bvlc
from recaffe.convert.check import TOLERANCE, compare, cut_at, on_reference, random_feeds
from recaffe.convert.plain import Plain, simplify
from recaffe.convert.portable import MASTER_TYPES, needs_a_fork
from recaffe.convert.writing import output_paths, write_draft
from recaffe.formats.caffe.schema import Message
from recaffe.formats.draft.model import Draft, Value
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
    # The outputs' largest relative error against the original, if that was checked.
    error: float | None = None


def optimize(
    model: PathLike,
    weights: PathLike | None = None,
    output: PathLike | None = None,
    *,
    outputs: str | Sequence[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    level: int | None = None,
    stages: Sequence[str] = (),
    target: str = "recaffe",
    allow: str | Sequence[str] = (),
    check: bool = True,
    tolerance: float = TOLERANCE,
) -> Optimized:
    """Fold and trim a model's TEST phase, and write OUTPUT.prototxt and OUTPUT.caffemodel.

    By default OUTPUT is the model's name with _optimized, in the working directory. `outputs`
    names the blobs to keep, and `shapes` gives inputs other shapes. The `target` "bvlc" has only
    Caffe 1.0's layers, and those that are named in `allow`. Nothing is written unless the result
    agrees with the original on random numbers.
    """
    allowed = check_target(target, allow)
    paths = output_paths(output or f"{Path(model).stem}_optimized", [model, weights])
    file = with_shapes(open_model(model, level, stages), shapes)
    net = open_trained(file, weights, device="reference")
    plain = simplify(net, [outputs] if isinstance(outputs, str) else outputs)
    draft = for_bvlc(plain.result, allowed, file.origin) if target == "bvlc" else plain.result
    error = _checked(draft, plain, file.origin, tolerance) if check else None
    # The labels are those of the net's own outputs.
    write_draft(
        draft, paths, {k: v for k, v in file.metadata.items() if k != "labels" or not outputs}
    )
    layers = draft.definition().layer
    if target != "bvlc":
        _warn_of_forks(layers)
    return Optimized(*paths, len(layers), len(plain.folded), len(plain.removed), error)


def _checked(draft: Draft, plain: Plain, origin: str, tolerance: float) -> float | None:
    ends: dict[Hashable, Value] = {}
    after, before = (cut_at(each, plain.given, ends) for each in (draft, plain.original))
    if not after.outputs:
        return None
    before.outputs = after.outputs
    before.prune()
    feeds = random_feeds(before, after)
    converted, source = (on_reference(each, feeds, origin) for each in (after, before))
    return compare(after, converted, source, origin, tolerance)


def _warn_of_forks(layers: Sequence[Message]) -> None:
    if foreign := dict.fromkeys(layer.type for layer in layers if needs_a_fork(layer)):
        log.warning(
            "BVLC Caffe cannot read its %s layers, which need a fork. --target bvlc rewrites "
            "what it can, and --outputs can end the net before the rest.",
            ", ".join(foreign),
        )
    if any(x.type in MASTER_TYPES or x.pooling_param.HasField("round_mode") for x in layers):
        log.warning("Caffe 1.0 lacks Clip, Swish and round_mode. --target bvlc rewrites them.")
