"""The sections that read earlier ones."""

import numpy as np

from recaffe.formats.darknet.builder import Blob, Builder
from recaffe.formats.darknet.model import Arrays, LayerWeights, Stored
from recaffe.formats.darknet.sections import Section


def route(net: Builder, section: Section, x: Blob) -> Blob:
    parts, groups = net.sources(section, "layers"), section.integer("groups", 1, 1)
    chosen, name = section.integer("group_id", 0), net.name("slice")
    if chosen >= groups or any(part.channels % groups for part in parts):
        raise section.error("groups must divide the channels, and exceed group_id", "groups")
    net.check_sizes(section, "layers", parts)
    if groups > 1:
        for index, part in enumerate(parts):
            count = part.channels // groups
            own = name if len(parts) == 1 else f"{name}/{index}"
            parts[index] = net.part(own, part, 1, chosen * count, count)
        if len(parts) == 1:
            return parts[0]
    name = net.name("concat" if len(parts) > 1 else "identity")
    net.add(name, "Concat", [part.name for part in parts])
    return Blob(name, sum(part.channels for part in parts), *parts[0].size)


def shortcut(net: Builder, section: Section, x: Blob) -> Blob:
    """[shortcut], a residual sum.

    The result has the previous layer's sizes, and each source adds to the first channels.
    """
    name, parts = net.name("shortcut"), [x, *net.sources(section, "from")]
    if section.text("weights_type", "none") != "none":
        net.check_sizes(section, "from", parts)
        parts = _weighted(net, section, [_with_channels(net, p, x, i) for i, p in enumerate(parts)])
    alpha, beta = section.number("alpha", 1), section.number("beta", 1)
    # Caffe's own layers serve wherever they can, so that the model can be exported to it.
    is_plain = all(p.size == x.size and (alpha == 1 or p.channels >= x.channels) for p in parts)
    if is_plain:
        parts = [_with_channels(net, part, x, index) for index, part in enumerate(parts)]
    settings = {"coeff": [alpha] + [beta] * (len(parts) - 1)}
    bottoms = [part.name for part in parts]
    net.add(name, "Eltwise" if is_plain else "DarknetShortcut", bottoms, eltwise_param=settings)
    return net.activate(section, x.named(name))


def _with_channels(net: Builder, source: Blob, x: Blob, index: int) -> Blob:
    """The source, cut or filled with zeros to as many channels as x has."""
    name = f"{net.name('shortcut')}/{index}"
    if source.channels > x.channels:
        return net.part(name, source, 1, 0, x.channels)
    if source.channels < x.channels:
        rest = net.part(f"{name}/like", x, 1, 0, x.channels - source.channels)
        zeros = net.add(f"{name}/zeros", "Power", [rest.name], power_param={"scale": 0})
        return x.named(net.add(name, "Concat", [source.name, zeros]))
    return source


def _weighted(net: Builder, section: Section, parts: list[Blob]) -> list[Blob]:
    """Each part times a learned share, of its own or of each channel, as in BiFPN."""
    by_channel = section.choice("weights_type", "per_feature", "per_layer", "per_channel") == 2
    normalization = section.choice("weights_normalization", "none", "softmax", "relu", "avg_relu")
    names = [f"{net.name('shortcut')}/share_{index}" for index in range(len(parts))]
    for name, part in zip(names, parts, strict=True):
        net.add(name, "Scale", [part.name], scale_param={"num_axes": int(by_channel)})

    def layers(arrays: Arrays) -> LayerWeights:
        shares = arrays["weights"]
        if normalization:
            is_softmax = normalization == 1
            shares = np.exp(shares - shares.max(0)) if is_softmax else np.maximum(shares, 1e-3)
            shares = shares / (shares.sum(0) + 1e-4)
        return {name: [np.array(share)] for name, share in zip(names, shares, strict=True)}

    shape = (len(parts), parts[0].channels)[: 1 + by_channel]
    net.model.stored.append(Stored(section, {"weights": shape}, layers))
    return [part.named(name) for name, part in zip(names, parts, strict=True)]


def sam(net: Builder, section: Section, x: Blob) -> Blob:
    source = net.sources(section, "from")[0]
    net.check_sizes(section, "from", [x, source])
    name = net.name("sam")
    net.add(name, "Eltwise", [x.name, source.name], eltwise_param={"operation": "PROD"})
    return net.activate(section, x.named(name))


def scale_channels(net: Builder, section: Section, x: Blob) -> Blob:
    """The source times x, which has a value for each channel, or with `scale_wh` each place."""
    name, source = net.name("scale_channels"), net.sources(section, "from")[0]
    if section.integer("scale_wh", 0):
        net.check_sizes(section, "from", [x, source])
        settings = {"axis": 1, "tiles": source.channels}
        factors = net.add(f"{name}/factors", "Tile", [x.name], tile_param=settings)
        net.add(name, "Eltwise", [source.name, factors], eltwise_param={"operation": "PROD"})
    else:
        factors = net.add(f"{name}/factors", "Flatten", [x.name])
        net.add(name, "Scale", [source.name, factors], scale_param={"axis": 0})
    return net.activate(section, source.named(name))
