"""Mistakes that let a net be built, and show only later or never."""

from __future__ import annotations

import functools
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from recaffe import backends
from recaffe.errors import DeviceError
from recaffe.formats.files import PathLike
from recaffe.inspection.survey import Entry, Survey
from recaffe.layers.data.source import SourceLayer
from recaffe.net.net import Net
from recaffe.net.plans.footprint import check_room, least_bytes
from recaffe.net.wiring import oddities
from recaffe.net.wiring.wired_layer import errors_at
from recaffe.solver.nets import build_nets
from recaffe.solver.settings import load_settings
from recaffe.solver.symptoms import RECORDS_READ, describe_unshuffled

_FILLED = {
    **dict.fromkeys(("Convolution", "Deconvolution"), "convolution_param"),
    **dict.fromkeys(("LSTM", "RNN"), "recurrent_param"),
    "InnerProduct": "inner_product_param",
    "Embed": "embed_param",
}


def find_mistakes(survey: Survey) -> None:
    """Look for likely mistakes in a net, and add them to the survey's problems."""
    _check_names(survey)
    _check_fillers(survey)
    _check_memory(survey)
    if survey.training and (empty := oddities.on_empty_statistics(survey.layers)):
        survey.problems.warn(f"{survey.origin}: {empty}")
    for entry in survey.entries:
        if entry.wired:
            for message in (
                oddities.of_weights(entry.wired, str(survey.weights)) if survey.weights else ()
            ):
                survey.problems.warn(f"{entry.wired.place}: {message}", entry.index)
            with survey.problems.gathering(entry.index), errors_at(entry.wired.place):
                _check_data(survey, entry)


def check_solver(survey: Survey, path: PathLike) -> None:
    """What training would say at its start."""
    with survey.problems.gathering():
        settings = load_settings(path, str(path))
        if survey.is_complete:
            build_nets(settings, str(path), functools.partial(Net, device="reference"))


def _check_names(survey: Survey) -> None:
    counts = Counter(entry.name for entry in survey.entries)
    for entry in survey.entries:
        if (count := counts[entry.name]) > 1:
            survey.problems.warn(
                f"{survey.origin}: {count} layers are called {entry.name!r}. Weights are matched "
                "by name; rename them",
                entry.index,
            )


def _check_fillers(survey: Survey) -> None:
    empty = [
        entry
        for entry in survey.entries
        if entry.wired
        and (settings := _FILLED.get(entry.definition.type))
        and not getattr(entry.definition, settings).HasField("weight_filler")
        and entry.wired.weight_gradients[0]
        and entry.wired.weights[0].data_memory.is_zero
    ]
    if survey.training and empty:
        names = ", ".join(repr(entry.name) for entry in empty[:8]) + " and more" * (len(empty) > 8)
        survey.problems.warn(
            f"{survey.origin}: with no weight_filler, the weights of {names} start at zero, from "
            'where hidden layers never learn. Add weight_filler { type: "xavier" }, or load '
            "weights",
            empty[0].index,
        )


def _check_memory(survey: Survey) -> None:
    if survey.layers:
        needed = least_bytes(survey.layers, {}, keeps_all=False, backward=survey.training)
        batch = next((shape[0] for e in survey.entries for shape in e.shapes if shape), 1)
        try:
            check_room(backends.select("reference"), needed, batch, is_first=False)
        except DeviceError as error:
            survey.problems.warn(f"{survey.origin}: {error}")


def _check_data(survey: Survey, entry: Entry) -> None:
    """Reads the first records, which also shows those that are damaged or of another size."""
    wired = entry.wired
    if not wired or not isinstance(layer := wired.layer, SourceLayer):
        return
    count = -(-min(layer.record_count, RECORDS_READ) // layer.batch_size)
    # Of these types, the second result of the host call is the second top.
    is_labelled = layer.definition.type in ("Data", "ImageData", "HDF5Data") and len(wired.tops) > 1
    batches = [
        np.array(layer.call_host([])[is_labelled]) for _ in range(count if is_labelled else 1)
    ]
    classifiers = [
        other
        for other in survey.entries
        if other.wired
        and other.definition.type in ("SoftmaxWithLoss", "Accuracy")
        and other.sources[1] == (entry, 1)
    ]
    if not (is_labelled and classifiers):
        return
    for classifier in classifiers:
        _check_labels(survey, classifier, np.concatenate(batches))
    alike = sum(batch.min() == batch.max() for batch in batches)
    if survey.training and (message := describe_unshuffled(alike, len(batches), layer.batch_size)):
        survey.problems.warn(f"{wired.place}: {message}", entry.index)


def _check_labels(survey: Survey, entry: Entry, labels: NDArray[np.float32]) -> None:
    wired, layer = entry.wired, entry.definition
    assert wired
    settings = layer.accuracy_param if layer.type == "Accuracy" else layer.loss_param
    axis = (settings if layer.type == "Accuracy" else layer.softmax_param).axis
    classes = wired.bottoms[0].shape[axis]
    if settings.HasField("ignore_label"):
        labels = labels[labels != settings.ignore_label]
    if labels.size and not (labels.min() > -1 and labels.max() < classes):
        survey.problems.fail(
            f"{wired.place}: the labels run from {labels.min():g} to {labels.max():g}, outside the "
            f"valid range 0 to {classes - 1}; number the classes from 0, or raise num_output",
            entry.index,
        )
