"""SSD's head: offsets, scores and prior boxes for each of several maps."""

from collections.abc import Sequence
from typing import Any

from caffe._model_libs.blocks import ConvBNLayer, constant
from caffe.net_spec import NetSpec, Top
from caffe.net_spec import layers as L

Sizes = Sequence[float | Sequence[float]]


def CreateMultiBoxHead(
    net: NetSpec,
    data_layer: str = "data",
    num_classes: int = 0,
    from_layers: Sequence[str] = (),
    use_objectness: bool = False,
    normalizations: Sequence[float] = (),
    use_batchnorm: bool = True,
    lr_mult: float = 1,
    use_scale: bool = True,
    min_sizes: Sizes = (),
    max_sizes: Sizes = (),
    prior_variance: Sequence[float] = (0.1,),
    aspect_ratios: Sizes = (),
    steps: Sequence[float] = (),
    img_height: int = 0,
    img_width: int = 0,
    share_location: bool = True,
    flip: bool = True,
    clip: bool = True,
    offset: float = 0.5,
    inter_layer_depth: Sequence[int] = (),
    kernel_size: int = 1,
    pad: int = 0,
    conf_postfix: str = "",
    loc_postfix: str = "",
    **bn_param: Any,
) -> list[Top]:
    """The tops mbox_loc, mbox_conf and mbox_priorbox, and with `use_objectness` a fourth.

    Each list has an entry for each of `from_layers`, or is empty. A normalization of -1, or a
    depth of 0, adds no layer. As in SSD, `use_scale` is not read.
    """
    if num_classes < 1 or not min_sizes:
        raise ValueError("Give num_classes, from_layers and min_sizes.")
    lists = (min_sizes, max_sizes, aspect_ratios, steps, normalizations, inter_layer_depth)
    if any(len(given) not in (0, len(from_layers)) for given in lists):
        raise ValueError(
            f"Each list needs an entry for each of the {len(from_layers)} from_layers."
        )
    shared: dict[str, Any] = {"clip": clip, "variance": prior_variance, "offset": offset}
    if img_height and img_width:
        sides = {"img_h": img_height, "img_w": img_width}
        shared |= {"img_size": img_height} if img_height == img_width else sides
    parts: dict[str, list[Top]] = {"loc": [], "conf": [], "priorbox": [], "objectness": []}

    def convolve(bottom: str, name: str, rectified: bool, outputs: int, *window: int) -> None:
        arguments = (bottom, name, use_batchnorm, rectified, outputs, window[0], window[1], 1)
        ConvBNLayer(net, *arguments, lr_mult=lr_mult, **bn_param)

    def predict(bottom: str, part: str, outputs: int, postfix: str = "") -> None:
        name = f"{bottom}_mbox_{part}{postfix}"
        convolve(bottom, name, False, outputs, kernel_size, pad)
        net[f"{name}_perm"] = L.Permute(net[name], order=[0, 2, 3, 1])
        net[f"{name}_flat"] = L.Flatten(net[f"{name}_perm"], axis=1)
        parts[part].append(net[f"{name}_flat"])

    for index, source in enumerate(from_layers):
        least, most, ratios, step, scale, depth = (_entry(given, index) for given in lists)
        if scale not in ([], [-1]):
            per_channel = {"across_spatial": False, "channel_shared": False}
            net[f"{source}_norm"] = L.Normalize(
                net[source], scale_filler=constant(scale[0]), **per_channel
            )
            source += "_norm"
        if depth and depth[0] > 0:
            convolve(source, f"{source}_inter", True, depth[0], 3, 1)
            source += "_inter"

        count = len(least) * (1 + len(ratios) * (2 if flip else 1)) + len(most)
        predict(source, "loc", 4 * count * (1 if share_location else num_classes), loc_postfix)
        predict(source, "conf", count * num_classes, conf_postfix)
        own = {"min_size": least, "max_size": most, "aspect_ratio": ratios}
        optional = ({"flip": flip} if ratios else {}) | ({"step": step[0]} if any(step) else {})
        priors = L.PriorBox(net[source], net[data_layer], **own, **optional, **shared)
        net[f"{source}_mbox_priorbox"] = priors
        parts["priorbox"].append(priors)
        if use_objectness:
            predict(source, "objectness", 2 * count)

    for part, tops in parts.items():
        if tops:
            net[f"mbox_{part}"] = L.Concat(*tops, axis=2 if part == "priorbox" else 1)
    return [net[f"mbox_{part}"] for part, tops in parts.items() if tops]


def _entry(given: Sequence[Any], index: int) -> list[Any]:
    """One map's values, of which it may have none, one or several."""
    entry = given[index] if given else []
    return list(entry) if isinstance(entry, list | tuple) else [entry]
