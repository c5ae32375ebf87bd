"""A convolution with what follows it, and the blocks that are made of several."""

from collections.abc import Mapping, Sequence
from typing import Any

from caffe.net_spec import NetSpec, Top
from caffe.net_spec import layers as L

Sides = int | Sequence[int]


def UnpackVariable(var: Any, num: int) -> list[Any]:
    """A list of `num` values, from such a list or from the one value that it repeats."""
    values = list(var) if isinstance(var, list | tuple) else [var]
    if len(values) not in (1, num):
        raise ValueError(f"Give one value or {num}, not {var}.")
    return values * (num // len(values))


def multipliers(rate: float, decay: float) -> dict[str, float]:
    return {"lr_mult": rate, "decay_mult": decay}


def constant(value: float) -> dict[str, Any]:
    return {"type": "constant", "value": value}


def with_bias(lr_mult: float = 1) -> dict[str, Any]:
    """The keywords of a convolution that no BatchNorm follows."""
    return {
        "param": [multipliers(lr_mult, 1), multipliers(2 * lr_mult, 0)],
        "weight_filler": {"type": "xavier"},
        "bias_filler": constant(0),
    }


def ConvBNLayer(
    net: NetSpec,
    from_layer: str,
    out_layer: str,
    use_bn: bool,
    use_relu: bool,
    num_output: int,
    kernel_size: Sides,
    pad: Sides,
    stride: Sides,
    dilation: int = 1,
    use_scale: bool = True,
    lr_mult: float = 1,
    conv_prefix: str = "",
    conv_postfix: str = "",
    bn_prefix: str = "",
    bn_postfix: str = "_bn",
    scale_prefix: str = "",
    scale_postfix: str = "_scale",
    bias_prefix: str = "",
    bias_postfix: str = "_bias",
    **bn_params: Any,
) -> None:
    """A convolution, then in place a BatchNorm with a Scale or a Bias, and a ReLU.

    `bn_params` are `eps`, `moving_average_fraction` and `use_global_stats`, which also freezes
    the Scale or Bias.
    """
    settings = with_bias(lr_mult)
    if use_bn:
        filler = {"type": "gaussian", "std": 0.01}
        settings = {"param": [multipliers(lr_mult, 1)], "weight_filler": filler, "bias_term": False}
    settings |= _window(kernel_size, pad, stride) | ({"dilation": dilation} if dilation > 1 else {})
    name = conv_prefix + out_layer + conv_postfix
    net[name] = top = L.Convolution(net[from_layer], num_output=num_output, **settings)

    if use_bn:
        statistics = {"moving_average_fraction": bn_params.get("moving_average_fraction", 0.999)}
        if bn_params.get("use_global_stats"):
            statistics, lr_mult = {"use_global_stats": True}, 0
        statistics |= {"eps": bn_params.get("eps", 0.001), "param": [multipliers(0, 0)] * 3}
        normalized = L.BatchNorm(top, in_place=True, **statistics)
        net[bn_prefix + out_layer + bn_postfix] = normalized
        learned = multipliers(lr_mult, 0)
        if use_scale:
            fillers = {"filler": constant(1), "bias_filler": constant(0)}
            net[scale_prefix + out_layer + scale_postfix] = L.Scale(
                normalized, in_place=True, bias_term=True, param=[learned] * 2, **fillers
            )
        else:
            net[bias_prefix + out_layer + bias_postfix] = L.Bias(
                normalized, in_place=True, param=[learned], filler=constant(0)
            )
    if use_relu:
        net[f"{name}_relu"] = L.ReLU(top, in_place=True)


def _window(kernel_size: Sides, pad: Sides, stride: Sides) -> dict[str, int]:
    given = {"kernel": kernel_size, "pad": pad, "stride": stride}
    kernel, pads, strides = pairs = [UnpackVariable(sides, 2) for sides in given.values()]
    if all(height == width for height, width in pairs):
        return {"kernel_size": kernel[0], "pad": pads[0], "stride": strides[0]}
    return {
        f"{field}_{axis}": side
        for field, pair in zip(given, pairs, strict=True)
        for axis, side in zip("hw", pair, strict=True)
    }


def ResBody(
    net: NetSpec,
    from_layer: str,
    block_name: str,
    out2a: int,
    out2b: int,
    out2c: int,
    stride: int,
    use_branch1: bool,
    dilation: int = 1,
    **bn_param: Any,
) -> None:
    """ResNet's bottleneck, whose sum is "res" + `block_name`. `use_branch1` projects the input."""
    naming: dict[str, Any] = {
        "conv_prefix": f"res{block_name}_",
        "bn_prefix": f"bn{block_name}_",
        "scale_prefix": f"scale{block_name}_",
        "bn_postfix": "",
        "scale_postfix": "",
    }

    def branch(bottom: str, name: str, outputs: int, kernel: int, step: int, gap: int = 1) -> str:
        rectified, pad = name in ("2a", "2b"), kernel // 2 * gap
        arguments = (bottom, f"branch{name}", True, rectified, outputs, kernel, pad, step, gap)
        ConvBNLayer(net, *arguments, **(bn_param | naming))
        return f"res{block_name}_branch{name}"

    shortcut = branch(from_layer, "1", out2c, 1, stride) if use_branch1 else from_layer
    narrowed = branch(from_layer, "2a", out2a, 1, stride)
    residual = branch(branch(narrowed, "2b", out2b, 3, 1, dilation), "2c", out2c, 1, 1)
    net[f"res{block_name}"] = total = L.Eltwise(net[shortcut], net[residual])
    net[f"res{block_name}_relu"] = L.ReLU(total, in_place=True)


def InceptionTower(
    net: NetSpec,
    from_layer: str,
    tower_name: str,
    layer_params: Sequence[Mapping[str, Any]],
    **bn_param: Any,
) -> Top:
    """A chain of layers, each a `name` and its settings. One with "pool" in its name pools."""
    for given in layer_params:
        settings = dict(given)
        name = f"{tower_name}/{settings.pop('name')}"
        if "pool" in name:
            net[name] = L.Pooling(net[from_layer], **settings)
        else:
            ConvBNLayer(net, from_layer, name, True, True, use_scale=False, **(settings | bn_param))
        from_layer = name
    top: Top = net[from_layer]
    return top
