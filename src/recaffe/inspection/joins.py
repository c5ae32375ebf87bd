"""Which earlier layer to change when the bottoms of a Concat or an Eltwise do not fit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recaffe.graph.ops import Shape
from recaffe.inspection.entry import Entry


class _Step(NamedTuple):
    """One top of a layer."""

    entry: Entry
    shape: Shape


def advice_for_join(entry: Entry) -> str:
    """The end of the layer's message, or nothing if it is not that kind of mistake."""
    if entry.definition.type not in ("Concat", "Eltwise") or len(entry.sources) < 2:
        return ""
    branches = [list(_behind(source)) for source in entry.sources]
    shapes = [branch[0].shape for branch in branches]
    if len(set(map(len, shapes))) > 1:
        return f". {_givers(branches)}; flatten or reshape them to as many axes"
    axes = set(range(len(shapes[0])))
    if entry.definition.type == "Concat":
        settings = entry.definition.concat_param
        joined = settings.concat_dim if settings.HasField("concat_dim") else settings.axis
        axes -= {joined, joined + len(axes)}
    axis = next((a for a in sorted(axes) if len({shape[a] for shape in shapes}) > 1), None)
    if axis is None:
        return ""
    # The size that most bottoms have is taken to be right. In a tie, any of them may be wrong.
    (usual, most), (_, second) = Counter(shape[axis] for shape in shapes).most_common(2)
    changes = []
    for branch in branches:
        if most == second or branch[0].shape[axis] != usual:
            other = next(b for b in branches if b[0].shape[axis] != branch[0].shape[axis])
            wanted = other[0].shape[axis] if most == second else usual
            shared = {step.entry for step in other}
            own = [step for step in branch if step.entry not in shared]
            changes.append(_changes(own, axis, wanted))
    # A layer that alters the size is likelier to be at fault than one that could have.
    likely = [own[0] for own in changes if own[0]] or [own[1] for own in changes if own[1]]
    fix = f"; change {' or '.join(dict.fromkeys(likely))}" if likely else ""
    return f". {_givers(branches)}{fix}"


def _behind(source: tuple[Entry, int] | None) -> Iterator[_Step]:
    """The layers from a top back to an input, by each one's first bottom."""
    while source:
        entry, top = source
        yield _Step(entry, entry.shapes[top])
        source = entry.sources[0] if entry.sources else None


def _givers(branches: Sequence[Sequence[_Step]]) -> str:
    def maker(branch: Sequence[_Step]) -> str:
        """The name of the last layer of a branch that does not work in place."""
        definitions = (step.entry.definition for step in branch)
        return str(next(each.name for each in definitions if each.top[:1] != each.bottom[:1]))

    shapes = (f"{maker(branch)!r} gives {branch[0].shape}" for branch in branches)
    return "Layer " + ", ".join(dict.fromkeys(shapes))


def _changes(branch: Sequence[_Step], axis: int, wanted: int) -> tuple[str, str]:
    """The setting that gave this axis its size, and failing that one that could mend it."""
    possible = ""
    for entry, shape in branch:
        name, kind, source = repr(entry.name), entry.definition.type, [*entry.sources, None][0]
        if source is None:
            return f"the shape of {name}", ""
        before = source[0].shapes[source[1]]
        is_altered = before[axis : axis + 1] != shape[axis : axis + 1]
        convolves = "convolution" in kind.lower()
        if axis == 1 and (convolves or kind == "InnerProduct"):
            return f"the num_output of {name} from {shape[1]} to {wanted}", ""
        if axis > 1 and (convolves or kind == "Pooling"):
            possible = possible or f"the stride, pad or kernel_size of {name}"
            if is_altered:
                return f"the stride, pad or kernel_size of {name}", ""
        elif is_altered:
            return f"the {'bottoms' if kind == 'Concat' else 'settings'} of {name}", ""
    return "", possible
