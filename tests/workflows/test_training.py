"""recaffe.train."""

import gc
import math

import numpy as np
import pytest

import recaffe
from recaffe.data.source import Source
from recaffe.errors import DeviceError, UsageError
from tests.support.commands import run
from tests.support.datasets import noise, write_database
from tests.support.numbers import assert_close
from tests.support.pycaffe import fc, layer, write

LABELS = np.arange(32) % 2
IMAGES = (noise(32, 1, 2, 2) // 2 + 120 * LABELS.reshape(-1, 1, 1, 1)).astype(np.uint8)
SETTINGS = """net: "net.prototxt" base_lr: 0.5 momentum: 0.9 lr_policy: "fixed" max_iter: 40
    test_iter: 4 test_interval: 20 random_seed: 3 snapshot_prefix: "run" """


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_database(tmp_path / "db", IMAGES, LABELS)
    data = (
        'data_param { source: "db" batch_size: 8 } transform_param { scale: 0.01 mean_value: 124 }'
    )
    write(
        tmp_path,
        layer("Data", "data", "", "data label", data),
        fc("f", "data", 2),
        layer("Accuracy", "accuracy", "f label", None, "include { phase: TEST }"),
        layer("SoftmaxWithLoss", "loss", "f label"),
    )
    write(tmp_path, SETTINGS, name="solver")


def test_it_reports_every_iteration_and_test_and_ends_as_the_command_does(tmp_path, device):
    heard = []
    news = list(recaffe.train("solver", callbacks=[heard.append]))
    assert all(ours is theirs for ours, theirs in zip(news, heard, strict=True))
    assert [p.iteration for p in news if not p.scores] == list(range(1, 41))
    assert [p.iteration for p in news if p.scores] == [0, 20, 40]
    assert math.isnan(news[0].loss) and news[-1].loss < news[1].loss / 5
    assert news[-1].scores["accuracy"] == 1.0
    ours = (tmp_path / "run_iter_40.caffemodel").read_bytes()
    run("caffe", "train", "-solver", "solver")
    assert (tmp_path / "run_iter_40.caffemodel").read_bytes() == ours


def test_a_resumed_run_ends_on_the_same_bytes(tmp_path, device):
    recaffe.train("solver", snapshot=10, snapshot_prefix=tmp_path / "whole").run()
    resumed = recaffe.train("solver", resume="whole_iter_10.solverstate")
    assert next(iter(resumed)).iteration == 11
    resumed.run().save("resumed")
    assert (tmp_path / "resumed").read_bytes() == (
        tmp_path / "whole_iter_40.caffemodel"
    ).read_bytes()


def test_stopping_early_leaves_a_snapshot(tmp_path, device):
    training = recaffe.train("solver", max_iter=1000, test_initialization=False)
    for progress in training:
        if progress.scores.get("accuracy", 0) > 0.9:
            training.stop()
    assert progress.iteration <= 22
    assert (tmp_path / f"run_iter_{progress.iteration}.solverstate").exists()


def test_fine_tuning_starts_from_the_weights(device):
    recaffe.train("solver").run()
    first = next(iter(recaffe.train("solver", weights="run_iter_40.caffemodel")))
    assert (first.iteration, first.scores["accuracy"]) == (0, 1.0)


def test_the_model_is_a_copy_of_the_weights_of_that_moment(device):
    training, x = recaffe.train("solver"), (IMAGES - 124.0) * 0.01
    next(p for p in training if p.iteration == 3)
    early = training.model()
    training.save("early")
    final = training.run().model()
    assert_close(early(x), recaffe.load("net.prototxt", "early")(x))
    assert np.array_equal(final(x).argmax(1), LABELS)
    assert not np.allclose(early(x), final(x))
    assert repr(training).startswith("<Training at 40 of 40: ")


def test_keywords_replace_settings_of_every_kind():
    settings = {"lr_policy": "multistep", "stepvalue": (2, 4), "gamma": 0.5, "test_iter": 1}
    training = recaffe.train(
        "solver", device="reference", max_iter=np.int64(2), snapshot_format="HDF5", **settings
    ).run()
    given = training._solver.settings
    assert (list(given.stepvalue), list(given.test_iter), given.max_iter) == ([2, 4], [1], 2)
    assert given.snapshot_format == given.HDF5


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epochs": 3}, "no setting, called 'epochs'"),
        ({"max_iter": 1.5}, "max_iter=1.5"),
        ({"weights": "a", "resume": "b"}, "not both"),
    ],
)
def test_wrong_keywords_are_explained(keywords, message):
    with pytest.raises(UsageError, match=message):
        recaffe.train("solver", **keywords)


def test_a_training_that_nobody_runs_says_so():
    with pytest.warns(RuntimeWarning, match="trained nothing"):
        recaffe.train("solver", device="reference")
        gc.collect()


def test_it_takes_several_weight_files_and_a_lone_callback(tmp_path):
    for count in (1, 2):
        recaffe.train("solver", max_iter=count, device="reference").run().save(f"after{count}")
    heard = []
    files = ["after1", tmp_path / "after2"]
    training = recaffe.train("solver", weights=files, callbacks=heard.append, base_lr=0, max_iter=1)
    training.run().save("kept")
    assert (tmp_path / "kept").read_bytes() == (tmp_path / "after2").read_bytes()
    assert heard[-1].iteration == 1


def test_a_batch_beyond_memory_is_refused_before_any_of_it_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(Source, "__next__", lambda source: pytest.fail("it began to load"))
    text = (tmp_path / "net.prototxt").read_text()
    wide = text.replace("batch_size: 8", "batch_size: 2000000000")
    write(tmp_path, wide.replace("num_output: 2", "num_output: 32"))
    with pytest.raises(DeviceError, match=r"batch of 2000000000 needs .* GiB.* iter_size"):
        recaffe.train("solver").run()
