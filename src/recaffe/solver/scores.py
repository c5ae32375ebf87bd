"""A net's outputs: reading them, averaging them over batches, and Caffe's way of logging them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import ShapeError
from recaffe.layers.detection.evaluate import Judge, average_precisions
from recaffe.net.net import Net
from recaffe.vision.boxes import Floats

logger = logging.getLogger(__name__)

# Flat arrays by the names of a net's outputs, in alphabetical order.
Outputs = dict[str, NDArray[np.float64]]


def read_outputs(net: Net) -> Outputs:
    blobs = (net.blobs[name] for name in net.outputs)
    return {b.name: b.peek().astype(np.float64).reshape(-1) for b in blobs}


def describe(net: Net, outputs: Outputs) -> Iterator[str]:
    """`NAME = V` for each element, with its share of the loss if it has one."""
    weights = {
        top.name: weight
        for wired in net.layers
        for top, weight in zip(wired.tops, wired.loss_weights, strict=True)
    }
    for name, values in outputs.items():
        weight = weights[name]
        for value in values.tolist():
            share = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
            yield f"{name} = {value:g}{share}"


def log_outputs(kind: str, net: Net, outputs: Outputs) -> None:
    if logger.isEnabledFor(logging.INFO):
        for index, line in enumerate(describe(net, outputs)):
            logger.info("    %s net output #%d: %s", kind, index, line)


@dataclass
class Score:
    """The loss and the outputs of a net, summed over batches. Detections give their mAP."""

    batches: int = 0
    loss_sum: float = 0.0
    sums: Outputs = field(default_factory=dict)
    # Each batch's rows, for the outputs of layers that judge detections.
    verdicts: dict[str, list[Floats]] = field(default_factory=dict)
    ap_version: str = "Integral"

    @classmethod
    def of_next_batch(cls, net: Net) -> Score:
        net.forward()
        net.raise_faults()
        outputs = read_outputs(net)
        verdicts = {
            top.name: [wired.layer.verdicts(outputs.pop(top.name).reshape(top.shape))]
            for wired in net.layers
            for top in wired.tops
            if isinstance(wired.layer, Judge) and top.name in outputs
        }
        return cls(1, net.loss(), outputs, verdicts)

    @property
    def precisions(self) -> dict[str, dict[int, float]]:
        """Each class's average precision, for each output that has them."""
        rows = {name: np.concatenate(parts) for name, parts in self.verdicts.items()}
        return {name: average_precisions(rows[name], self.ap_version) for name in sorted(rows)}

    @property
    def loss(self) -> float:
        return self.loss_sum / max(self.batches, 1)

    @property
    def outputs(self) -> Outputs:
        means = {name: total / self.batches for name, total in self.sums.items()}
        for name, by_class in self.precisions.items():
            means[name] = np.array([sum(by_class.values()) / max(len(by_class), 1)])
        return dict(sorted(means.items()))

    def add(self, other: Score) -> None:
        self.batches += other.batches
        self.loss_sum += other.loss_sum
        for name, parts in other.verdicts.items():
            self.verdicts.setdefault(name, []).extend(parts)
        for name, values in other.sums.items():
            total = self.sums.setdefault(name, np.zeros_like(values))
            if total.size != values.size:
                raise ShapeError(
                    f"the output {name!r} had {total.size} values in one batch and {values.size} "
                    "in another, so it has no average; give it to a Silence layer"
                )
            total += values
