"""The sections that have weights."""

import numpy as np

from recaffe.formats.darknet.builder import Blob, Builder, strides_of
from recaffe.formats.darknet.model import Arrays, LayerWeights, Stored
from recaffe.formats.darknet.sections import Section

DARKNET_EPS, OPENCV_EPS = 1e-5, 1e-6
_STATISTICS = ("scales", "rolling_mean", "rolling_variance")
# Along each axis, by the value of `antialiasing`.
_BLURS = {1: [0.25, 0.5, 0.25], 2: [0.5, 0.5]}


def convolutional(net: Builder, section: Section, x: Blob) -> Blob:
    section.refuse("binary", "xnor", "bin_output", "coordconv")
    section.refuse("sway", "rotate", "stretch", "stretch_sway")
    filters, size, groups = (section.integer(k, 1, 1) for k in ("filters", "size", "groups"))
    if x.channels % groups or filters % groups:
        message = f"groups={groups} must divide the {x.channels} channels and {filters} filters"
        raise section.error(message, "groups")
    dilation = section.integer("dilation", 1, 1) if size > 1 else 1
    pad = size // 2 if section.integer("pad", 0) else section.integer("padding", 0)
    strides = [1, 1] if section.integer("antialiasing", 0) else strides_of(section)
    normalized = bool(section.integer("batch_normalize", 0) or section.integer("cbn", 0))
    settings = {
        "num_output": filters,
        "kernel_size": [size],
        "stride": strides,
        "pad": [pad * dilation],
        "dilation": [dilation],
        "group": groups,
        "bias_term": not normalized,
    }
    name = net.add(net.name("conv"), "Convolution", [x.name], convolution_param=settings)
    y = net.windows(section, x, 2 * pad - size, strides)._replace(name=name, channels=filters)
    shapes = dict.fromkeys(["biases", *_STATISTICS * normalized], (filters,))
    y = _with_weights(
        net, section, y, {**shapes, "weights": (filters, x.channels // groups, size, size)}
    )
    return blurred(net, section, net.activate(section, y, "logistic"))


def connected(net: Builder, section: Section, x: Blob) -> Blob:
    """[connected], an InnerProduct.

    Unlike a convolution's, its statistics are stored after its weights.
    """
    outputs = section.integer("output", 1, 1)
    normalized = bool(section.integer("batch_normalize", 0))
    settings = {"num_output": outputs, "bias_term": not normalized}
    name = net.name("fullyConnected")
    net.add(name, "InnerProduct", [x.name], inner_product_param=settings)
    shapes = {"biases": (outputs,), "weights": (outputs, x.values)}
    shapes |= dict.fromkeys(_STATISTICS * normalized, (outputs,))
    y = _with_weights(net, section, Blob(name, outputs, 1, 1, is_flat=True), shapes)
    return net.activate(section, y, "logistic")


def local(net: Builder, section: Section, x: Blob) -> Blob:
    filters, size, stride = (section.integer(k, 1, 1) for k in ("filters", "size", "stride"))
    pad = section.integer("pad", 0)
    if pad and size != 2 * pad + 1:
        raise section.error("size must be 2 * pad + 1, or pad 0, for Darknet's own to work", "pad")
    settings = {"num_output": filters, "kernel_size": [size], "stride": [stride], "pad": [pad]}
    name = net.add(net.name("local"), "DarknetLocal", [x.name], convolution_param=settings)
    y = net.windows(section, x, 2 * pad - size, [stride] * 2)._replace(name=name, channels=filters)
    shapes = {"biases": (filters, *y.size), "weights": (*y.size, filters, x.channels, size, size)}
    return net.activate(section, _with_weights(net, section, y, shapes), "logistic")


def batchnorm(net: Builder, section: Section, x: Blob) -> Blob:
    y = _normalized(net, x)
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(["biases", *_STATISTICS], (x.channels,))
    net.model.stored.append(Stored(section, shapes, lambda arrays: _statistics(y.name, arrays)))
    return y


def blurred(net: Builder, section: Section, x: Blob) -> Blob:
    """Add the blur that takes over the stride of a section with `antialiasing`."""
    if not (kind := section.integer("antialiasing", 0)):
        return x
    taps, strides = _BLURS.get(kind, _BLURS[1]), strides_of(section)
    size, pad = len(taps), (len(taps) - 1) // 2
    settings = {"kernel_size": [size], "stride": strides, "pad": [pad], "bias_term": False}
    settings |= {"num_output": x.channels, "group": x.channels}
    name = net.add(net.name("blur"), "Convolution", [x.name], convolution_param=settings)
    filters = np.tile(np.outer(taps, taps).astype(np.float32), (x.channels, 1, 1, 1))
    net.model.stored.append(Stored(section, {}, lambda _: {name: [filters]}))
    return net.windows(section, x, 2 * pad - size, strides).named(name)


def _with_weights(
    net: Builder, section: Section, x: Blob, shapes: dict[str, tuple[int, ...]]
) -> Blob:
    """Note the weights of the layer that made x, and normalise x if they include statistics."""
    y = _normalized(net, x) if "scales" in shapes else x

    def layers(arrays: Arrays) -> LayerWeights:
        if y is x:
            return {x.name: [arrays["weights"], arrays["biases"]]}
        return {x.name: [arrays["weights"]], **_statistics(y.name, arrays)}

    net.model.stored.append(Stored(section, shapes, layers, _shared(net, section, shapes)))
    return y


def _shared(net: Builder, section: Section, shapes: dict[str, tuple[int, ...]]) -> Section | None:
    if "share_index" not in section.entries:
        return None
    source = net.sections[net.earlier(section, "share_index")[0]]
    owners = [s for s in net.model.stored if s.section is source and s.shapes == shapes]
    if not owners:
        message = f"the section at line {source.line} has other weights than this one needs"
        raise section.error(message, "share_index")
    return owners[0].shares or source


def _normalized(net: Builder, x: Blob) -> Blob:
    name = net.name("bn")
    settings = {"use_global_stats": True, "eps": OPENCV_EPS if net.as_opencv else DARKNET_EPS}
    y = net.add(f"{name}/statistics", "BatchNorm", [x.name], batch_norm_param=settings)
    return x.named(net.add(name, "Scale", [y], scale_param={"bias_term": True}))


def _statistics(name: str, arrays: Arrays) -> LayerWeights:
    scales, mean, variance = (arrays[key] for key in _STATISTICS)
    return {
        f"{name}/statistics": [mean, variance, np.ones(1, np.float32)],
        name: [scales, arrays["biases"]],
    }
