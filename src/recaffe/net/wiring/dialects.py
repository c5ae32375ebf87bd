"""Telling which fork a net is from, where forks give one type of layer different meanings.

Nothing in such a layer says whose it is, but the rest of the net does. What is found is written to
the layer's `dialect`, unless the definition sets that itself.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from fractions import Fraction

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.layers.detection.priors import count_priors

logger = logging.getLogger(__name__)

_Dialect = pb.LayerParameter
_WINDOWS = {"Pooling": "pooling_param"} | dict.fromkeys(
    ("Convolution", "Deconvolution", "ConvolutionDepthwise", "DepthwiseConvolution"),
    "convolution_param",
)
# These leave every value where it is in the picture.
_IN_PLACE = """AbsVal BatchNorm Bias BN BNLL Concat Dropout Eltwise ELU Exp Log LRN MVN Power PReLU
    ReLU ReLU6 Scale Sigmoid Slice Softmax Split TanH Threshold"""


class _Ancestry:
    """Which layer makes each bottom of each layer."""

    def __init__(self, layers: Sequence[Message]) -> None:
        self.layers = layers
        self.parents: list[list[int | None]] = []
        writers: dict[str, int] = {}
        for index, layer in enumerate(layers):
            self.parents.append([writers.get(name) for name in layer.bottom])
            writers.update(dict.fromkeys(layer.top, index))

    def of_type(self, *types: str) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.type in types]

    def line(self, index: int | None) -> Iterator[int]:
        """A layer, the maker of its first bottom, and so on."""
        while index is not None:
            yield index
            index = next(iter(self.parents[index]), None)

    def joined(self, index: int | None, kind: str) -> list[Message]:
        """The nearest layer of this type on each branch that Concat layers join."""
        for step in self.line(index):
            if self.layers[step].type == kind:
                return [self.layers[step]]
            if self.layers[step].type == "Concat":
                return [layer for part in self.parents[step] for layer in self.joined(part, kind)]
        return []


def mark_dialects(layers: Sequence[Message], origin: str) -> None:
    """Write into one phase's `layers` which fork's meaning each has, judging by the others."""
    net, types = _Ancestry(layers), {layer.type for layer in layers}
    if "ImageLabelmapData" in types:
        # HED's fork is older than crop_param.
        is_rcf = "AutoCrop" in types or any(layer.HasField("crop_param") for layer in layers)
        edges = _Dialect.RCF if is_rcf else _Dialect.HED
        _mark(net, edges, "ImageLabelmapData", "SigmoidCrossEntropyLoss")
    _mark_priors(net)
    _align_crops(net, origin)
    if not types.isdisjoint({"LabelSpecificAdd", "MarginInnerProduct", "Flip"}) or any(
        layer.inner_product_param.normalize or layer.HasField("normalize_param") for layer in layers
    ):
        for layer in (layers[index] for index in net.of_type("Normalize")):
            if not (layer.HasField("dialect") or layer.HasField("norm_param") or layer.param):
                layer.dialect = _Dialect.AM_SOFTMAX


def _mark(net: _Ancestry, dialect: int, *types: str) -> None:
    for layer in (net.layers[index] for index in net.of_type(*types)):
        if not layer.HasField("dialect"):
            layer.dialect = dialect
            name = _Dialect.Dialect.Name(dialect)
            logger.info("Taking layer %s to have dialect: %s", layer.name, name)


def _mark_priors(net: _Ancestry) -> None:
    """Set each PriorBox's dialect by the number of offsets that the convolutions predict."""
    for index in net.of_type("DetectionOutput", "MultiBoxLoss"):
        layer, parents = net.layers[index], net.parents[index]
        shares = layer.detection_output_param.share_location
        if len(parents) < 3 or not (shares and layer.multibox_loss_param.share_location):
            continue
        heads = net.joined(parents[0], "Convolution")
        counts = [head.convolution_param.num_output // 4 for head in heads]
        priors = [prior.prior_box_param for prior in net.joined(parents[2], "PriorBox")]
        for dialect in (_Dialect.USUAL, _Dialect.FACEBOXES, _Dialect.TEXTBOXES):
            if counts == [count_priors(settings, dialect) for settings in priors]:
                if dialect == _Dialect.FACEBOXES:
                    _mark(net, dialect, "PriorBox", "AnnotatedData")
                elif dialect == _Dialect.TEXTBOXES:
                    _mark(net, dialect, "PriorBox")
                break


def _align_crops(net: _Ancestry, origin: str) -> None:
    """Give crops the offsets that HED, RCF and the first FCNs work out, and Caffe does not.

    Such a net pads its first convolution beyond the kernel, so that there is something to cut.
    """
    crops = [net.layers[index] for index in net.of_type("Crop")]
    are_bare = bool(crops) and not any(crop.HasField("crop_param") for crop in crops)
    is_hed = are_bare and any(
        pad >= extent
        for index in net.of_type("Convolution")
        for extent, _, pad in _window(net.layers[index])
    )
    moved = []
    for index in net.of_type("Crop", "AutoCrop"):
        layer = net.layers[index]
        is_told = layer.type == "AutoCrop" or layer.dialect == _Dialect.HED
        is_guessed = is_hed and not layer.HasField("dialect")
        if len(layer.bottom) != 2 or layer.HasField("crop_param") or not (is_told or is_guessed):
            continue
        if (offsets := _offsets(net, index)) is not None:
            layer.crop_param.offset.extend(offsets)
            if any(offsets) and not is_told:
                moved.append(f"{layer.name} by {offsets[0]}")
        elif is_told:
            raise DefinitionError(
                f"layer {layer.name!r} ({layer.type}): its bottoms do not line up by a "
                "whole number of pixels; give crop_param { offset: ... }"
            )
    if moved:
        logger.warning(
            "%s: Crop layers without offsets are aligned as in HED and the first FCNs: %s. To cut "
            "from the corner, as BVLC Caffe does, give them crop_param { offset: 0 }.",
            *(origin, ", ".join(moved)),
        )


def _offsets(net: _Ancestry, crop: int) -> list[int] | None:
    """Where the second bottom's first pixel is in the first, down and across."""
    first, second = (list(net.line(parent)) for parent in net.parents[crop])
    offsets = []
    for axis in (0, 1):
        own, wanted = (
            _placement([net.layers[step] for step in line if step not in other], axis)
            for line, other in ((first, second), (second, first))
        )
        if set(first).isdisjoint(second) or not own or not wanted or own[0] != wanted[0]:
            return None
        offsets.append((wanted[1] - own[1]) / own[0])
    is_whole = all(offset >= 0 and offset.denominator == 1 for offset in offsets)
    return list(map(int, offsets)) if is_whole else None


def _placement(line: Sequence[Message], axis: int) -> tuple[Fraction, Fraction] | None:
    """The spacing and first place of the pixels at the end of a line, in those at its start."""
    spacing, start = Fraction(1), Fraction(0)
    for layer in reversed(line):
        if layer.type in _WINDOWS:
            extent, stride, pad = _window(layer)[axis]
            centre = Fraction(extent - 1, 2) - pad
            if layer.type == "Deconvolution":
                spacing /= stride
                start -= centre * spacing
            else:
                start += centre * spacing
                spacing *= stride
        elif layer.type in ("Crop", "AutoCrop"):
            start += (list(layer.crop_param.offset) * 2 or [0, 0])[-2:][axis] * spacing
        elif layer.type not in _IN_PLACE.split():
            return None
    return spacing, start


def _window(layer: Message) -> list[tuple[int, int, int]]:
    """The kernel's extent, the stride and the padding, down and across."""
    settings = getattr(layer, _WINDOWS[layer.type])

    def side(field: str, axis: int, default: int) -> int:
        own = getattr(settings, f"{field.removesuffix('_size')}_{'hw'[axis]}", 0)
        return int(own or (list(getattr(settings, field)) * 2 or [0, 0])[axis] or default)

    extents = [side("dilation", a, 1) * (side("kernel_size", a, 1) - 1) + 1 for a in (0, 1)]
    return [(extents[a], side("stride", a, 1), side("pad", a, 0)) for a in (0, 1)]
