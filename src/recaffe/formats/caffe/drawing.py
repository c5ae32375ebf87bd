"""A net's definition as a Graphviz drawing, in Caffe's style. Needs pydot, and `dot` to render."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recaffe.errors import UsageError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.caffe.upgrade import upgrade_net
from recaffe.formats.files import PathLike

DIRECTIONS = ("LR", "RL", "TB", "BT")

# Boxes, not Graphviz's records, in which | { } < and > would be markup.
LAYER_STYLE_DEFAULT = {"shape": "box", "style": "filled", "fillcolor": "#6495ED"}
NEURON_LAYER_STYLE = {"shape": "box", "style": "filled", "fillcolor": "#90EE90"}
BLOB_STYLE = {"shape": "octagon", "style": "filled", "fillcolor": "#E0E0E0"}

_CONVOLUTIONS = ("Convolution", "Deconvolution")
_WEIGHTED = (*_CONVOLUTIONS, "InnerProduct")
_COLORS = {
    **dict.fromkeys(_CONVOLUTIONS, "#FF5050"),
    "Pooling": "#FF9900",
    "InnerProduct": "#CC33FF",
}
_NO_LABEL = '""'


def get_pooling_types_dict() -> dict[int, str]:
    """From the number of a pooling method to its name."""
    return {number: name for name, number in pb.PoolingParameter.PoolMethod.items()}


def get_edge_label(layer: Message) -> str:
    """The label on the edges that leave a layer: its batch size, or its number of outputs."""
    if layer.type == "Data":
        return f"Batch {layer.data_param.batch_size}"
    if layer.type in _CONVOLUTIONS:
        return str(layer.convolution_param.num_output)
    return str(layer.inner_product_param.num_output) if layer.type == "InnerProduct" else _NO_LABEL


def get_layer_lr_mult(layer: Message) -> tuple[float, float]:
    """The learning-rate multipliers of a layer's weights and bias."""
    if layer.type not in _WEIGHTED or len(layer.param) > 2:
        raise ValueError(f"{layer.type} layer '{layer.name}' has no weight and bias multipliers.")
    weights, bias, *_ = *(spec.lr_mult for spec in layer.param), 1.0, 1.0
    return weights, bias


def get_layer_label(layer: Message, rankdir: str, display_lrm: bool = False) -> str:
    """A layer's description as a quoted DOT string: one line if the drawing runs vertically."""
    lines = [layer.name, f"({layer.type})"]
    if layer.type == "Pooling":
        lines[1] = f"(Pooling {get_pooling_types_dict()[layer.pooling_param.pool]})"
        lines += _window_lines(layer.pooling_param)
    elif layer.type in _CONVOLUTIONS:
        lines += _window_lines(layer.convolution_param)
    if display_lrm and layer.type in _WEIGHTED and any(multipliers := get_layer_lr_mult(layer)):
        lines.append("lr mult: {:.1f}, {:.1f}".format(*multipliers))
    return _quoted([" ".join(lines)] if rankdir in ("TB", "BT") else lines)


def choose_color_by_layertype(layertype: str) -> str:
    """The colour of a layer that does not work in place."""
    return _COLORS.get(layertype, LAYER_STYLE_DEFAULT["fillcolor"])


