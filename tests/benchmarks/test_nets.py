import numpy as np
import pytest
from google.protobuf import text_format

from benchmarks import nets, weights
from benchmarks.files import Files, Job
from recaffe.formats.caffe.schema import pb


def parse(text):
    return text_format.Parse(text, pb.NetParameter())


@pytest.mark.parametrize("form", ["deploy", "train"])
@pytest.mark.parametrize("name", nets.NAMES)
def test_definitions_equal_the_reference_workloads(shared, name, form):
    expected = (shared / "workloads" / f"{name}_{form}.prototxt").read_text()
    assert parse(nets.definition(name, form == "train")) == parse(expected)


def test_batch_and_size_reach_data_and_label():
    inputs = parse(nets.definition("volume3d", True, batch=3, size=256)).layer[0].input_param
    assert [list(shape.dim) for shape in inputs.shape] == [[3, 1, 256, 256, 256], [3, 64, 64, 64]]


def test_flops_of_lenet():
    conv1, rest = 24 * 24 * 20 * 25, 8 * 8 * 50 * 20 * 25 + 800 * 500 + 500 * 10
    assert nets.flops("lenet", False) == 2 * (conv1 + rest)
    assert nets.flops("lenet", True, batch=5) == 5 * 2 * (2 * conv1 + 3 * rest)


def test_weights_follow_the_seed():
    first, again, other = (weights.random_weights("lenet", seed)["ip2"][0] for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("name", ["googlenet", "mobilenet", "volume3d"])
def test_caffe_agrees_on_shapes_and_statistics(oracle, tmp_path, name):
    def inspect(model, caffemodel, data):
        net = caffe.Net(model, caffe.TEST, weights=caffemodel)  # noqa: F821
        net.blobs["data"].data[...] = data
        moments = []
        for index, layer in enumerate(net._layer_names):
            net._forward(index, index)
            if layer.endswith("_bn"):
                normalised = net.blobs[layer[:-3]].data
                moments.append((float(normalised.mean()), float(normalised.std())))
        return {blob: value.data.shape for blob, value in net.blobs.items()}, moments

    job = Job(name, train=False, size=16 if name == "volume3d" else 96)
    weights.write_caffemodel(tmp_path / "weights", weights.random_weights(name, size=job.size))
    data = weights.random_input(job.layers[0].shape)
    shapes, moments = oracle.call(inspect, Files(tmp_path).model(job), tmp_path / "weights", data)
    assert all(tuple(shapes[layer.top]) == layer.shape for layer in job.layers)
    assert len(moments) == sum(layer.type == "BatchNorm" for layer in job.layers)
    assert all(abs(mean) < 0.3 and 0.7 < deviation < 2 for mean, deviation in moments), moments
