"""A net as a notebook shows it: a drawing, where Graphviz is installed, and a table."""

from __future__ import annotations

import base64
from html import escape
from typing import TYPE_CHECKING

from recaffe.errors import UsageError
from recaffe.formats.drawing import draw_net
from recaffe.formats.schema import pb
from recaffe.net.wiring import select_layers

if TYPE_CHECKING:
    from recaffe.net.net import Net


def as_html(net: Net) -> str:
    rows = [_row("th", "Layer", "Type", "Tops", "Weights")]
    for site in net.sites:
        tops = ", ".join(f"{top.name} {top.shape}" for top in site.tops)
        weights = ", ".join(str(weight.shape) for weight in site.weights)
        rows.append(_row("td", site.name, site.layer.definition.type, tops, weights))
    return (
        f"<p><code>{escape(repr(net))}</code></p>{_drawing(net)}"
        f"<details><summary>Layers</summary><table>{''.join(rows)}</table></details>"
    )


def _row(tag: str, *cells: str) -> str:
    inside = "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{inside}</tr>"


def _drawing(net: Net) -> str:
    shown = pb.NetParameter(layer=select_layers(net.definition.layer, net.definition.state))
    try:
        svg = draw_net(shown, "LR", "svg")
    except UsageError as error:
        return f"<p>{escape(str(error))}</p>"
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    image = f'<img alt="The net\'s layers" style="max-width:none" src="{source}">'
    return f'<div style="overflow:auto;max-height:40em">{image}</div>'
