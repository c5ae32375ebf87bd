"""Files that version 0.1 wrote still open whole. Never write those in `stored_by_0_1` again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import recaffe
from recaffe.data.database import DatabaseImages
from tests.support.numbers import assert_close
from tests.support.pycaffe import noise

TRAINED = "net.prototxt", "run_iter_6.caffemodel"


@pytest.fixture(autouse=True)
def stored(workdir):
    shutil.copytree(Path(__file__).with_name("stored_by_0_1"), workdir, dirs_exist_ok=True)


@pytest.mark.parametrize("database", ["lmdb", "leveldb"])
def test_its_databases_hold_their_images(database):
    random = np.random.default_rng(0)
    records = list(DatabaseImages(database).read(np.arange(7)))
    assert [label for _, label in records] == [0, 1, 0, 1, 0, 1, 0]
    for image, _ in records:
        rgb = random.integers(256, size=(5, 5, 3), dtype=np.uint8)
        assert np.array_equal(image, rgb.transpose(2, 0, 1)[::-1])


@pytest.mark.parametrize("state", ["run_iter_3.solverstate", "run_iter_3.solverstate.h5"])
def test_its_snapshots_go_on_to_the_weights_that_it_reached(state):
    """That takes the history, the place in the data, and the crops' and Dropout's draws."""
    training = recaffe.train("solver.prototxt", resume=state, snapshot_after_train=False).run()
    x = noise((4, 3, 4, 4))
    assert_close(training.model("f")(x), recaffe.load(*TRAINED, outputs="f")(x))


def test_its_calibration_gives_int8():
    x = np.clip(noise((4, 3, 4, 4)), -1, 1)
    exact = recaffe.load(*TRAINED, outputs="f")(x)
    assert_close(recaffe.load(*TRAINED, outputs="f", device="cpu", precision="int8")(x), exact, 0.2)
