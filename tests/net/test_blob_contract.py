"""Blobs stay Caffe's blobs, whatever is fused, reordered or reused inside."""

import gc

import numpy as np
import pytest

import caffe
from tests.support.numbers import assert_close
from tests.support.pycaffe import build, conv, fc, given, in_place, layer, noise, pool, write

# Every name between the input and the output is there to be optimised away.
FUSED = (
    given("data", 2, 3, 8, 8),
    conv("c1", "data", 20),
    layer("BatchNorm", "bn", "c1"),
    layer("Scale", "sc", "bn", None, "scale_param { bias_term: true }"),
    layer("ReLU", "r1", "sc"),
    pool("p", "r1"),
    conv("c2", "p", 18),
    in_place("ReLU", "r2", "c2"),
    pool("g", "c2", "pool: AVE global_pooling: true"),
    fc("f", "g"),
    layer("Softmax", "prob", "f"),
)
FORCED = "force_backward: true\n"
PHASES = pytest.mark.parametrize("phase", [caffe.TRAIN, caffe.TEST], ids=["train", "test"])


def fused(folder, *extra, phase=caffe.TEST, **keywords):
    net = build(folder, *extra, *FUSED, phase=phase, **keywords)
    for blob, values in zip(
        net.params["bn"], (noise(20, 1), 1 + noise(20, 2) ** 2, 2), strict=True
    ):
        blob.data[...] = values
    net.params["sc"][0].data[...] = noise(20, 3)
    net.params["sc"][1].data[...] = noise(20, 4)
    net.blobs["data"].data[...] = noise((2, 3, 8, 8))
    return net


def plain(folder, *extra, phase=caffe.TEST):
    """The same net with nothing to hide: on the reference, a layer at a time, keeping all."""
    net = fused(folder, *extra, phase=phase, device="reference")
    net.before_forward(lambda index: None)
    return net


def assert_same_blobs(net, expected, field="data"):
    for name, blob in expected.blobs.items():
        assert_close(getattr(net.blobs[name], field), getattr(blob, field), what=name)


@PHASES
def test_the_worked_example(tmp_path, device, phase):
    data = """dummy_data_param { shape { dim: 1 dim: 2 } shape { dim: 1 }
        data_filler { type: "constant" } data_filler { type: "constant" value: 1 } }"""
    net = build(
        tmp_path,
        layer("DummyData", "input", "", "data label", data),
        fc("fc7", "data", 3),
        in_place("ReLU", "relu7", "fc7"),
        fc("fc8", "fc7", 2),
        layer("SoftmaxWithLoss", "loss", "fc8 label"),
        phase=phase,
    )
    net.blobs["data"].data[...] = [0.1, 0.2]
    for name, biases in (("fc7", [0.01, 0.02, 0.03]), ("fc8", [0.01, 0.02])):
        net.params[name][0].data.flat = np.arange(1, 7) / 10
        net.params[name][1].data[...] = biases
    loss = net.forward()["loss"]
    net.backward()
    assert loss.shape == ()
    assert loss == pytest.approx(0.6317, abs=5e-5)
    assert net.blobs["fc8"].diff == pytest.approx(np.array([[0.4683, -0.4683]]), abs=5e-5)
    assert_close(net.blobs["fc7"].data, [[0.06, 0.13, 0.20]])
    assert_close(net.params["fc8"][0].diff, np.outer([0.4683, -0.4683], [0.06, 0.13, 0.20]), 2e-4)
    assert_close(net.blobs["fc7"].diff, [[-0.3 * 0.4683] * 3], 2e-4)


@PHASES
def test_views_are_writable_float32_in_caffes_order(tmp_path, device, phase):
    net = fused(tmp_path, phase=phase)
    net.forward()
    for blob in [*net.blobs.values(), *(b for blobs in net.params.values() for b in blobs)]:
        for view in (blob.data, blob.diff):
            assert (view.dtype, view.shape) == (np.float32, blob.shape)
            assert view.flags.c_contiguous and view.flags.writeable
    with pytest.raises(AttributeError):
        net.blobs["data"].data = noise((2, 3, 8, 8))


@PHASES
@pytest.mark.parametrize("name", ["c1", "sc", "c2", "prob"])
def test_a_held_slice_follows_every_pass(tmp_path, device, phase, name):
    net, expected = fused(tmp_path, phase=phase), plain(tmp_path, phase=phase)
    source, watched = net.blobs["data"].data[1], net.blobs[name].data[1, 1:]
    gc.collect()
    for seed in range(3):
        source[...] = expected.blobs["data"].data[1] = noise((3, 8, 8), seed)
        net.forward()
        expected.forward()
        assert_close(watched, expected.blobs[name].data[1, 1:])


