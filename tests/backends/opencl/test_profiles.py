"""What is made of GPUs that we lack, from what their drivers say."""

import dataclasses

import pytest

from recaffe.backends.opencl import hardware
from recaffe.errors import DeviceError
from tests.backends.opencl import on_profiles, profiles
from tests.backends.opencl.profiles import MIB, PROFILES

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ("gen9", (3, 8, "float", None, True)),
        ("xe", (12, 8, "float", "dot", True)),
        ("apu", (7, 0, "half", None, True)),
        ("m1", (8, 0, "float", None, False)),
    ],
)
def test_what_each_gpu_is_taken_for(gpu, expected):
    found = PROFILES[gpu].hardware
    assert (found.units, found.lanes, found.fp16_engine, found.int8_engine) == expected[:4]
    assert found.times_events == expected[4]


def test_intels_later_gpus_have_no_sub_groups_of_eight():
    words = PROFILES["xe"].words | {hardware.SUB_GROUP_SIZES_INTEL: [16, 32]}
    assert dataclasses.replace(PROFILES["xe"], words=words).hardware.lanes == 16


@pytest.mark.parametrize("gpu", ["gen9", "mali"])
def test_a_step_of_a_3d_net_keeps_within_the_limits(gpu):
    profile = dataclasses.replace(PROFILES[gpu], max_mem_alloc_size=80 * MIB)
    planner = profiles.plan(profile, "volume3d", "train")
    on_profiles.check_limits(profile, planner)
    assert planner.peak_bytes > 2 * profile.max_mem_alloc_size


def test_a_blob_beyond_the_largest_buffer_gets_advice():
    profile = dataclasses.replace(PROFILES["m1"], max_mem_alloc_size=MIB)
    with pytest.raises(DeviceError, match=r"allows 1 MiB in one buffer.*use a batch of"):
        profiles.plan(profile, "volume3d", "train")
