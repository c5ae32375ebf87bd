"""Other shapes for a net's inputs, and stand-ins for data that is not at hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from recaffe.errors import UsageError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.graph.ops import Shape

# By blob name. The empty name stands for the net's first blob.
Shapes = Mapping[str, Shape]


def resize_inputs(layers: Sequence[Message], shapes: Shapes, origin: str) -> None:
    """Give a net's inputs these shapes, in place.

    A data layer that is given one becomes an Input.
    """
    sources = [layer for layer in layers if layer.top and not layer.bottom]
    names = list(dict.fromkeys(top for layer in sources for top in layer.top))
    shapes = {name or next(iter(names), ""): shape for name, shape in shapes.items()}
    if unknown := [name for name in shapes if name not in names]:
        known = ", ".join(map(repr, names)) or "none"
        raise UsageError(f"{origin}: --shape names {unknown[0]!r}, but the inputs are {known}")
    for layer in sources:
        given = [shapes[top] for top in layer.top if top in shapes]
        if given:
            own = [tuple(shape.dim) for shape in layer.input_param.shape] or [given[0][:1]]
            each = [shapes.get(top, own[index % len(own)]) for index, top in enumerate(layer.top)]
            layer.CopyFrom(as_input(layer, each))


def as_input(layer: Message, shapes: Sequence[Shape]) -> Message:
    stand_in = pb.LayerParameter(
        name=layer.name, type="Input", top=layer.top, include=layer.include, exclude=layer.exclude
    )
    stand_in.input_param.shape.extend(pb.BlobShape(dim=shape) for shape in shapes)
    return stand_in


def likely_shapes(layer: Message) -> list[Shape] | None:
    """What an image layer's settings tell of its tops, taking colour unless they say grey."""
    if layer.type not in ("Data", "ImageData", "WindowData"):
        return None
    transform, listed = layer.transform_param, layer.image_data_param
    batch = layer.data_param.batch_size or listed.batch_size or layer.window_data_param.batch_size
    height = transform.crop_size or transform.resize_height or listed.new_height
    width = transform.crop_size or transform.resize_width or listed.new_width
    channels = 1 if transform.force_gray or not listed.is_color else 3
    shapes: list[Shape] = [(batch, channels, height, width), (batch,)]
    return shapes[: len(layer.top)] if all(shapes[0]) else None
