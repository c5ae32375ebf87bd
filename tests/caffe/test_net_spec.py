import copy

import pytest

from caffe import coord_map
from caffe.net_spec import NetSpec, param_name_dict
from caffe.net_spec import layers as L
from caffe.net_spec import params as P
from caffe.proto import caffe_pb2
from recaffe.formats.caffe.prototxt import parse_net


def test_nets_are_those_that_pycaffe_writes(oracle):
    def build():
        from caffe.net_spec import NetSpec, to_proto
        from caffe.net_spec import layers as L
        from caffe.net_spec import params as P

        n = NetSpec()
        n.data, n.label = L.Data(
            ntop=2,
            backend=P.Data.LMDB,
            transform_param={"mean_value": [1, 2]},
            include={"phase": 0},
        )
        conv = L.Convolution(n.data, kernel_size=3, param=[{"lr_mult": 1}, {"lr_mult": 2}])
        relu = L.ReLU(L.BatchNorm(conv, in_place=True), in_place=True)
        left, right = L.Slice(relu, ntop=2, slice_point=1)
        n["pool/1"] = L.Pooling(right, pool=P.Pooling.AVE, kernel_size=2, name="renamed")
        n.sum = L.Eltwise(L.Convolution(left, weight_filler={"type": "msra"}), n["pool/1"], left)
        n.relu = L.ReLU(n.sum, in_place=True)
        n.silence = L.Silence(n.label, ntop=0)
        n.loss = L.SoftmaxWithLoss(n.relu, n.label, loss_weight=2, loss_param={"ignore_label": 1})
        nets = n.to_proto(), n.loss.to_proto(), to_proto(n.sum, conv)
        return [net.SerializeToString() for net in nets], list(n.tops)

    assert build() == oracle.call(build)
    assert oracle.script("result = caffe.net_spec.param_name_dict()").items() <= (
        param_name_dict().items()
    )


def test_a_net_may_be_deeper_than_the_recursion_limit():
    top = L.Input()
    for _ in range(3000):
        top = L.ReLU(top)
    net = top.to_proto()
    assert isinstance(net, caffe_pb2.NetParameter)
    assert (net.layer[-1].name, net.layer[-1].bottom) == ("ReLU3000", ["ReLU2999"])


def test_the_fields_of_forks_can_be_set():
    n = NetSpec()
    n.pool = L.Pooling(L.Input(), kernel_size=(1, 2, 2))
    n.boxes = L.DetectionOutput(n.pool, code_type=P.PriorBox.CENTER_SIZE)
    source, pool, boxes = parse_net(str(n.to_proto())).layer
    assert (source.name, pool.pooling_param.kernel_size) == ("Input1", [1, 2, 2])
    assert boxes.detection_output_param.code_type == 2


def test_a_net_with_a_forks_layer_is_still_of_the_public_class():
    n = NetSpec()
    n.moved = L.Permute(L.Input(), order=[0, 2, 3, 1])
    n.unit = L.Normalize(n.moved)
    n.update("unit", {"across_spatial": False})
    n.spare = L.ReLU(n.unit)
    del n["spare"]
    assert (n.keys(), n.vals()) == (["moved", "unit"], [n.moved, n.unit])
    net = n.to_proto()
    assert isinstance(net, caffe_pb2.NetParameter)
    assert net.layer[2].norm_param.HasField("across_spatial")


def test_mistakes_name_the_layer():
    with pytest.raises(AttributeError, match=r"Convolution1.*Did you mean kernel_size"):
        L.Convolution(kernal_size=3).to_proto()
    with pytest.raises(TypeError, match=r"Convolution1', pad=1\.5"):
        L.Convolution(pad=1.5).to_proto()
    with pytest.raises(TypeError, match="ReLU input 0 is not a Top"):
        L.ReLU("data")
    n = NetSpec()
    n.data = L.Data(ntop=2)
    with pytest.raises(TypeError, match="'data' is a tuple"):
        n.to_proto()
    with pytest.raises(KeyError):
        n["absent"]
    assert not hasattr(n, "absent")
    assert list(copy.deepcopy(n).tops) == ["data"]


def test_crops_are_those_that_pycaffe_finds(oracle):
    def crop_random_nets():
        import random

        from caffe import coord_map
        from caffe.net_spec import layers as L

        rng, results = random.Random(0), []
        for _ in range(200):
            data = L.Input()
            pad, stride = [rng.randrange(12), rng.randrange(12)], rng.choice([1, 2, 4])
            top = L.Convolution(data, kernel_size=3, pad=pad, dilation=rng.choice([1, 2]))
            top = L.Pooling(L.ReLU(top), kernel_size=rng.choice([2, 3]), stride=stride)
            top = L.Crop(top, data, offset=rng.choice([0, 1]))
            stride = rng.choice([stride, stride, 2])
            window = {"kernel_size": rng.choice([3, 4]), "stride": stride}
            top = L.Deconvolution(top, convolution_param=window)
            axis, scale, shift = coord_map.coord_map_from_to(data, top)
            try:
                crop = coord_map.crop(top, data).to_proto().SerializeToString()
            except AssertionError:
                crop = None
            results.append((axis, scale.tolist(), shift.tolist(), crop))
        return results

    results = crop_random_nets()
    assert results == oracle.call(crop_random_nets)
    assert 30 < sum(crop is not None for *_, crop in results) < 170


def test_tops_that_cannot_be_mapped():
    data = L.Input()
    dense = L.InnerProduct(data)
    with pytest.raises(coord_map.UndefinedMapException):
        coord_map.coord_map(dense.fn)
    with pytest.raises(RuntimeError, match="no common ancestor"):
        coord_map.crop(dense, data)
    with pytest.raises(coord_map.AxisMismatchException):
        coord_map.crop(
            L.Convolution(L.Convolution(data, kernel_size=1, axis=2), kernel_size=1), data
        )
    with pytest.raises(AssertionError, match="_h and _w"):
        coord_map.crop(L.Convolution(data, convolution_param={"kernel_size": 1, "pad_h": 1}), data)
