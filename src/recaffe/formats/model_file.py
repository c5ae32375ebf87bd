"""What a reader makes of a model's file, whatever its format."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from recaffe.errors import FileError
from recaffe.formats.caffe.prototxt import read_net, to_text
from recaffe.formats.caffe.schema import Message
from recaffe.formats.caffe.weights import StoredLayer, read_weights
from recaffe.formats.files import PathLike
from recaffe.formats.metadata import as_comments, read_comments


@dataclass(frozen=True, eq=False)
class ImageSettings:
    """How a picture becomes a net's input. None leaves a setting to some other source."""

    # The (height, width) to resize to, or the length of the shorter side.
    size: int | Sequence[int] | None = None
    # The side, or the (height, width), of the part in the centre that is kept.
    crop: int | Sequence[int] | None = None
    # Whether to keep the proportions, between grey bars.
    letterbox: bool | None = None
    # Whether the net takes red first. `mean` and `std` are in the net's order.
    rgb: bool | None = None
    # One value, one for each channel, an image of (channels, height, width), or its file.
    mean: ArrayLike | PathLike | None = None
    # The net sees (pixel - mean) * scale / std.
    scale: float | None = None
    std: ArrayLike | None = None

    @property
    def given(self) -> list[str]:
        """The names of those that are set."""
        return [name for name, value in vars(self).items() if value is not None]

    def over(self, defaults: ImageSettings) -> ImageSettings:
        return dataclasses.replace(defaults, **{name: getattr(self, name) for name in self.given})


@dataclass(frozen=True, eq=False)
class ModelFile:
    """A Caffe definition, and the way to its weights. Other formats derive from this."""

    # The file's name, for messages and for finding the files that it names.
    origin: str
    definition: Message
    # What the format itself says of the net's input.
    images: ImageSettings = dataclasses.field(default_factory=ImageSettings)
    # The weights of a format that keeps them in the same file.
    own_weights: Sequence[StoredLayer] | None = None
    # By input and axis, the sizes that the file leaves free but that these layers depend on.
    fixed_sizes: Mapping[str, Mapping[int, int]] = dataclasses.field(default_factory=dict)
    # The classes' names, where the file gives them.
    labels: Sequence[str] = dataclasses.field(default=(), kw_only=True)

    @property
    def metadata(self) -> dict[str, Any]:
        """What a file that is made from this one should carry on, as `formats.metadata` has it."""
        settings = {name: getattr(self.images, name) for name in self.images.given}
        return settings | ({"labels": list(self.labels)} if self.labels else {})

    def with_metadata(self, metadata: Mapping[str, Any]) -> ModelFile:
        settings = {name: value for name, value in metadata.items() if name != "labels"}
        labels = tuple(metadata.get("labels", ()))
        return dataclasses.replace(self, images=ImageSettings(**settings), labels=labels)

    def as_prototxt(self) -> str:
        return as_comments(self.metadata) + to_text(self.definition)

    def for_shapes(self, shapes: Mapping[str, Sequence[int]]) -> ModelFile:
        """The model whose layers suit these input shapes, where "" is the first input."""
        return self

    def read_weights(self, path: PathLike) -> list[StoredLayer]:
        try:
            return read_weights(path)
        except FileError as error:
            if Path(path).suffix.lower() != ".weights" or not Path(path).is_file():
                raise
            advice = f"If it is Darknet's, give its .cfg in place of {self.origin}."
            raise FileError(f"{error} {advice}") from None

    def with_definition(self, definition: Message) -> ModelFile:
        """The same model, wired another way."""
        return dataclasses.replace(self, definition=definition)


def read_model(path: str) -> ModelFile:
    """The reader of Caffe's own models."""
    return ModelFile(path, read_net(path)).with_metadata(read_comments(path))
