"""Rewriting a model in the layers and fields of BVLC Caffe 1.0, exactly or not at all.

A rule writes one layer in simpler ones, which are rewritten in turn unless they are allowed.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from recaffe.convert.bvlc import arranging, elementwise, pooling, resizing  # noqa: F401 (rules)
from recaffe.convert.bvlc.rules import RULES, Rule
from recaffe.convert.portable import MASTER_TYPES, fork_fields, needs_a_fork
from recaffe.errors import DefinitionError, UsageError
from recaffe.formats.draft.model import Draft, NoExactForm, Step, Value, unique
from recaffe.layers import layer_class

TARGETS = ("recaffe", "bvlc")
# Besides types of layer, these two ways of rounding a pooling down may be allowed.
_ROUNDING_FIELDS = ("round_mode", "ceil_mode")


def check_target(target: str, allow: str | Sequence[str]) -> frozenset[str]:
    """The allowed names, once they and the target are known to make sense."""
    allowed = frozenset([allow] if isinstance(allow, str) else allow)
    if target not in TARGETS:
        raise UsageError(f"the target is {' or '.join(TARGETS)}, not {target!r}")
    if allowed and target != "bvlc":
        raise UsageError("--allow names exceptions to --target bvlc; give that too")
    return allowed


def for_bvlc(draft: Draft, allowed: Collection[str], origin: str) -> Draft:
    """A model of the same values, in which only the `allowed` layers need a fork."""
    for name in set(allowed).difference(_ROUNDING_FIELDS, (s.definition.type for s in draft.steps)):
        try:
            layer_class(name)
        except DefinitionError as error:
            raise UsageError(f"--allow: {error}") from None
    result = draft.with_steps(draft.steps)
    steps, result.steps = result.steps, []
    producers = {top: step for step in steps for top in step.tops}
    taken = {step.definition.name for step in steps}
    rewritten: set[Value] = set()
    refusals = []
    for step in steps:
        name, kind = step.definition.name, step.definition.type
        try:
            rule = arranging.rule_across_layers(step, producers, allowed)
            parts = _applied(rule, step, allowed) if rule else _lowered(step, allowed)
        except NoExactForm as error:
            refusals.append(f"\n  layer {name!r} ({kind}): {error}")
            continue
        result.steps += parts
        if parts == [step]:
            # A rewritten layer's top may share its memory with a blob that others still read.
            step.in_place = step.in_place if rewritten.isdisjoint(step.bottoms) else ()
            continue
        rewritten.update(step.tops)
        for part in parts:
            is_last = part is parts[-1]
            own = name if is_last else unique(f"{name}/{part.definition.type.lower()}", taken)
            part.definition.name = own
            for top in part.tops:
                top.name = top.name or own
    if refusals:
        raise DefinitionError(
            f"{origin} has no exact form in BVLC Caffe 1.0:{''.join(refusals)}\n--allow keeps a "
            "type of layer that your toolchain has, and --outputs ends the net before one."
        )
    result.prune()
    return result


def _lowered(step: Step, allowed: Collection[str]) -> list[Step]:
    definition = step.definition
    if definition.type in allowed or _is_acceptable(step, allowed):
        return [step]
    if definition.type == "Interpolate" and "Interp" in allowed and resizing.is_interp(step):
        return _applied(resizing.as_interp, step, allowed)
    if definition.type in RULES and not any(definition.loss_weight):
        return _applied(RULES[definition.type], step, allowed)
    fields = fork_fields(definition)
    raise NoExactForm(f"Caffe lacks {', '.join(fields)}" if fields else "Caffe has no such layer")


def _is_acceptable(step: Step, allowed: Collection[str]) -> bool:
    """Whether Caffe with the allowed fields reads the step. This may respell its rounding."""
    definition = step.definition
    if definition.type != "Pooling":
        return definition.type not in MASTER_TYPES and not needs_a_fork(definition)
    if step.bottoms[0].ndim != 4 or needs_a_fork(definition):
        return False
    settings = definition.pooling_param
    if settings.HasField("round_mode") and "round_mode" not in allowed:
        if "ceil_mode" not in allowed:
            return False
        settings.ceil_mode = settings.round_mode == settings.CEIL
        settings.ClearField("round_mode")
    return True


def _applied(rule: Rule, step: Step, allowed: Collection[str]) -> list[Step]:
    """The steps that a rule writes. The last of them has the top of the step that they replace."""
    draft = Draft()
    y = rule(draft, step)
    draft.outputs = [y]
    draft.prune()
    if not draft.steps or draft.steps[-1].tops != [y]:
        draft.add("Split", [y])
    draft.steps[-1].tops = list(step.tops)
    return [part for each in draft.steps for part in _lowered(each, allowed)]
