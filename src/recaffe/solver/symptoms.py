"""Signs, while a net trains, that it will learn nothing. Each is reported once."""

from __future__ import annotations

import logging

from recaffe.layers.data.source import SourceLayer
from recaffe.layers.labels import normalization_mode
from recaffe.layers.softmax import LARGEST_TERM, SoftmaxWithLoss
from recaffe.net.net import Net
from recaffe.net.wiring.wired_layer import WiredLayer

logger = logging.getLogger(__name__)

# How many records tell whether the data is sorted by class.
RECORDS_READ = 1000
# Guessing among a billion classes loses less. Only scores that have blown up lose as much.
_SATURATED = LARGEST_TERM / 4
_PATIENCE = 10


def describe_unshuffled(alike: int, batches: int, batch_size: int) -> str | None:
    """What to say if `alike` of a data layer's first `batches` held one label each."""
    if batch_size < 8 or alike <= batches / 2:
        return None
    return (
        f"{alike} of its first {batches} batches hold one class each, so training will go badly. "
        "Give convert_imageset --shuffle, or set shuffle: true"
    )


class Symptoms:
    """Looks at a train net after each iteration."""

    def __init__(self, net: Net) -> None:
        softmaxes = [wired for wired in net.layers if isinstance(wired.layer, SoftmaxWithLoss)]
        self._losses = [wired for wired in softmaxes if wired.loss_weights[0] and _is_mean(wired)]
        self._saturated_since: int | None = None
        labels = {wired.bottoms[1].data_memory for wired in softmaxes}
        # For each data layer that gives classes: whether each batch so far had only one.
        self._alike: dict[WiredLayer, list[bool]] = {
            wired: []
            for wired in net.layers
            if wired.definition.type in ("Data", "ImageData", "HDF5Data")
            and len(wired.tops) > 1
            and wired.tops[1].data_memory in labels
        }

    def look(self, iteration: int, is_measured: bool) -> None:
        """Warn of any sign that has appeared.

        `is_measured` says that the device has been waited for, so losses cost nothing.
        """
        for wired in list(self._alike):
            self._look_at_labels(wired)
        if is_measured and self._losses:
            self._look_at_losses(iteration)

    def _look_at_labels(self, wired: WiredLayer) -> None:
        layer, alike = wired.layer, self._alike[wired]
        assert isinstance(layer, SourceLayer)
        labels = wired.feeds[1].copy(wired.feeds[1].shape)
        alike.append(bool(labels.min() == labels.max()))
        if len(alike) * layer.batch_size >= min(layer.record_count, RECORDS_READ):
            del self._alike[wired]
            if message := describe_unshuffled(sum(alike), len(alike), layer.batch_size):
                logger.warning("%s: %s", wired.place, message)

    def _look_at_losses(self, iteration: int) -> None:
        worst = max(self._losses, key=lambda wired: float(wired.tops[0].peek()))
        loss = float(worst.tops[0].peek())
        if not loss > _SATURATED:
            self._saturated_since = None
        elif self._saturated_since is None:
            self._saturated_since = iteration
        elif iteration - self._saturated_since >= _PATIENCE:
            self._losses = []
            logger.warning(
                "%s: the loss is %g, and has been very high since iteration %d. A sample loses "
                "%g, and no more, when its label's probability rounds to zero: the scores have "
                "blown up. Lower base_lr, scale the input, or set clip_gradients.",
                *(worst.place, loss, self._saturated_since, LARGEST_TERM),
            )


def _is_mean(wired: WiredLayer) -> bool:
    """Whether the loss is divided by the number of its terms."""
    settings = wired.definition.loss_param
    mode = normalization_mode(settings, settings.VALID)
    is_plain = mode == settings.BATCH_SIZE and len(wired.bottoms[0].shape) == 2
    return not settings.weight_by_label_freqs and (
        is_plain or mode in (settings.VALID, settings.FULL)
    )
