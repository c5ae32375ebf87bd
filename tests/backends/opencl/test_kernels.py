"""The kernels that the heuristic might not choose on the device at hand."""

import itertools
import logging

import numpy as np
import pyopencl as cl
import pytest

from recaffe.backends.base import Options
from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.opencl import driver, plans
from recaffe.backends.opencl.kernels.gemm import Tile
from recaffe.backends.opencl.plans import Plan
from recaffe.errors import DeviceError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Window
from tests.backends.harness import Case
from tests.backends.test_ops import convolution_case

SMALL = Tile(32, 32, 4, 4, 16)
ENGINES = {"float32": "float", "storage": "float", "half": "half", "tensor": "tensor"}
# Whole vectors of channels and odd numbers of them, with and without groups and strides.
WINDOWS = [((2, 16, 9, 8), 136, 1, 3, 1, 1), ((3, 10, 7, 9), 14, 2, (2, 3), 1, (0, 2))]


def check(name, settings, tolerance=1e-4, precision="float32"):
    case, x, w, y = convolution_case(*settings)
    y, dx, dw = case.with_gradients(y, x, w)
    outputs = [fn.relu(y + case.input(y.shape, last=True)), dx]
    case.check(name, outputs, [(w, w - dw)], tolerance, Options(precision))


@pytest.mark.parametrize(
    ("mode", "tile"),
    [
        (mode, tile)
        for mode in ("float32", "half", "tensor")
        for tile in plans._LOCAL_TILES[ENGINES[mode]]
    ]
    + [("storage", SMALL), ("storage", Tile(128, 128, 8, 8, 8))],
    ids=str,
)
def test_every_tile(backend, limited, force, mode, tile):
    hardware, engine = backend.hardware, ENGINES[mode]
    # NVIDIA's driver has half arithmetic, but does not say so.
    has_half = "cl_khr_fp16" in backend.device.extensions or hardware.fp16_engine == "tensor"
    if not {"float": True, "half": has_half, "tensor": hardware.fp16_engine == "tensor"}[engine]:
        pytest.skip(f"{backend.name} has no {engine} arithmetic")
    if tile not in plans.tiles(hardware, engine):
        pytest.skip(f"{tile} is too large for {backend.name}")
    if engine != hardware.fp16_engine and mode != "float32":
        backend = limited(fp16_engine=engine)
    force(Plan(tile))
    for settings in WINDOWS[: 1 if hardware.is_cpu and tile != SMALL else 2]:
        check(backend.name, settings, *([] if mode == "float32" else [1e-2, "fp16"]))


@pytest.mark.parametrize("splits", [3, 40, 160])
def test_split_sums(name, force, splits):
    force(Plan(SMALL, splits))
    check(name, ((2, 8, 37, 35), 8, 1, 3, 1, 1))


@pytest.mark.parametrize(("kernel", "patch"), [(3, 4), (3, 6), (5, 6), (5, 8)])
def test_winograd(name, force, kernel, patch):
    force(Plan(SMALL, 2, patch))
    check(name, ((2, 72, 13, 10), 40, 2, kernel, 1, (1, 2)), 2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        ((1, 4, 40, 33), 6, 2, 16, 8, 4),
        ((1, 20, 11, 12), 8, 1, 3, (2, 3), 1, (2, 2)),
        ((2, 8, 40, 33), 8, 8, 16, 8, 4),
        ((2, 8, 30), 8, 8, 3, 2, 5),
    ],
    ids=str,
)
def test_strided_data_gradients(name, settings):
    check(name, settings)


@pytest.mark.parametrize("tile", [*itertools.chain(*plans._SUB_GROUP_TILES.values())], ids=str)
def test_every_tile_of_sub_groups(limited, force, tile):
    backend = limited(lanes=tile.threads, fp16_engine="float")
    force(Plan(tile, 2))
    check(backend.name, ((2, 8, 5, 4), 72, 1, 3, 1, 1))
    if tile.threads == tile.rows:
        check(backend.name, WINDOWS[1], 1e-2, "fp16")
        force(Plan(tile, 1, 4))
        check(backend.name, ((1, 4, 5, 4), 8, 1, 3, 1, 1))


@pytest.mark.parametrize("engine", plans._LOCAL_TILES)
@pytest.mark.parametrize(("group_size", "local_bytes"), [(256, 32768), (64, 16384)])
def test_plans_keep_within_a_small_devices_limits(backend, engine, group_size, local_bytes):
    limits = {"group_size": group_size, "local_bytes": local_bytes, "lanes": 0}
    hardware = backend.hardware._replace(fp16_engine=engine, **limits)
    for rows, terms, columns in np.random.default_rng(0).integers(1, 5000, (20, 3)).tolist():
        shapes, window = [(rows, terms), (rows, columns)], Window((), (), (), ())
        ranked = plans.ranked(
            hardware, ConvolutionProblem("forward", *shapes, window, 1, "float16")
        )
        assert ranked
        for tile, _, _ in ranked:
            assert tile.threads <= group_size
            assert tile.local_bytes(engine) <= local_bytes


def test_groups_shrink_for_a_kernel_that_needs_many_registers(limited, monkeypatch):
    backend, case = limited(lanes=0), Case()
    y = case.input((3, 40)) @ fn.exp(case.input((40, 20), stable=True))
    monkeypatch.setattr(driver.KernelObject, "largest_group", lambda *_: 64)
    case.check(backend.name, y)
    monkeypatch.setattr(driver.KernelObject, "largest_group", lambda *_: 32)
    with pytest.raises(DeviceError, match="runs only 32 work-items in a group of our"):
        case.check(backend.name, y)


def test_every_plan_that_is_raced_gives_the_same_result(limited, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("RECAFFE_CACHE", str(tmp_path))
    monkeypatch.setattr(plans, "ranked", lambda *_: [Plan(SMALL), Plan(SMALL, 2)])
    case = Case()
    y = case.input((8, 200)) @ case.input((200, 12))
    with caplog.at_level(logging.DEBUG, "recaffe"):
        case.check(limited().name, y, options=Options(tune=True))
    assert "Tuned" in caplog.text
    assert "left out" not in caplog.text


def test_built_kernels_keep_within_those_limits(limited, monkeypatch):
    small = limited(group_size=256, local_bytes=32768, units=2, lanes=0)
    make, used = small.programs.kernel, []

    def kernel(launch):
        made = make(launch)
        seen = cl.Kernel.from_int_ptr(made.handle)
        local = seen.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, small.device)
        used.append((launch.group_size, local))
        return made

    monkeypatch.setattr(small.programs, "kernel", kernel)
    check(small.name, ((2, 256, 16, 16), 256, 1, 1))
    threads, local_bytes = np.max(used, 0)
    assert 64 < threads <= 256
    assert 16384 < local_bytes <= 32768


@pytest.mark.parametrize("tile", [x for x in plans._LOCAL_TILES["float"] if x.slices > 1], ids=str)
def test_slices_have_room_to_hand_over_their_sums(tile):
    assert (tile.slices - 1) * tile.rows * tile.columns <= 2 * tile.depth * tile.columns
    assert tile.depth % (4 * tile.slices) == 0