@pytest.mark.parametrize("held", [False, True], ids=["dropped", "held"])
@pytest.mark.parametrize("place", [("c1", 0), ("c1", 1), ("bn", 1), ("sc", 0), ("c2", 0), ("f", 0)])
def test_weights_edited_between_passes_count(tmp_path, device, place, held):
    net, expected = fused(tmp_path), plain(tmp_path)
    name, index = place
    view = net.params[name][index].data[1:] if held else None
    earlier = net.forward()["prob"].copy()
    for _ in range(2):
        (view if held else net.params[name][index].data[1:])[...] *= 1.5
        expected.params[name][index].data[1:] *= 1.5
        now = net.forward()["prob"].copy()
        assert_close(now, expected.forward()["prob"])
        assert np.abs(now - earlier).max() > 1e-4
        earlier = now


def test_a_fused_away_blob_is_that_of_the_last_pass(tmp_path, device):
    net, expected = fused(tmp_path), plain(tmp_path)
    net.forward()
    expected.forward()
    assert all(net.blobs[name].data_memory.is_deferred for name in ("c1", "bn", "sc"))
    for each in (net, expected):
        each.blobs["data"].data[...] = 7
        each.params["c1"][0].data[...] = 0
        each.params["sc"][0].data[...] *= 2
    assert_same_blobs(net, expected)


@pytest.mark.parametrize("change", ["reshape", "copy_from", "save", "clear_param_diffs"])
def test_a_fused_away_blob_outlasts_other_calls(tmp_path, device, change):
    net, expected = fused(tmp_path), plain(tmp_path)
    other = build(tmp_path, *FUSED)
    other.params["c1"][0].data[...] = 1
    other.save(tmp_path / "other.caffemodel")
    net.forward()
    expected.forward()
    takes_file = change in ("copy_from", "save")
    getattr(net, change)(*[tmp_path / "other.caffemodel"] * takes_file)
    assert_same_blobs(net, expected)


def test_an_in_place_chain_shows_its_last_value_and_end_an_earlier_one(tmp_path, device):
    net = fused(tmp_path)
    before = net.forward(end="c2")["c2"].copy()
    assert before.min() < 0
    net.forward()
    assert_close(net.blobs["c2"].data, np.maximum(before, 0))


def test_starting_inside_a_chain_applies_it_again(tmp_path, device):
    doubling = in_place("Power", "twice", "f", "power_param { scale: 2 }")
    net = build(tmp_path, given("data", 2, 5), fc("f", "data"), doubling)
    once = net.forward(data=noise((2, 5)))["f"].copy()
    assert_close(net.forward(start="twice")["f"], 2 * once)
    assert_close(net.forward(start="twice")["f"], 4 * once)


@pytest.mark.parametrize(("blob", "start", "end"), [("c1", "bn", "r1"), ("r1", "p", "prob")])
def test_a_range_reads_what_was_written_and_leaves_the_rest(tmp_path, device, blob, start, end):
    net, expected = fused(tmp_path), plain(tmp_path)
    for each in (net, expected):
        each.forward()
        each.blobs["data"].data[...] = 0
        each.blobs[blob].data[0] = 0.5
        assert list(each.forward(start=start, end=end)) == [end]
    assert_same_blobs(net, expected)


def test_deep_dream_on_a_fused_test_net(tmp_path, device):
    net, expected = fused(tmp_path, FORCED), plain(tmp_path, FORCED)
    for each in (net, expected):
        image, layer_blob = each.blobs["data"], each.blobs["r1"]
        for size in (8, 11):
            image.reshape(1, 3, size, size)
            image.data[...] = noise(image.shape)
            for _ in range(2):
                each.forward(end="r1")
                layer_blob.diff[...] = layer_blob.data
                each.backward(start="r1")
                image.data[...] += 0.1 * image.diff / np.abs(image.diff).mean()
    assert_close(net.blobs["data"].data, expected.blobs["data"].data)
    assert np.abs(net.blobs["data"].data - noise((1, 3, 11, 11))).mean() > 0.1


def test_grad_cam_after_a_pass_that_kept_nothing(tmp_path, device):
    net, expected = fused(tmp_path, FORCED), plain(tmp_path, FORCED)
    for each in (net, expected):
        each.forward()
        each.blobs["f"].diff[:, 1] = 1
        assert list(each.backward(start="f", end="c2")) == ["p"]
    assert np.abs(net.blobs["p"].diff).max() > 0
    assert_same_blobs(net, expected, "diff")
    assert_close(net.params["c2"][0].diff, expected.params["c2"][0].diff)
    assert not net.params["c1"][0].diff.any()


def test_written_data_overrides_what_backward_had_saved(tmp_path, device):
    net = build(tmp_path, FORCED, given("data", 2, 5), fc("a", "data"), fc("b", "a"))
    net.forward(data=noise((2, 5)))
    net.blobs["a"].data[...] = edited = noise((2, 3), 1)
    net.backward(b=noise((2, 3), 2))
    assert_close(net.params["b"][0].diff, noise((2, 3), 2).T @ edited)


