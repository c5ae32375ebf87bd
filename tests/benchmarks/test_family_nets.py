"""Every engine is given the same net."""

import pytest

from benchmarks import nets, weights
from benchmarks.files import Files, Job
from recaffe import load
from tests.support.numbers import assert_close


@pytest.mark.parametrize("name", ["mnasnet_a1", "shufflenet_v1", "yolov4_tiny", "unet"])
def test_the_onnx_model_is_the_same_net(tmp_path, name):
    ort = pytest.importorskip("onnxruntime")
    from benchmarks import onnx_model

    job, blobs = Job(name, train=False, size=64), weights.random_weights(name)
    weights.write_caffemodel(tmp_path / "weights", blobs)
    data = weights.random_input(job.layers[0].shape)
    ours = load(Files(tmp_path).model(job), tmp_path / "weights", device="reference").run(data)
    session = ort.InferenceSession(onnx_model.build(job.layers, blobs).SerializeToString())
    for actual, expected in zip(ours.values(), session.run(None, {"data": data}), strict=True):
        assert_close(actual, expected, 1e-4)


# In millions, as their papers give them.
@pytest.mark.parametrize(
    ("name", "multiply_adds"),
    [("mobilenet_v2", 300), ("mnasnet_a1", 312), ("shufflenet_v2", 146), ("regnety_800mf", 800)],
)
def test_the_nets_have_their_published_sizes(name, multiply_adds):
    assert nets.flops(name, train=False) / 2e6 == pytest.approx(multiply_adds, rel=0.05)
