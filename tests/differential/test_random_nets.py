from collections import Counter

import pytest

from recaffe.layers import layer_types
from tests.differential.compare import compare
from tests.differential.generator import draw
from tests.differential.recipes import RECIPES

BATCHES, BATCH = 10, 30
# Tested elsewhere: they read or write files, run the user's code, or draw random numbers.
NOT_DRAWN = {"Data", "DummyData", "HDF5Data", "HDF5Output", "ImageData", "MemoryData", "WindowData"}


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_nets_agree_with_caffe(device, oracle, tmp_path, batch):
    seeds = range(batch * BATCH, (batch + 1) * BATCH)
    counts = sum((compare(oracle, seed, tmp_path) for seed in seeds), Counter())
    assert counts["strictly"] > 0.97 * counts.total()


def test_a_bias_before_batch_statistics_gets_no_more_noise_than_in_caffe(oracle, tmp_path):
    assert compare(oracle, 2039, tmp_path).keys() == {"strictly"}


def test_the_nets_have_every_layer_of_caffe(oracle):
    theirs = set(oracle.script("result = list(caffe.layer_type_list())"))
    assert theirs <= layer_types().keys()
    drawn = set().union(*(draw(seed, RECIPES).types for seed in range(BATCHES * BATCH)))
    assert theirs - drawn == NOT_DRAWN | {"Input", "Python"}