def test_weight_diffs_accumulate_and_blob_diffs_do_not(tmp_path, device):
    net = fused(tmp_path, FORCED)
    net.forward()
    first = net.backward(prob=noise((2, 3)))["data"].copy(), net.params["c1"][0].diff.copy()
    net.backward()
    assert_close(net.blobs["data"].diff, first[0])
    assert_close(net.params["c1"][0].diff, 2 * first[1])
    held = net.params["c1"][0].diff
    net.clear_param_diffs()
    assert not held.any()


@PHASES
def test_statistics_move_once_a_forward_whatever_is_read(tmp_path, device, phase):
    gathering = "batch_norm_param { use_global_stats: false moving_average_fraction: 0.5 }"
    parts = (
        given("data", 4, 3, 2, 2),
        conv("c", "data"),
        layer("BatchNorm", "bn", "c", None, gathering),
    )
    net = build(tmp_path, FORCED, *parts, layer("ReLU", "r", "bn"), fc("f", "r"), phase=phase)
    total, weight = 0, 0
    for seed, name in enumerate(["bn", "r", "c"]):
        net.forward(data=noise((4, 3, 2, 2), seed))
        assert_close(net.blobs["bn"].data.mean((0, 2, 3)) + 1, np.ones(4))
        assert net.blobs[name].data.any()
        if seed:
            net.backward()
        total, weight = total / 2 + net.blobs["c"].data.mean((0, 2, 3)), weight / 2 + 1
        assert_close(net.params["bn"][0].data, total)
        assert net.params["bn"][2].data == weight


def test_a_replay_repeats_no_host_call_and_no_random_draw(tmp_path, device):
    drawn = 'dummy_data_param { shape { dim: 4 dim: 50 } data_filler { type: "gaussian" } }'
    net = build(
        tmp_path,
        layer("DummyData", "data", "", None, drawn),
        layer("Dropout", "kept", "data", None, "phase: TRAIN"),
        layer("Power", "out", "kept", None, "power_param { shift: 1 }"),
    )
    for _ in range(2):
        out = net.forward()["out"].copy()
        kept, data = net.blobs["kept"].data, net.blobs["data"].data
        assert_close(kept + 1, out)
        assert 0.3 < (kept != 0).mean() < 0.7
        assert_close(kept, 2 * data * (kept != 0))


def test_a_new_size_needs_no_call_to_reshape(tmp_path, device):
    net, expected = fused(tmp_path), plain(tmp_path)
    for shape in [(1, 3, 9, 5), (5, 3, 12, 12), (1, 3, 9, 5), (2, 3, 2, 2)]:
        for each in (net, expected):
            each.blobs["data"].reshape(*shape)
            each.forward(data=noise(shape))
        assert_close(net.blobs["prob"].data, expected.blobs["prob"].data)
    assert_same_blobs(net, expected)


def test_reshaping_within_capacity_keeps_the_flat_contents_and_the_views(tmp_path, device):
    blob = fused(tmp_path).blobs["data"]
    held = blob.data
    blob.reshape(1, 3, 4, 4)
    assert np.array_equal(blob.data.ravel(), noise((2, 3, 8, 8)).ravel()[:48])
    blob.data.flat[0] = 9
    assert (held.shape, held.flat[0]) == ((2, 3, 8, 8), 9)


def test_a_view_outlives_growth_and_its_net(tmp_path, device):
    net = fused(tmp_path)
    old, scores = net.blobs["data"].data, net.forward()["prob"]
    kept = scores.copy()
    net.blobs["data"].reshape(4, 3, 16, 16)
    assert not net.blobs["data"].data.any()
    net.forward()
    del net
    gc.collect()
    assert np.array_equal(old, noise((2, 3, 8, 8)))
    assert np.array_equal(scores, kept)


def test_saved_weights_never_show_the_folding(tmp_path, device):
    net, fresh = fused(tmp_path), fused(tmp_path)
    net.forward()
    net.save(tmp_path / "after")
    fresh.save(tmp_path / "before")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_views_see_a_solvers_steps_and_its_test_net_their_edits(tmp_path, device):
    parts = *FUSED, layer("Reduction", "loss", "f", None, "loss_weight: 1")
    settings = 'base_lr: 0.1 lr_policy: "fixed" test_iter: 1 test_interval: 1000 random_seed: 1'
    path = write(tmp_path, f'net: "{write(tmp_path, *parts).as_posix()}" {settings}', name="solver")
    solver = caffe.get_solver(path)
    net, (tester,) = solver.net, solver.test_nets
    net.blobs["data"].data[...] = tester.blobs["data"].data[...] = noise((2, 3, 8, 8))
    weights, update = net.params["c2"][0].data, net.params["c2"][0].diff
    for _ in range(2):
        before = weights.copy()
        solver.step(1)
        assert update.any()
        assert_close(weights, before - update)
        assert np.array_equal(tester.params["c2"][0].data, weights)
    tester.forward()
    weights[...] = 0
    biases = net.params["c2"][1].data
    assert_close(tester.forward(["g"])["g"][0].ravel(), np.maximum(biases, 0))
