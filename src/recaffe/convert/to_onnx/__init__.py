"""ONNX, written from the op graph, so that a new layer needs nothing here.

trace at several sizes -> fold and find idioms -> fit each size to the batch -> translate each op
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping

import onnx

from recaffe.convert.to_onnx.probes import Probes
from recaffe.convert.to_onnx.tracing import InputAxis, check_exportable
from recaffe.convert.to_onnx.translate import Translator
from recaffe.errors import DefinitionError
from recaffe.formats.calibration import Range
from recaffe.layers.recurrent import Recurrent
from recaffe.net.net import Net

logger = logging.getLogger(__name__)


def to_onnx(
    net: Net, *, dynamic_batch: bool = True, ranges: Mapping[str, Range] | None = None
) -> onnx.ModelProto:
    """The forward pass of a TEST net whose tops all come from Input layers and weights.

    The layers that have `ranges` are written in int8.
    """
    check_exportable(net)
    if stateful := [repr(wired.name) for wired in net.layers if wired.states]:
        logger.warning(
            "ONNX keeps nothing between calls, so the state of %s starts each call at zero. To "
            "carry it over yourself, set expose_hidden.",
            ", ".join(stateful),
        )
    obstacle = None
    for free_axes in _ways_to_batch(net) if dynamic_batch else ():
        try:
            return Translator(net, Probes(net, free_axes), ranges or {}).model()
        except DefinitionError as error:
            obstacle = error
    model = Translator(net, Probes(net, {}), ranges or {}).model()
    if obstacle:
        logger.warning("The batch size is fixed, because at another: %s", obstacle)
    return model


def _ways_to_batch(net: Net) -> Iterator[Mapping[InputAxis, str]]:
    """Names for the inputs' axes that might be left free, the most general choice first."""
    shapes = {name: net.blobs[name].shape for name in net.inputs if net.blobs[name].shape}
    if not shapes:
        return
    first, *others = shapes
    if recurrent := [wired for wired in net.layers if isinstance(wired.layer, Recurrent)]:
        # Sequences begin with time, which is unrolled, and exposed states with a 1.
        steps, streams = recurrent[0].bottoms[1].shape
        timed = ((steps, streams), (1, streams))
        yield {InputAxis(name, int(shape[:2] in timed)): "batch" for name, shape in shapes.items()}
    if others:
        # As Fast R-CNN's regions are, the other inputs may be counted apart from the images.
        yield {InputAxis(name, 0): "batch" if name == first else f"{name}_rows" for name in shapes}
    yield {InputAxis(name, 0): "batch" for name in shapes if shapes[name][0] == shapes[first][0]}
