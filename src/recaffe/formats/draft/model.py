"""A model as steps that are wired by values. Names are settled only when it is written."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from recaffe.formats.caffe.custom_blocks import squashed
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.caffe.weights import StoredBlob, StoredLayer
from recaffe.graph.ops import Shape

Array: TypeAlias = NDArray[Any]

_BLOCKS = {
    squashed(block.name): block.name
    for block in pb.LayerParameter.DESCRIPTOR.fields
    if block.name.endswith("_param")
} | {"deconvolution": "convolution_param"}
# Settings that are written even at their defaults: Caffe needs them, or readers expect them.
_STATED = frozenset(
    """ArgMax.axis Clip.max Clip.min Eltwise.operation Interpolate.mode Pooling.pad_h Pooling.pad_w
    Convolution.pad_h Convolution.pad_w Deconvolution.pad_h Deconvolution.pad_w Pooling.pool
    PixelShuffle.upscale_factor Reduction.operation Upsample.scale""".split()  # noqa: SIM905
)


class NoExactForm(Exception):
    """The layers at hand cannot compute this. The message says why, as part of a sentence."""


@dataclass(eq=False)
class Value:
    """A blob between two writes. Layers that work in place make several of one name."""

    name: str = ""
    shape: Shape = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Step:
    """A layer. Its `bottoms` and `tops` count, and not those of its definition."""

    definition: Message
    weights: list[Array]
    bottoms: list[Value]
    tops: list[Value]
    # The positions of the tops that overwrite their bottoms.
    in_place: Sequence[int] = ()
    # The part of the source that it came from, which it is named after.
    scope: str = ""


@dataclass
class Draft:
    name: str = ""
    steps: list[Step] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    # Given to the steps that are added.
    scope: str = ""

    def __post_init__(self) -> None:
        self._producers: dict[Value, Step] = {}
        self._twins: dict[tuple[Any, ...], Step] = {}

    @property
    def inputs(self) -> list[Value]:
        return [top for step in self.steps if step.definition.type == "Input" for top in step.tops]

    def add(
        self,
        kind: str,
        bottoms: Sequence[Value],
        shape: Sequence[int] | None = None,
        weights: Sequence[Array] = (),
        frozen: bool = False,
        /,
        **settings: Any,
    ) -> Value:
        """A layer's one top, by default shaped as its bottom. `frozen` weights never learn."""
        definition = layer_definition(kind, settings)
        for _ in weights if frozen else ():
            definition.param.add(lr_mult=0, decay_mult=0)
        shapes = [bottoms[0].shape if shape is None else shape]
        return self.append(definition, bottoms, shapes, weights)[0]

    def append(
        self,
        definition: Message,
        bottoms: Sequence[Value],
        shapes: Sequence[Sequence[int]],
        weights: Sequence[Array] = (),
    ) -> list[Value]:
        """A layer's tops. One without weights that is already there is not added again."""
        key = (definition.SerializeToString(), len(shapes), *bottoms)
        if key in self._twins:
            return self._twins[key].tops
        tops = [Value("", tuple(map(int, shape))) for shape in shapes]
        if any(size < 1 for top in tops for size in top.shape):
            raise NoExactForm("its result is empty")
        arrays = [np.asarray(array, np.float32, order="C") for array in weights]
        step = Step(definition, arrays, list(bottoms), tops, scope=self.scope)
        self.steps.append(step)
        self._producers.update(dict.fromkeys(tops, step))
        if bottoms and not weights:
            self._twins[key] = step
        return tops

    def add_input(self, name: str, shape: Shape) -> Value:
        value = Value(name, shape)
        self.steps.append(input_step(value))
        return value

    def made_by(self, value: Value | Array, *kinds: str) -> Step | None:
        """The step that was added for a value, if it is of one of these types."""
        step = self._producers.get(value) if isinstance(value, Value) else None
        return step if step and step.definition.type in kinds else None

    def prune(self) -> None:
        """Drop the steps that no output needs. One without a top is there for what it writes."""
        needed, alive = set(self.outputs), []
        for step in reversed(self.steps):
            if not step.tops or not needed.isdisjoint(step.tops):
                needed.update(step.bottoms)
                alive.append(step)
        self.steps = alive[::-1]

    def blob_names(self) -> dict[Value, str]:
        """Each value's own name, unless an input, an output or a later value has taken it."""
        first: dict[Value, Value] = {}
        for step in self.steps:
            for index, top in enumerate(step.tops):
                first[top] = first[step.bottoms[index]] if index in step.in_place else top
        names: dict[Value, str] = {}
        taken: set[str] = set()
        for value in (*self.inputs, *self.outputs, *reversed(first)):
            if first[value] not in names:
                names[first[value]] = unique(value.name, taken)
        return {value: names[origin] for value, origin in first.items()}

    def definition(self) -> Message:
        net, names = pb.NetParameter(name=self.name or None), self.blob_names()
        for step in self.steps:
            net.layer.append(step.definition)
            net.layer[-1].bottom[:] = [names[value] for value in step.bottoms]
            net.layer[-1].top[:] = [names[value] for value in step.tops]
        used = {value for step in self.steps for value in step.bottoms}.union(self.outputs)
        if spare := [names[top] for step in self.steps for top in step.tops if top not in used]:
            # The other parts of a Slice, say, must not become outputs.
            name = unique("silence", {layer.name for layer in net.layer})
            net.layer.add(name=name, type="Silence", bottom=spare)
        return net

    def stored_weights(self) -> list[StoredLayer]:
        return [
            StoredLayer(
                step.definition.name, step.definition.type, [*map(StoredBlob, step.weights)]
            )
            for step in self.steps
            if step.weights
        ]

    def with_steps(self, steps: Iterable[Step]) -> Draft:
        """The same outputs, from copies of these steps, which share their values and weights."""
        copies = [
            Step(copy.deepcopy(s.definition), [*s.weights], [*s.bottoms], [*s.tops], s.in_place)
            for s in steps
        ]
        return Draft(self.name, copies, list(self.outputs))


def input_step(value: Value) -> Step:
    definition = layer_definition("Input", {"shape": [{"dim": value.shape}]})
    definition.name = value.name
    return Step(definition, [], [], [value])


def layer_definition(kind: str, settings: dict[str, Any]) -> Message:
    """A layer with these settings in its own block, but for those at their defaults."""
    if not settings:
        return pb.LayerParameter(type=kind)
    block = _BLOCKS[squashed(kind)]
    definition = pb.LayerParameter(type=kind, **{block: settings})
    for setting, value in getattr(definition, block).ListFields():
        is_single = isinstance(value, int | float)
        if is_single and value == setting.default_value and f"{kind}.{setting.name}" not in _STATED:
            getattr(definition, block).ClearField(setting.name)
    if not getattr(definition, block).ListFields():
        definition.ClearField(block)
    return definition


def unique(name: str, taken: set[str]) -> str:
    """Add an unused name to `taken`, and return it: `name`, or else with _2, _3 and so on."""
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    found = next(candidate for candidate in candidates if candidate not in taken)
    taken.add(found)
    return found
