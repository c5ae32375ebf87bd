"""What a .cfg becomes: a Caffe definition, the meaning of its heads, and its weights' order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.formats.caffe.schema import Message
from recaffe.formats.darknet.sections import Section
from recaffe.formats.darknet.yolo_head import YoloHead
from recaffe.formats.files import PathLike

Array = NDArray[np.float32]
Arrays = Mapping[str, Array]
# The weights of some layers of the definition, by the layers' names.
LayerWeights = dict[str, list[Array]]


class DarknetOutput(NamedTuple):
    """A section that gives boxes. Its blob is (batch, height, width, channels), undecoded."""

    name: str
    blob: str
    head: YoloHead
    section: Section


class Stored(NamedTuple):
    """A section's part of the weights file, and what its layers make of that."""

    section: Section
    # Darknet's names for the arrays, in the file's order.
    shapes: dict[str, tuple[int, ...]]
    layers: Callable[[Arrays], LayerWeights]
    # An earlier section, whose arrays this one uses.
    shares: Section | None = None


@dataclass
class DarknetModel:
    path: PathLike
    definition: Message
    # Whether it was trained on images that keep their proportions.
    letterbox: bool
    outputs: list[DarknetOutput] = field(default_factory=list)
    stored: list[Stored] = field(default_factory=list)

    @property
    def filters(self) -> list[tuple[int, tuple[int, ...], bool]]:
        """As in version 0.1: each convolution's line, its shape, and whether it is normalised."""
        parts = [x for x in self.stored if len(x.shapes.get("weights", ())) == 4]
        return [(x.section.line, x.shapes["weights"], len(x.shapes) > 2) for x in parts]
