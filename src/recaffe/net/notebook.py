"""A net as a notebook shows it: a drawing, where Graphviz is installed, and a table."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from html import escape

from recaffe.errors import UsageError
from recaffe.formats.caffe.drawing import draw_net
from recaffe.formats.caffe.schema import Message, pb
from recaffe.net.wiring.rules import select_layers
from recaffe.net.wiring.wired_layer import WiredLayer


def as_html(title: str, definition: Message, layers: Sequence[WiredLayer]) -> str:
    rows = [_row("th", "Layer", "Type", "Tops", "Weights")]
    for wired in layers:
        tops = ", ".join(f"{top.name} {top.shape}" for top in wired.tops)
        weights = ", ".join(str(weight.shape) for weight in wired.weights)
        rows.append(_row("td", wired.name, wired.definition.type, tops, weights))
    return (
        f"<p><code>{escape(title)}</code></p>{_drawing(definition)}"
        f"<details><summary>Layers</summary><table>{''.join(rows)}</table></details>"
    )


def _row(tag: str, *cells: str) -> str:
    inside = "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{inside}</tr>"


def _drawing(definition: Message) -> str:
    shown = pb.NetParameter(layer=select_layers(definition.layer, definition.state))
    try:
        svg = draw_net(shown, "LR", "svg")
    except UsageError as error:
        return f"<p>{escape(str(error))}</p>"
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    image = f'<img alt="The net\'s layers" style="max-width:none" src="{source}">'
    return f'<div style="overflow:auto;max-height:40em">{image}</div>'
