"""One HTML page of a net. Users' text reaches it only as JSON, which the script shows as text."""

from __future__ import annotations

import base64
import copy
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from importlib import resources
from string import Template
from typing import Any

from rich.cells import cell_len

from recaffe.backends.base import Timing
from recaffe.formats.caffe.prototxt import to_text
from recaffe.inspection.entry import Entry
from recaffe.inspection.filters import filters_picture
from recaffe.inspection.fusion import fused_groups, whole_layers
from recaffe.inspection.layout import Point, lay_out
from recaffe.inspection.survey import Survey
from recaffe.inspection.wording import bytes_text, count_text, printable, shape_text, totals
from recaffe.net.plans.credit import without_leftovers

# In pixels. The script squeezes, and at last cuts short, any text that outgrows its box.
_ROW, _MARGINS, _TIME_WIDTH, _NARROWEST, _WIDEST = 22, 40, 80, 150, 760
# Those of characters in a wide font, and how much more they take in bold.
_WIDTHS = dict.fromkeys("fijlrt!,./:;| ", 4.5) | dict.fromkeys("mwMW@%", 11.5)
_LOWER, _UPPER, _BOLD = 7.2, 8.4, 1.14
_MOST_ROWS = 8

_FAMILIES = {
    "convolution": "Convolution Deconvolution DepthwiseConvolution ConvolutionDepthwise",
    "dense": "InnerProduct Embed LSTM RNN",
    "pooling": "Pooling SPP ROIPooling PSROIPooling Upsample Interp",
    "norm": "BatchNorm BN Scale Bias LRN MVN Normalize",
    "join": "Concat Eltwise Axpy Slice Split Crop",
    "result": "Softmax Accuracy ArgMax",
}
_FAMILY_OF = {kind: family for family, kinds in _FAMILIES.items() for kind in kinds.split()}


def render(survey: Survey, timings: Sequence[Timing] = (), device: str = "") -> str:
    """The HTML page of a net. `timings` are the launches of one forward on `device`."""
    timings = without_leftovers(timings)
    launched = [{origin.layer for origin in timing.origins} for timing in timings]
    groups = whole_layers(survey, launched or fused_groups(survey))
    cards = _cards(survey.entries, groups)
    card_of = {entry: number for number, card in enumerate(cards) for entry in card}
    pairs = ((source[0], entry) for entry in survey.entries for source in entry.sources if source)
    links = [(card_of[a], card_of[b]) for a, b in pairs if card_of[a] != card_of[b]]
    arrows = list(dict.fromkeys(links))
    launches = _by_layer(survey, timings)
    layers = [_layer(survey, entry, groups, launches[entry.key]) for entry in survey.entries]
    sizes = [_size([layers[entry.index] for entry in card]) for card in cards]
    layout = lay_out(sizes, arrows)

    facts = {"Phase": "TRAIN" if survey.training else "TEST", **totals(survey)}
    if timings:
        facts["Time"] = f"{1000 * sum(timing.seconds for timing in timings):.3g} ms on {device}"
    data = {
        "name": printable(survey.name),
        "facts": facts,
        "problems": [
            problem._asdict() | {"message": problem.message.removeprefix(f"{survey.origin}: ")}
            for problem in survey.problems
        ],
        "layers": layers,
        "cards": [
            {"layers": [entry.index for entry in card], "box": [*corner, *size]}
            for card, corner, size in zip(cards, layout.corners, sizes, strict=True)
        ],
        "arrows": [
            {"ends": ends, "route": route}
            for ends, route in zip(arrows, layout.routes, strict=True)
        ],
        "size": layout.size,
        "row": _ROW,
        "channels": "RGB" if survey.file.images.rgb else "BGR",
    }
    script = _asset("page.js")
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<", nothing in the data can end its element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _by_layer(survey: Survey, timings: Sequence[Timing]) -> dict[str, list[Timing]]:
    """The launches of each layer.

    A kernel counts for the first of its layers, leaving aside those that the net adds.
    """
    keys, launches = {entry.key for entry in survey.entries}, defaultdict(list)
    for timing in timings:
        launches[next((o.layer for o in timing.origins if o.layer in keys), "")].append(timing)
    return launches


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")


