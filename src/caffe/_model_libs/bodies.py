"""ZF, VGG-16 and the ResNets, each added to a `NetSpec` after its top `from_layer`.

With `need_fc`, fc6 and fc7 follow. `fully_conv` makes them convolutions, and `reduced` makes those
1,024 wide and fc6 a dilated 3x3. `dilated` keeps the fifth pooling from halving the size.
"""

from collections.abc import Iterable
from typing import Any

from caffe._model_libs.blocks import ConvBNLayer, ResBody, multipliers, with_bias
from caffe.net_spec import NetSpec
from caffe.net_spec import layers as L
from caffe.net_spec import params as P


class _Chain:
    """Adds layers one after another."""

    def __init__(self, net: NetSpec, from_layer: str) -> None:
        self._net, self._top = net, net[from_layer]

    def add(self, name: str, kind: str, **settings: Any) -> None:
        self._net[name] = self._top = getattr(L, kind)(self._top, **settings)

    def convolve(self, name: str, outputs: int, kernel: int, **settings: int) -> None:
        self.add(
            name, "Convolution", num_output=outputs, kernel_size=kernel, **settings, **with_bias()
        )

    def rectify(self, number: object) -> None:
        self.add(f"relu{number}", "ReLU", in_place=True)

    def pool(self, number: int, kernel: int, stride: int, **padding: int) -> None:
        window = {"kernel_size": kernel, "stride": stride, **padding}
        self.add(f"pool{number}", "Pooling", pool=P.Pooling.MAX, **window)

    def classify(self, fc6: dict[str, int] | None, reduced: bool, dropout: bool) -> None:
        """fc6 and fc7: convolutions, if `fc6` gives the first one's window."""
        for number, window in ((6, fc6), (7, fc6 and {"kernel": 1})):
            if window:
                self.convolve(f"fc{number}", 1024 if reduced else 4096, **window)
            else:
                self.add(f"fc{number}", "InnerProduct", num_output=4096)
            self.rectify(number)
            if dropout:
                # As in SSD, what follows takes the ReLU's top, which is the same blob.
                self._net[f"drop{number}"] = L.Dropout(self._top, dropout_ratio=0.5, in_place=True)


def _frozen(net: NetSpec, names: Iterable[str]) -> NetSpec:
    for name in set(names).intersection(net.keys()):
        net.update(name, with_bias() | {"param": [multipliers(0, 0)] * 2})
    return net


