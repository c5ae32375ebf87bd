"""Mistakes that let a net be built, and then spoil its results without a sign."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from recaffe.graph.tensor import Node
from recaffe.net.wiring.wired_layer import WiredLayer


def of_definition(wired: WiredLayer, nodes: Sequence[Node], source: str | None) -> Iterator[str]:
    """Warnings about a layer's settings.

    `nodes` are the layer's forward, and `source` the type that wrote its first bottom.
    """
    layer = wired.definition
    for node in nodes:
        if layer.type != "Deconvolution" and (window := getattr(node.op, "window", None)):
            size = node.inputs[0].shape[2:]
            axes = zip(size, *window, strict=True)
            if any(dilation * (k - 1) + 1 > n + 2 * pad for n, k, _, pad, dilation in axes):
                yield (
                    f"the kernel {window.kernel} is larger than the padded input {size}, so part "
                    "of it never sees anything; check the input's size"
                )
    if layer.type == "SoftmaxWithLoss" and source == "Softmax":
        yield "it applies softmax again to a Softmax's output; give it the scores themselves"
    if layer.type == "BatchNorm" and not (wired.layer.context.training or _is_frozen(wired)):
        yield (
            "use_global_stats: false makes each result depend on the rest of its batch; remove "
            "it to use the learned statistics"
        )


def of_weights(wired: WiredLayer, origin: str) -> Iterator[str]:
    """Warnings about the weights that the layer has just been given from the file `origin`."""
    if not all(np.isfinite(weight.peek()).all() for weight in wired.weights):
        yield f"{origin} holds NaN or infinity for it; use an earlier snapshot"


def on_empty_statistics(layers: Sequence[WiredLayer]) -> str | None:
    """What to say if BatchNorm layers divide by variances that were never gathered."""
    names = [
        repr(wired.name)
        for wired in layers
        if wired.definition.type == "BatchNorm"
        and _is_frozen(wired)
        and not wired.weights[1].read().any()
    ]
    if not names:
        return None
    return (
        f"the BatchNorm statistics of {', '.join(names[:8])}{' and more' * (len(names) > 8)} are "
        "empty, so each such layer multiplies its input by 1/sqrt(eps). Load weights that have "
        "statistics, or gather them by training without use_global_stats: true"
    )


def _is_frozen(norm: WiredLayer) -> bool:
    """Whether a BatchNorm uses its stored statistics. NVCaffe's, of five weights, goes by phase."""
    settings = norm.definition.batch_norm_param
    if settings.HasField("use_global_stats") and len(norm.weights) == 3:
        return bool(settings.use_global_stats)
    return not norm.layer.context.training
