"""Inception v3, with the layer names of TensorFlow's release of it."""

from collections.abc import Sequence
from typing import Any

from caffe._model_libs.blocks import ConvBNLayer, InceptionTower
from caffe.net_spec import NetSpec, Top
from caffe.net_spec import layers as L
from caffe.net_spec import params as P

Step = dict[str, Any]


def _conv(outputs: int, height: int = 1, width: int = 0) -> Step:
    """A convolution that keeps the size."""
    kernel = [height, width or height]
    pad = [side // 2 for side in kernel]
    return {"num_output": outputs, "kernel_size": kernel, "pad": pad, "stride": 1}


def _halving(outputs: int) -> Step:
    return {"num_output": outputs, "kernel_size": 3, "pad": 0, "stride": 2}


def _pool(method: int) -> Step:
    return {"pool": method, "kernel_size": 3, "pad": 1, "stride": 1}


_HALVING_POOL = {"pool": P.Pooling.MAX, "kernel_size": 3, "pad": 0, "stride": 2}


def _numbered(name: str, number: int) -> str:
    return f"{name}_{number}" if number else name


def _named(steps: Sequence[Step]) -> list[Step]:
    names = (_numbered("conv", number) for number in range(len(steps)))
    return [{"name": "pool" if "pool" in step else next(names), **step} for step in steps]


def _towers(module: int) -> list[tuple[str, list[Step]]]:
    """Each tower of a module: the ending of its name, and its layers."""
    if module == 3:
        deep = [_conv(64), _conv(96, 3), _halving(96)]
        return [("", [_halving(384)]), ("/tower", deep), ("", [_HALVING_POOL])]
    if module == 8:
        deep = [_conv(192), _conv(192, 1, 7), _conv(192, 7, 1), _halving(192)]
        return [("/tower", [_conv(192), _halving(320)]), ("/tower_1", deep), ("", [_HALVING_POOL])]
    pool = _pool(P.Pooling.MAX if module == 10 else P.Pooling.AVE)
    if module < 3:
        direct, pooled = 64, 64 if module else 32
        shallow, deep = [_conv(48), _conv(64, 5)], [_conv(64), _conv(96, 3), _conv(96, 3)]
    elif module < 8:
        direct, pooled, width = 192, 192, {4: 128, 7: 192}.get(module, 160)
        across, down = _conv(width, 1, 7), _conv(width, 7, 1)
        shallow = [_conv(width), across, _conv(192, 7, 1)]
        deep = [_conv(width), down, across, down, _conv(192, 1, 7)]
    else:
        direct, pooled, shallow, deep = 320, 192, [_conv(384)], [_conv(448), _conv(384, 3)]
    towers = [[_conv(direct)], shallow, deep, [pool, _conv(pooled)]]
    return list(zip(("", "/tower", "/tower_1", "/tower_2"), towers, strict=True))


def InceptionV3Body(
    net: NetSpec, from_layer: str, output_pred: bool = False, **bn_param: Any
) -> NetSpec:
    """Inception v3 after the top `from_layer`. `output_pred` adds its 1,008 scores."""

    def forked(bottom: str, name: str) -> Top:
        """A 1x3 beside a 3x1, joined, in which the last two modules' towers end."""
        pair = _named([_conv(384, 1, 3), _conv(384, 3, 1)])
        sides = [InceptionTower(net, bottom, name, [step], **bn_param) for step in pair]
        joined: Top = L.Concat(*sides, axis=1)
        net[name] = joined
        return joined

    unpadded = {"pad": 0}
    stem = [_halving(32), _conv(32, 3) | unpadded, _conv(64, 3)]
    stem += [_conv(80), _conv(192, 3) | unpadded]
    for number, step in enumerate(stem):
        name = _numbered("conv", number)
        ConvBNLayer(net, from_layer, name, True, True, use_scale=False, **step, **bn_param)
        from_layer = {2: "pool", 4: "pool_1"}.get(number, name)
        if from_layer != name:
            net[from_layer] = L.Pooling(net[name], **_HALVING_POOL)

    for module in range(11):
        prefix, tops = _numbered("mixed", module), []
        for ending, steps in _towers(module):
            name, named = prefix + ending, _named(steps)
            tops.append(InceptionTower(net, from_layer, name, named, **bn_param))
            if module > 8 and ending in ("/tower", "/tower_1"):
                tops[-1] = forked(f"{name}/{named[-1]['name']}", f"{name}/mixed")
        from_layer = f"{prefix}/join"
        net[from_layer] = L.Concat(*tops, axis=1)

    if output_pred:
        window = {"kernel_size": 8, "pad": 0, "stride": 1}
        net["pool_3"] = L.Pooling(net[from_layer], pool=P.Pooling.AVE, **window)
        net["softmax"] = L.InnerProduct(net["pool_3"], num_output=1008)
        net["softmax_prob"] = L.Softmax(net["softmax"])
    return net