def _cards(entries: Sequence[Entry], groups: Iterable[set[str]]) -> list[list[Entry]]:
    """Runs of layers in which each alone uses the one before, in place or in the same kernel."""
    uses = Counter(source[0] for entry in entries for source in entry.sources if source)
    partners = {(a, b) for names in groups for a in names for b in names}
    cards: list[list[Entry]] = []
    card_of: dict[Entry, list[Entry]] = {}
    for entry in entries:
        in_place = entry.definition.top[:1] == entry.definition.bottom[:1]
        # The latest first: an earlier layer cannot wait for this one's other bottoms.
        sources = sorted((source[0] for source in entry.sources if source), key=lambda e: -e.index)
        joined = (
            card_of[before]
            for before in sources
            if before.sources
            and uses[before] == len(before.definition.top) == 1
            and len(card_of[before]) < _MOST_ROWS
            and (in_place or (before.key, entry.key) in partners)
        )
        if (card := next(joined, None)) is None:
            cards.append(card := [])
        card.append(entry)
        card_of[entry] = card
    return cards


def _size(layers: Sequence[dict[str, Any]]) -> Point:
    rows = [
        _width(layer["name"]) * (1 if row else _BOLD) + _width(layer["caption"])
        for row, layer in enumerate(layers)
    ]
    is_timed = any(layer["milliseconds"] for layer in layers)
    longest = max(*rows, _width(layers[-1]["result"]) + _TIME_WIDTH * is_timed)
    return min(max(round(longest) + _MARGINS, _NARROWEST), _WIDEST), _ROW * (len(rows) + 1)


def _width(text: str) -> float:
    return sum(_WIDTHS.get(c, _LOWER if c.islower() else _UPPER) * cell_len(c) for c in text)


def _layer(
    survey: Survey, entry: Entry, groups: Sequence[set[str]], own: Sequence[Timing]
) -> dict[str, Any]:
    """What the page's script knows of a layer. `own` are the launches that count for it."""
    definition, wired = copy.deepcopy(entry.definition), entry.wired
    tops = [shape_text(shape) for shape in entry.shapes] or ["?"] * len(definition.top)
    bottoms = [
        {
            "name": printable(name),
            "layer": source and source[0].index,
            "shape": shape_text(source[0].shapes[source[1]]) if source and source[0].wired else "?",
        }
        for name, source in zip(definition.bottom, entry.sources, strict=True)
    ]
    facts = {}
    if wired and wired.weights:
        facts["Weights"] = ", ".join(shape_text(weight.shape) for weight in wired.weights)
        facts["Parameters"] = f"{entry.parameters:,}" if entry.parameters else "shared"
    if entry.multiply_adds:
        facts["Multiply-adds"] = count_text(entry.multiply_adds)
    if entry.blob_bytes:
        facts["Memory"] = bytes_text(entry.blob_bytes)
    if own:
        facts["Kernels"] = ", ".join(dict.fromkeys(timing.kernel for timing in own))
    fused = set().union(*(names for names in groups if entry.key in names)) - {entry.key}
    layer = {
        "name": printable(entry.name),
        "type": printable(definition.type),
        "caption": printable(_caption(entry)),
        "family": _family(entry),
        "bottoms": bottoms,
        "tops": [
            {"name": printable(name), "shape": shape}
            for name, shape in zip(definition.top, tops, strict=False)
        ],
        "result": ", ".join(tops),
        "facts": facts,
        "fusedWith": [other.index for other in survey.entries if other.key in fused],
        "milliseconds": 1000 * sum(timing.seconds for timing in own),
        "filters": filters_picture(entry, is_rgb=bool(survey.file.images.rgb)),
        "blockedBy": entry.blocked_by and entry.blocked_by.index,
    }
    for shown_elsewhere in ("name", "type", "bottom", "top", "blobs"):
        definition.ClearField(shown_elsewhere)
    return layer | {"settings": to_text(definition)}


def _caption(entry: Entry) -> str:
    kind, pooling = entry.definition.type, entry.definition.pooling_param
    if kind == "Pooling":
        kind = f"{pooling.PoolMethod.Name(pooling.pool).capitalize()}Pool"
        if pooling.global_pooling:
            return f"{kind} global"
    kind = {"Convolution": "Conv", "Deconvolution": "Deconv"}.get(kind, kind)
    windows = [node.op.window for node in entry.nodes if hasattr(node.op, "window")]
    if len(windows) != 1:
        return str(kind)
    stride = (
        ""
        if max(windows[0].stride) == 1
        else f"/{shape_text((*dict.fromkeys(windows[0].stride),))}"
    )
    return f"{kind} {shape_text(windows[0].kernel)}{stride}"


def _family(entry: Entry) -> str:
    kind = entry.definition.type
    if not entry.sources:
        return "data"
    return "result" if "Loss" in kind or "Detection" in kind else _FAMILY_OF.get(kind, "other")