def get_pydot_graph(
    caffe_net: Message,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    """A `pydot.Dot` of a NetParameter's layers and blobs: those of one phase, or else all."""
    try:
        import pydot
    except ImportError:
        raise UsageError('Drawing needs pydot: pip install "recaffe[plot]".') from None
    if rankdir not in DIRECTIONS:
        raise UsageError(f"rankdir is one of {', '.join(DIRECTIONS)}, not {rankdir!r}.")
    net = pb.NetParameter.FromString(caffe_net.SerializePartialToString())
    upgrade_net(net, "the net to draw")
    layers = [layer for layer in net.layer if phase is None or _takes_part(layer, phase)]

    # Nodes are numbered, so that users' names appear only as escaped labels.
    title = re.sub(r"[^\w .-]", "_", net.name) or "Net"
    graph: Any = pydot.Dot(f'"{title}"', graph_type="digraph", rankdir=rankdir)
    names = dict.fromkeys(name for layer in layers for name in (*layer.bottom, *layer.top))
    blobs = {name: f"blob{index}" for index, name in enumerate(names)}
    consumed = {name for layer in layers for name in layer.bottom}
    style: dict[str, Any]
    for name, node in blobs.items():
        style = BLOB_STYLE if name in consumed else {}
        graph.add_node(pydot.Node(node, label=_quoted([name]), **style))
    for index, layer in enumerate(layers):
        node = f"layer{index}"
        style = LAYER_STYLE_DEFAULT | {"fillcolor": choose_color_by_layertype(layer.type)}
        if len(layer.top) == 1 and list(layer.top) == list(layer.bottom):
            style = NEURON_LAYER_STYLE
        label = get_layer_label(layer, rankdir, display_lrm)
        graph.add_node(pydot.Node(node, label=label, **style))
        for name in layer.bottom:
            graph.add_edge(pydot.Edge(blobs[name], node))
        for name in layer.top:
            label = get_edge_label(layer) if label_edges else _NO_LABEL
            graph.add_edge(pydot.Edge(node, blobs[name], label=label))
    return graph


def draw_net(
    caffe_net: Message,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """The drawing in any format that Graphviz writes. "raw" is DOT source, and needs no `dot`."""
    graph = get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm)
    source: bytes = graph.to_string().encode()
    if ext == "raw":
        return source
    dot = shutil.which("dot")
    if dot is None:
        raise UsageError(
            "Drawing needs Graphviz's `dot` on the PATH. Install Graphviz, or end the file's name"
            " in .raw to get the graph as text."
        )
    # Not pydot's `create`, which prints Graphviz's complaint and fails an assertion.
    done = subprocess.run([dot, f"-T{ext}"], input=source, capture_output=True)
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip()
        raise UsageError(f"Graphviz cannot draw the net as {ext!r}: {complaint}")
    return done.stdout


def draw_net_to_file(
    caffe_net: Message,
    filename: PathLike,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Saves the drawing in the format that the file's extension names."""
    extension = Path(filename).suffix.removeprefix(".").lower()
    if not extension:
        raise UsageError(f"{filename}: end the name in a format, such as .png, .svg or .pdf.")
    picture = draw_net(caffe_net, rankdir, extension, phase, display_lrm)
    with atomic_file(filename) as temporary:
        temporary.write_bytes(picture)


def _takes_part(layer: Message, phase: int) -> bool:
    """By phase alone. A layer that some level or stage would let in is drawn."""
    if layer.include and layer.exclude:
        raise ValueError(f"Layer '{layer.name}' has both include and exclude rules.")
    if layer.include:
        return any(rule.phase == phase or not rule.HasField("phase") for rule in layer.include)
    return not any(rule.HasField("phase") and rule.phase == phase for rule in layer.exclude)


def _window_lines(window: Message) -> list[str]:
    def shown(field: str, stem: str, default: int) -> str:
        if window.HasField(f"{stem}_h") or window.HasField(f"{stem}_w"):
            sizes = [getattr(window, f"{stem}_h"), getattr(window, f"{stem}_w")]
        else:
            given = getattr(window, field)
            sizes = [given] if isinstance(given, int) else list(given) or [default]
        return "x".join(map(str, sizes))

    is_global = getattr(window, "global_pooling", False)
    return [
        f"kernel size: {'global' if is_global else shown('kernel_size', 'kernel', 1)}",
        f"stride: {shown('stride', 'stride', 1)}",
        f"pad: {shown('pad', 'pad', 0)}",
    ]


def _quoted(lines: Sequence[str]) -> str:
    """A DOT string that shows exactly these lines."""
    # As entities, since pydot and Graphviz disagree on a backslash before a quote.
    escapes = {ord("&"): "&amp;", ord('"'): "&quot;", ord("\\"): "&#92;&#92;"}
    escapes |= dict.fromkeys(range(32), " ")
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'
