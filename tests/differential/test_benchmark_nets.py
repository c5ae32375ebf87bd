"""The seven benchmark nets against real Caffe, on small batches."""

import pytest

from benchmarks import nets, weights
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from tests.support.numbers import assert_close

# Every layer is there, at sizes that the reference back end gets through quickly.
SIZES = {
    "lenet": 28,
    "caffenet": 99,
    "googlenet": 64,
    "resnet50": 64,
    "mobilenet": 64,
    "vgg16": 32,
    "volume3d": 16,
}
BATCH = 2


@pytest.fixture(scope="module", params=nets.NAMES)
def model(request, tmp_path_factory):
    """A folder with a net's two definitions and its weights, and the net's name."""
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    for form in ("deploy", "train"):
        (folder / form).write_text(nets.definition(name, form == "train", BATCH, SIZES[name]))
    weights.write_caffemodel(folder / "weights", weights.random_weights(name, size=SIZES[name]))
    yield name, folder
    (folder / "weights").unlink()


def test_outputs_agree_end_to_end(model, device, oracle):
    def forward(folder, data):
        net = caffe.Net(folder + "/deploy", caffe.TEST, weights=folder + "/weights")  # noqa: F821
        net.forward(data=data)
        return {name: net.blobs[name].data for name in list(net.blobs)[:-3:-1]}

    _, folder = model
    net = Net(folder / "deploy", pb.TEST)
    net.load_weights(folder / "weights")
    net.blobs["data"].data[...] = data = weights.random_input(net.blobs["data"].shape)
    net.forward()
    for name, expected in oracle.call(forward, folder, data).items():
        assert_close(net.blobs[name].data, expected, 1e-3, name)


def _layer_by_layer(folder, data, labels):
    """What each layer is given and what it gives, forward and then backward."""
    net = caffe.Net(folder + "/train", caffe.TRAIN, weights=folder + "/weights")  # noqa: F821
    net.blobs["data"].data[...], net.blobs["label"].data[...] = data, labels
    records = {name: {} for name in net._layer_names}

    def copy(name, side, part):
        names = net.bottom_names if side == "bottom" else net.top_names
        records[name][side, part] = [getattr(net.blobs[b], part).copy() for b in names[name]]

    for index, name in enumerate(records):
        copy(name, "bottom", "data")
        net._forward(index, index)
        copy(name, "top", "data")
    for index, name in reversed(list(enumerate(records))):
        copy(name, "top", "diff")
        net._backward(index, index)
        copy(name, "bottom", "diff")
        records[name]["weight", "diff"] = [blob.diff for blob in net.layers[index].blobs]
    return records


def test_each_layer_agrees_given_caffes_own_inputs(model, device, oracle):
    name, folder = model
    layers = nets.layers(name, True, BATCH, SIZES[name])
    data, labels = weights.random_input(layers[0].shape), weights.random_labels(layers)
    records = oracle.call(_layer_by_layer, folder, data, labels)
    net = Net(folder / "train", pb.TRAIN)
    net.load_weights(folder / "weights")
    assert [wired.name for wired in net.layers] == list(records)

    for wired in net.layers[1:]:
        record, kind = records[wired.name], wired.definition.type
        for blob, values in zip(wired.bottoms, record["bottom", "data"], strict=True):
            blob.data[...] = values
        net.forward(wired.index, wired.index)
        if kind == "Dropout":
            continue  # Caffe draws another mask.
        for blob, values in zip(wired.tops, record["top", "data"], strict=True):
            assert_close(blob.data, values, 1e-4, f"the top of {wired.name}")
        for blob, values in zip(wired.tops, record["top", "diff"], strict=True):
            blob.diff[...] = values
        net.backward(wired.index, wired.index)
        blobs = wired.bottoms + wired.weights
        expected = record["bottom", "diff"] + record["weight", "diff"]
        wanted = wired.bottom_gradients + wired.weight_gradients
        assert any(wanted)
        for blob, values, check in zip(blobs, expected, wanted, strict=True):
            if check:
                assert_close(blob.diff, values, 1e-4, f"{wired.name}: the diff of {blob.name}")
