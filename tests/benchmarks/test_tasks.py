"""The benchmarks of accuracy, volumes and AlexNet measure what they say."""

from pathlib import Path

import numpy as np

import recaffe
from benchmarks import accuracy, alexnet, volumes
from benchmarks.files import Files, Job
from recaffe.demo.datasets import SAMPLE
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from tests.support.datasets import noise, write_database
from tests.support.numbers import assert_close


def test_lenet_keeps_its_answers_in_bf16_and_int8(tmp_path):
    net = accuracy.train_lenet(SAMPLE, tmp_path, "cpu", iterations=150)
    table, _ = accuracy.compare(net, ["bf16", "int8"], "cpu")
    assert table.rows["float32"]["Accuracy, %"] > 65
    assert all(table.rows[name]["Top-1 as in float32, %"] > 98 for name in ("bf16", "int8"))


def test_a_loss_of_accuracy_is_reported(monkeypatch):
    wrong = {"float32": 0, "bf16": 5, "int8": 6}
    monkeypatch.setattr(accuracy, "predictions", lambda _, p, device: np.arange(1000) >= wrong[p])
    net = accuracy.Trained("Net", Path(), Path(), Path(), iter, np.ones(1000))
    assert accuracy.compare(net, ["bf16", "int8"], None)[1] == ["Net: int8 loses 0.60 points"]


def test_wordnet_ids_are_labels_only_if_all_are_there():
    paths = [Path(f"val/n{index:08d}/image.JPEG") for index in range(1000, 0, -1)]
    assert accuracy.wordnet_labels(paths).tolist() == list(range(999, -1, -1))
    assert accuracy.wordnet_labels(paths[1:]) is None
    assert accuracy.wordnet_labels([*paths, Path("cat.jpg")]) is None


def test_a_volumes_corner_can_be_checked_alone(tmp_path):
    files, job = Files(tmp_path), Job("volume3d", False, 1, 88)
    model = recaffe.load(files.model(job), files.caffemodel(job.name), device="cpu")
    output = model(np.load(files.data(job)))
    assert volumes.corner_error(files, job, output) < 1e-4
    assert output[..., -8:, -8:, -8:].std() > 0.01


def test_pytorch_gets_the_examples_alexnet(tmp_path, torch):
    from benchmarks.engines.pytorch import Model

    database = write_database(tmp_path / "db", noise(2, 1, 28, 28))
    definition = alexnet.example_settings(str(database), 2).net_param
    layers = alexnet.layer_list(definition)
    definition.layer[1].data_param.CopyFrom(definition.layer[0].data_param)
    net = Net(definition, pb.TEST, device="cpu")
    net.forward()
    assert net.blobs["data"].shape == (2, 1, 224, 224)
    weights = {wired.name: [blob.data for blob in wired.weights] for wired in net.layers}
    with torch.no_grad():
        scores = Model(layers, weights).eval()(torch.from_numpy(net.blobs["data"].data))
    assert_close(scores.numpy(), net.blobs["fc8"].data, 1e-3)