def ZFNetBody(
    net: NetSpec,
    from_layer: str,
    need_fc: bool = True,
    fully_conv: bool = False,
    reduced: bool = False,
    dilated: bool = False,
    dropout: bool = True,
    need_fc8: bool = False,
    freeze_layers: Iterable[str] = (),
) -> NetSpec:
    """Zeiler and Fergus's net. `need_fc8` adds ImageNet's scores and their softmax."""
    chain = _Chain(net, from_layer)
    within = {"norm_region": P.LRN.WITHIN_CHANNEL, "engine": P.LRN.CAFFE}
    for number, outputs, kernel in ((1, 96, 7), (2, 256, 5)):
        chain.convolve(f"conv{number}", outputs, kernel, pad=kernel // 2, stride=2)
        chain.rectify(number)
        chain.add(f"norm{number}", "LRN", local_size=3, alpha=0.00005, beta=0.75, **within)
        chain.pool(number, 3, 2, pad=1)
    for number, outputs in ((3, 384), (4, 384), (5, 256)):
        chain.convolve(f"conv{number}", outputs, 3, pad=1)
        chain.rectify(number)
    if need_fc:
        chain.pool(5, 3, 1 if dilated else 2, pad=1)
        window = {"kernel": 3 if reduced else 6, "pad": 5 if dilated else 2}
        if reduced or dilated:
            window["dilation"] = 5 if reduced and dilated else 2
        chain.classify(window if fully_conv else None, reduced, dropout)
    if need_fc8:
        if fully_conv:
            chain.convolve("fc8", 1000, 1)
        else:
            chain.add("fc8", "InnerProduct", num_output=1000)
        chain.add("prob", "Softmax")
    return _frozen(net, freeze_layers)


def VGGNetBody(
    net: NetSpec,
    from_layer: str,
    need_fc: bool = True,
    fully_conv: bool = False,
    reduced: bool = False,
    dilated: bool = False,
    nopool: bool = False,
    dropout: bool = True,
    freeze_layers: Iterable[str] = (),
    dilate_pool4: bool = False,
) -> NetSpec:
    """VGG-16. `nopool` puts convolutions in place of the poolings."""
    chain = _Chain(net, from_layer)
    gap = 2 if dilate_pool4 and not nopool else 1
    stages = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
    for stage, (outputs, depth) in enumerate(stages, 1):
        spacing = {"pad": gap, "dilation": gap} if stage == 5 else {"pad": 1}
        for number in range(1, depth + 1):
            chain.convolve(f"conv{stage}_{number}", outputs, 3, **spacing)
            chain.rectify(f"{stage}_{number}")
        if stage == 5 and not need_fc:
            return _frozen(net, freeze_layers)
        keeps_size = (stage == 4 and gap == 2) or (stage == 5 and dilated)
        if nopool:
            chain.convolve(f"conv{stage}_{depth + 1}", outputs, 3, pad=1, stride=2 - keeps_size)
        elif keeps_size:
            chain.pool(stage, 3, 1, pad=1)
        else:
            chain.pool(stage, 2, 2)
    kernel, gap = (3, 3 * gap) if reduced else (7, gap)
    gap *= 2 if dilated else 1
    window = {"kernel": kernel, "pad": kernel // 2 * gap, "dilation": gap}
    chain.classify(window if fully_conv else None, reduced, dropout)
    return _frozen(net, freeze_layers)


def ResNet101Body(
    net: NetSpec,
    from_layer: str,
    use_pool5: bool = True,
    use_dilation_conv5: bool = False,
    **bn_param: Any,
) -> NetSpec:
    """ResNet-101. `use_dilation_conv5` dilates the last stage in place of its stride."""
    return _resnet(net, from_layer, (3, 4, 23, 3), use_pool5, use_dilation_conv5, bn_param)


def ResNet152Body(
    net: NetSpec,
    from_layer: str,
    use_pool5: bool = True,
    use_dilation_conv5: bool = False,
    **bn_param: Any,
) -> NetSpec:
    """ResNet-152, with the arguments of `ResNet101Body`."""
    return _resnet(net, from_layer, (3, 8, 36, 3), use_pool5, use_dilation_conv5, bn_param)


def _resnet(
    net: NetSpec,
    from_layer: str,
    depths: Iterable[int],
    pooled: bool,
    dilated: bool,
    bn_param: dict[str, Any],
) -> NetSpec:
    naming: dict[str, Any] = {"bn_prefix": "bn_", "scale_prefix": "scale_"}
    naming |= {"bn_postfix": "", "scale_postfix": ""}
    ConvBNLayer(net, from_layer, "conv1", True, True, 64, 7, 3, 2, **(bn_param | naming))
    _Chain(net, "conv1").pool(1, 3, 2)
    bottom = "pool1"
    for stage, depth in enumerate(depths, 2):
        width, gap = 16 << stage, 2 if dilated and stage == 5 else 1
        blocks = "abc" if depth == 3 else ["a", *(f"b{number}" for number in range(1, depth))]
        for block in blocks:
            name, is_first = f"{stage}{block}", block == "a"
            stride = 2 if is_first and stage > 2 and gap == 1 else 1
            ResBody(net, bottom, name, width, width, 4 * width, stride, is_first, gap, **bn_param)
            bottom = f"res{name}"
    if pooled:
        net["pool5"] = L.Pooling(net[bottom], pool=P.Pooling.AVE, global_pooling=True)
    return net
