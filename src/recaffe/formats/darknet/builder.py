"""Adding Caffe's layers for one section after another.

Layers have the names that OpenCV gives them, and each writes a blob of its own name. Those that
OpenCV has no counterpart for have a slash in theirs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from recaffe.formats.darknet.model import DarknetModel
from recaffe.formats.darknet.sections import Section


def _leaky(slope: float) -> tuple[str, dict[str, Any]]:
    return "ReLU", {"relu_param": {"negative_slope": slope}}


def _times(factor: float) -> tuple[str, dict[str, Any]]:
    return "Power", {"power_param": {"scale": factor}}


# The layers that compute each activation.
_ACTIVATIONS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "linear": [],
    "leaky": [_leaky(0.1)],
    "revleaky": [_leaky(0.1)],
    "relie": [_leaky(0.01)],
    "ramp": [_leaky(1 / 11), _times(1.1)],
    "relu": [("ReLU", {})],
    "relu6": [("Clip", {"clip_param": {"min": 0, "max": 6}})],
    "hardtan": [("Clip", {"clip_param": {"min": -1, "max": 1}})],
    "logistic": [("Sigmoid", {})],
    "loggy": [_times(0.5), ("TanH", {})],
    "tanh": [("TanH", {})],
    "mish": [("Mish", {})],
    "swish": [("Swish", {})],
    "silu": [("Swish", {})],
    "elu": [("ELU", {})],
    "selu": [("ELU", {"elu_param": {"alpha": 1.6732}}), _times(1.0507)],
}


class Blob(NamedTuple):
    """A section's result, with its sizes for the input that [net] gives."""

    name: str
    channels: int
    height: int
    width: int
    # Whether it lacks the axes of height and width, as after [connected].
    is_flat: bool = False
    # Whether a head has taken it. Darknet hands on other numbers than these.
    is_spent: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def values(self) -> int:
        return self.channels * self.height * self.width

    def named(self, name: str) -> "Blob":
        return self._replace(name=name)

    def __str__(self) -> str:
        return f"{self.width} x {self.height} x {self.channels}"


class Builder:
    """Writes a Darknet model's sections as Caffe layers.

    With `as_opencv`, they compute what OpenCV's importer makes of the sections.
    """

    def __init__(self, model: DarknetModel, as_opencv: bool) -> None:
        self.model, self.as_opencv = model, as_opencv
        self.sections: list[Section] = []
        self.results: list[Blob] = []
        # How far OpenCV's numbers are ahead of Darknet's, which they leave at a [crop].
        self.lead = 0

    def name(self, prefix: str, ahead: int = 0) -> str:
        return f"{prefix}_{len(self.results) + self.lead + ahead}"

    def add(self, name: str, kind: str, bottoms: Sequence[str], **settings: Any) -> str:
        self.model.definition.layer.add(
            name=name, type=kind, bottom=bottoms, top=[name], **settings
        )
        return name

    def reshape(self, name: str, bottom: str, sizes: Sequence[int], **where: int) -> str:
        return self.add(name, "Reshape", [bottom], reshape_param={"shape": {"dim": sizes}, **where})

    def split(self, name: str, bottom: str, axis: int, ends: Sequence[int]) -> list[str]:
        """The blob, cut at these places."""
        tops = [f"{name}/from_{start}" for start in (0, *ends)]
        self.add(name, "Slice", [bottom], slice_param={"axis": axis, "slice_point": ends})
        self.model.definition.layer[-1].top[:] = tops
        return tops

    def part(self, name: str, x: Blob, axis: int, start: int, count: int) -> Blob:
        """`count` of the channels (axis 1), rows or columns."""
        sizes = [x.channels, x.height, x.width]
        ends = sorted({0, start, start + count, sizes[axis - 1]})
        unused = self.split(name, x.name, axis, ends[1:-1])
        self.model.definition.layer[-1].top[ends.index(start)] = name
        del unused[ends.index(start)]
        if unused:
            self.model.definition.layer.add(name=f"{name}/rest", type="Silence", bottom=unused)
        sizes[axis - 1] = count
        return Blob(name, sizes[0], sizes[1], sizes[2])

    def earlier(self, section: Section, key: str) -> list[int]:
        numbers, count = section.integers(key), len(self.results)
        if not numbers or not all(-count <= number < count for number in numbers):
            raise section.error(f"{key} must name some of the {count} earlier layers", key)
        return numbers

    def sources(self, section: Section, key: str) -> list[Blob]:
        return [
            self.as_image(self.usable(section, self.results[number]), f"source_{index}")
            for index, number in enumerate(self.earlier(section, key))
        ]

    def usable(self, section: Section, x: Blob) -> Blob:
        if x.is_spent:
            raise section.error("its input is a head's result; go back with a [route] first")
        return x

    def as_image(self, x: Blob, role: str = "input") -> Blob:
        if not x.is_flat:
            return x
        name = self.reshape(f"{self.name('image')}/{role}", x.name, [0, -1, 1, 1])
        return Blob(name, x.channels, 1, 1)

    def windows(self, section: Section, x: Blob, slack: int, strides: Sequence[int]) -> Blob:
        """The sizes after sliding a window, where `slack` is the padding less the window."""
        height, width = ((n + slack) // step + 1 for n, step in zip(x.size, strides, strict=True))
        if min(height, width) < 1:
            raise section.error(f"its window is larger than its input of {x}", "size")
        return x._replace(height=height, width=width)

    def check_sizes(self, section: Section, key: str, blobs: Sequence[Blob]) -> None:
        # OpenCV goes by the size of the blob that it is given, whatever [net] says.
        if len({x.size for x in blobs}) > 1 and not self.as_opencv:
            sizes = " and ".join(map(str, blobs))
            fix = f"check {key}, and that the strides divide the width and height in [net]"
            raise section.error(f"it joins {sizes}, which need one width and height; {fix}", key)

    def activate(self, section: Section, x: Blob, default: str = "linear") -> Blob:
        kind = section.text("activation", default)
        if kind not in _ACTIVATIONS:
            known = ", ".join(_ACTIVATIONS)
            raise section.error(f"activation={kind} is not supported, only {known}", "activation")
        name, steps = self.name(kind, ahead=1), _ACTIVATIONS[kind]
        for left, (layer_type, settings) in zip(range(len(steps))[::-1], steps, strict=True):
            x = x.named(
                self.add(f"{name}/begun" if left else name, layer_type, [x.name], **settings)
            )
        return x


def strides_of(section: Section) -> list[int]:
    stride = section.integer("stride", 1, 1)
    return [section.integer(key, stride, 1) for key in ("stride_y", "stride_x")]
