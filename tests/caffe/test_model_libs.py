"""The nets that `caffe.model_libs` writes have the sizes and names of SSD's published ones."""

import numpy as np
import pytest

import caffe
from caffe import layers as L
from caffe import model_libs
from recaffe.formats.caffe.prototxt import parse_net
from recaffe.net.net import Net


def spec(side):
    net = caffe.NetSpec()
    net.data = L.Input(shape={"dim": [1, 3, side, side]})
    return net


def built(net):
    return Net(parse_net(str(net.to_proto())), caffe.TEST)


def weight_count(net):
    return sum(blob.count for blob, lr_mult, _ in net.learnables if lr_mult)


def test_ssd300_has_its_8732_priors():
    net = spec(300)
    model_libs.VGGNetBody(net, "data", fully_conv=True, reduced=True, dilated=True, dropout=False)
    for stage, (pad, stride) in enumerate([(1, 2), (1, 2), (0, 1), (0, 1)], 6):
        name = f"conv{stage}_2"
        model_libs.ConvBNLayer(net, net.keys()[-1], name, False, True, 8, 3, pad, stride)
    tops = model_libs.CreateMultiBoxHead(
        net,
        num_classes=21,
        from_layers=["conv4_3", "fc7", "conv6_2", "conv7_2", "conv8_2", "conv9_2"],
        normalizations=[20, -1, -1, -1, -1, -1],
        use_batchnorm=False,
        min_sizes=[30, 60, 111, 162, 213, 264],
        max_sizes=[60, 111, 162, 213, 264, 315],
        aspect_ratios=[[2], [2, 3], [2, 3], [2, 3], [2], [2]],
        kernel_size=3,
        pad=1,
    )
    assert tops == [net.mbox_loc, net.mbox_conf, net.mbox_priorbox]
    ssd = built(net)
    shapes = [ssd.blobs[f"mbox_{part}"].shape for part in ("loc", "conf", "priorbox")]
    assert shapes == [(1, 8732 * 4), (1, 8732 * 21), (1, 2, 8732 * 4)]
    (norm,) = (wired for wired in ssd.layers if wired.name == "conv4_3_norm")
    np.testing.assert_array_equal(norm.weights[0].data, np.full(512, 20))


@pytest.mark.parametrize(
    ("body", "side", "last", "shape", "weights"),
    [
        # torchvision's counts, less the last InnerProduct.
        ("VGGNetBody", 224, "fc7", (1, 4096), 138_357_544 - 4_097_000),
        ("ResNet101Body", 224, "pool5", (1, 2048, 1, 1), 44_549_160 - 2_049_000),
        # Keras's count of trained weights, without its top.
        ("InceptionV3Body", 299, "mixed_10/join", (1, 2048, 8, 8), 21_768_352),
    ],
)
def test_a_body_has_the_published_number_of_weights(body, side, last, shape, weights):
    net = built(getattr(model_libs, body)(spec(side), "data"))
    assert (net.blobs[last].shape, weight_count(net)) == (shape, weights)


def test_frozen_layers_learn_nothing():
    net = model_libs.ZFNetBody(spec(224), "data", need_fc=False, freeze_layers=["conv1", "absent"])
    layers = {layer.name: layer for layer in net.to_proto().layer}
    assert [spec.lr_mult for name in ("conv1", "conv2") for spec in layers[name].param] == [
        0,
        0,
        1,
        2,
    ]


def test_a_star_import_gives_what_the_scripts_use():
    names = {}
    exec("from caffe.model_libs import *", names)
    data, _ = names["CreateAnnotatedDataLayer"]("db", train=False, batch_size=2)
    (layer,) = data.to_proto().layer
    assert (layer.name, layer.include[0].phase, layer.data_param.batch_size) == ("data", 1, 2)
    assert names["P"].Resize.WARP == names["caffe_pb2"].ResizeParameter.WARP
