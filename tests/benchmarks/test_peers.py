"""The peers are given the net that Caffe is given. They come with the `bench` extra."""

import pytest

from benchmarks import weights
from benchmarks.files import Files, Job
from tests.support.numbers import assert_close


@pytest.mark.parametrize(("name", "size"), [("googlenet", 64), ("resnet50", 48), ("volume3d", 16)])
def test_the_pytorch_model_is_caffes_net(oracle, tmp_path, name, size, torch):
    from benchmarks.engines.pytorch import Model

    def forward(model, caffemodel, data):
        return caffe.Net(model, caffe.TEST, weights=caffemodel).forward(data=data)["prob"]  # noqa: F821

    job, blobs = Job(name, False, 2, size), weights.random_weights(name, size=size)
    weights.write_caffemodel(tmp_path / "weights", blobs)
    data = weights.random_input(job.layers[0].shape)
    expected = oracle.call(forward, Files(tmp_path).model(job), tmp_path / "weights", data)
    with torch.no_grad():
        actual = Model(job.layers, blobs).eval()(torch.from_numpy(data)).softmax(1).numpy()
    assert_close(actual, expected, 1e-3)
