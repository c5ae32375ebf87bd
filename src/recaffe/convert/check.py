"""Checking a converted model against its source, and finding where they part."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import pb
from recaffe.formats.draft.model import Array, Draft, Step, Value, input_step
from recaffe.formats.model_file import ModelFile
from recaffe.net.net import Net
from recaffe.runtime.context import ExecutionContext
from recaffe.runtime.nets import open_net

log = logging.getLogger(__name__)

TOLERANCE = 1e-4
# A model with its inputs. It computes those of the given values that it has.
Model: TypeAlias = Callable[[Sequence[Value]], Mapping[Value, Array]]


def difference(actual: Array, expected: Array) -> float:
    """The largest difference over the largest expected magnitude.

    Infinities and NaNs must be in the same places. Between whole numbers, such as classes, it is
    the share that differ, since a near tie may fall either way.
    """
    if actual.shape != expected.shape:
        return np.inf
    if expected.dtype.kind != "f":
        return float(np.count_nonzero(actual != expected) / max(expected.size, 1))
    is_finite = np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return np.inf
    expected = expected[is_finite].astype(np.float64)
    gap = np.abs(actual[is_finite] - expected).max(initial=0)
    with np.errstate(divide="ignore"):
        return float(np.nan_to_num(gap and gap / np.abs(expected).max(), nan=np.inf, posinf=np.inf))


def reference_net(
    draft: Draft, wanted: Sequence[Value], origin: str
) -> tuple[Net, dict[Value, str]]:
    """The draft's net and its blobs' names. It runs in place only if that hides nothing wanted."""
    draft = draft.with_steps(draft.steps)
    for step in () if set(wanted) <= set(draft.outputs) else draft.steps:
        step.in_place = ()
    file = ModelFile(origin, draft.definition(), own_weights=draft.stored_weights())
    return open_net(file, device="reference"), draft.blob_names()


def on_reference(draft: Draft, feeds: Mapping[Value, Array], origin: str) -> Model:
    def compute(wanted: Sequence[Value]) -> dict[Value, Array]:
        net, names = reference_net(draft, wanted, origin)
        wanted = [value for value in wanted if value in names]
        kept = [blob.name for blob in net.keep([names[value] for value in wanted])]
        inputs = {names[value]: np.asarray(feeds[value], np.float32) for value in draft.inputs}
        results = ExecutionContext(net).run(inputs, kept)
        return {value: results[names[value]] for value in wanted}

    return compute


def cut_at(draft: Draft, given: Collection[Value], ends: dict[Hashable, Value]) -> Draft:
    """The draft with inputs for the `given` values, and the bottoms of their layers as outputs.

    Its outputs are copies, kept in `ends` by their place, so that two drafts can share them.
    """
    steps, outputs = [], []

    def expose(place: Hashable, value: Value) -> None:
        outputs.append(ends.setdefault(place, Value(value.name, value.shape)))
        copy = pb.LayerParameter(name=f"{value.name}/checked{len(outputs)}", type="Split")
        steps.append(Step(copy, [], [value], outputs[-1:]))

    for step in draft.steps:
        if step.tops and step.tops[0] not in given:
            steps.append(step)
            continue
        for index, bottom in enumerate(step.bottoms):
            expose((step.definition.name, *step.tops, index), bottom)
        steps += map(input_step, step.tops)
    for value in draft.outputs:
        if value not in given:
            expose(value.name, value)
    cut = draft.with_steps(steps)
    cut.outputs = outputs
    cut.prune()
    return cut


def random_feeds(*drafts: Draft) -> dict[Value, Array]:
    """Random inputs from 0 to 1, which any layer takes: as a label or an index, that is 0."""
    random = np.random.default_rng(0)
    return {x: random.random(x.shape, np.float32) for draft in drafts for x in draft.inputs}


def compare(draft: Draft, converted: Model, source: Model, origin: str, tolerance: float) -> float:
    """The largest error in the draft's outputs. One above `tolerance` is raised, with its cause."""
    expected = source(draft.outputs)
    errors = _errors(converted(draft.outputs), expected)
    for value, array in expected.items():
        if array.size and not np.isfinite(array).any():
            log.warning("%s: %r is not finite on the check's input.", origin, value.name)
    worst = max(errors, key=errors.__getitem__, default=None)
    if worst is None or errors[worst] <= tolerance:
        return errors[worst] if worst else 0.0

    computed = (step for step in draft.steps if step.definition.type != "Input")
    expected = source([top for step in computed for top in step.tops])
    inner = errors | _errors(converted(list(expected)), expected)
    step, error = next(
        ((s, inner[top]) for s in draft.steps for top in s.tops if inner.get(top, 0) > tolerance),
        next((s, errors[worst]) for s in draft.steps if worst in s.tops),
    )
    raise DefinitionError(
        f"{origin}: once converted, {worst.name!r} has a relative error of {errors[worst]:.1e}, "
        f"above {tolerance:g}. The first layer that differs is {step.definition.name!r} "
        f"({step.definition.type}), by {error:.1e}. Nothing was written. If the net only "
        "magnifies rounding, raise --tolerance."
    )


def _errors(actual: Mapping[Value, Array], expected: Mapping[Value, Array]) -> dict[Value, float]:
    return {value: difference(actual[value], array) for value, array in expected.items()}
