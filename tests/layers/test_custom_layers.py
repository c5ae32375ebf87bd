"""@recaffe.layer."""

import sys

import numpy as np
import pytest

import caffe
import recaffe
from recaffe import ops
from recaffe.errors import DefinitionError, ShapeError, UsageError
from recaffe.formats.caffe.prototxt import parse_net, to_text
from recaffe.layers import layer_types
from tests.support.commands import run
from tests.support.numbers import assert_close
from tests.support.pycaffe import build, conv, given, layer, noise, write

FORCED = "force_backward: true\n"
MODULE = "import recaffe\n@recaffe.layer('Triple')\ndef triple(x):\n    return 3 * x\n"


@pytest.fixture(autouse=True)
def own_types():
    """Registers this file's types for one test."""
    before = dict(layer_types())

    @recaffe.layer("SoftGate")
    def soft_gate(x, *, beta=1.0, start=0.5):
        gain = ops.weight((x.shape[1], 1, 1), start)
        return gain * x * ops.sigmoid(beta * x)

    @recaffe.layer("Huber", loss=True)
    def huber(x, y, *, delta: float):
        gap = abs(x - y)
        return ops.where(gap < delta, gap**2 / 2, delta * (gap - delta / 2)).sum() / x.shape[0]

    yield
    layer_types().clear()
    layer_types().update(before)
    sys.modules.pop("tripling", None)


def test_it_is_differentiated_weights_and_all(tmp_path, device):
    gate = layer("SoftGate", "y", "x", None, "soft_gate_param { beta: 2 }")
    net = build(tmp_path, FORCED, given("x", 2, 3, 4, 5), gate)
    x, g = noise((2, 3, 4, 5)), noise((2, 3, 4, 5), 1)
    s = 1 / (1 + np.exp(-2 * x))
    assert_close(net.forward(x=x)["y"], 0.5 * x * s)
    assert_close(net.backward(y=g)["x"], 0.5 * g * (s + 2 * x * s * (1 - s)))
    assert_close(net.params["y"][0].diff.ravel(), (g * x * s).sum((0, 2, 3)))


def test_it_is_fused_like_any_other(tmp_path):
    net = build(tmp_path, given("x", 2, 3, 8, 8), conv("c", "x"), layer("SoftGate", "y", "c"))
    if net.device == "reference":
        net.to("cpu")
    net._net.runner.timings = launches = []
    net.forward()
    assert sum(any(o.layer == "y" for o in launch.origins) for launch in launches) == 1


def test_a_loss_is_a_scalar_of_weight_one(tmp_path, device):
    loss = layer("Huber", "loss", "x y", None, "huber_param { delta: 1 }")
    net = build(tmp_path, FORCED, given("x", 2, 2), given("y", 2, 2), loss)
    assert net.forward(x=[[0.5, 3], [0, -2]], y=np.zeros((2, 2)))["loss"] == 4.125 / 2
    assert net.blobs["loss"].shape == ()
    assert_close(net.backward()["x"], [[0.25, 0.5], [0, -0.5]])


def test_several_bottoms_and_tops_the_phase_and_noise(tmp_path, device):
    @recaffe.layer("Mixer")
    def mixer(first, *others, training):
        joined = ops.concatenate([first, *others], 1) * ops.constant([1, 2])
        return joined, (first + ops.uniform(first.shape) if training else first)

    parts = given("a", 500, 1), given("b", 500, 1), layer("Mixer", "m", "a b", "joined noisy")
    ones = np.ones((500, 1))
    assert (build(tmp_path, *parts).forward(a=ones, b=ones)["noisy"] == 1).all()
    net = build(tmp_path, *parts, phase=caffe.TRAIN)
    first = net.forward(a=ones, b=ones)["noisy"].copy()
    assert first.mean() == pytest.approx(1.5, abs=0.05)
    assert not np.array_equal(net.forward()["noisy"], first)
    assert net.blobs["joined"].data[0].tolist() == [1, 2]


SETTINGS = r"""
    every_kind_param: {  # a comment with a } and a "
        flag: true  count: -3
        text: "a \"}\" # \\ 中文"  sizes: [1, 2] sizes: 3
    }"""


@pytest.mark.parametrize("rewritten", [False, True])
def test_settings_arrive_typed_and_survive_rewriting(tmp_path, rewritten):
    seen = []

    @recaffe.layer("EveryKind")
    def every_kind(x, *, flag=False, count: int, text="", sizes: "tuple[int, ...]" = (), rate=0.1):
        seen.append((flag, count, text, sizes, rate))
        return x

    text = given("x", 1) + layer("EveryKind", "y", "x", None, SETTINGS)
    path = tmp_path / "net.prototxt"
    path.write_text(to_text(parse_net(text)) if rewritten else text, encoding="utf-8")
    caffe.Net(path, caffe.TEST, device="reference")
    assert seen[0] == (True, -3, 'a "}" # \\ 中文', (1, 2, 3), 0.1)


def test_lines_after_a_block_keep_their_numbers():
    with pytest.raises(DefinitionError, match=r":6:\d+: .*no field `nmae`"):
        parse_net(f'layer {{ type: "EveryKind" {SETTINGS}\n nmae: "y" }}')


def test_netspec_writes_the_settings(tmp_path):
    spec = caffe.NetSpec()
    spec.x = caffe.layers.Input(shape={"dim": [1, 1, 1, 1]})
    spec.y = caffe.layers.SoftGate(spec.x, custom_param="start: 7")
    assert build(tmp_path, str(spec.to_proto()), device="reference").params["y"][0].data == 7


def test_a_block_that_the_schema_knows_reaches_the_function(tmp_path):
    @recaffe.layer("VideoData")
    def video(x, *, skip_frames=0):
        return x + skip_frames

    parts = given("x", 1), layer("VideoData", "y", "x", None, "video_data_param { skip_frames: 4 }")
    assert build(tmp_path, *parts, device="reference").forward()["y"] == 4


def test_a_command_finds_the_module_beside_the_definition(tmp_path, device):
    (tmp_path / "tripling.py").write_text(MODULE)
    own = layer("Triple", "y", "x", None, 'python_param { module: "tripling" }')
    path = write(tmp_path, given("x", 2, 2), own)
    assert "Average Forward pass" in run("caffe", "time", "-model", path, "-iterations=1").stderr


def test_a_package_provides_a_layer_through_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "tripling.py").write_text(MODULE)
    metadata = tmp_path / "tripling-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: tripling\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[recaffe.layers]\nTriple = tripling\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "Triple" in caffe.layer_type_list() and "tripling" not in sys.modules
    path = write(tmp_path, given("x", 1), layer("Triple", "y", "x"))
    assert recaffe.load(path, device="reference")([2]) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("SoftGate", "y", "x", None, "soft_gate_param { bet: 1 }"), "Did you mean `beta`"),
        (layer("SoftGate", "y", "x", None, 'softgate_param { beta: "a" }'), "number is expected"),
        (layer("SoftGate", "y", "x", None, "other_param { }"), "no field `other_param`"),
        (layer("SoftGate", "y", "x x"), "2 bottom"),
        (layer("SoftGate", "y", "x", "y z"), "2 top"),
        (layer("Huber", "y", "x x"), "huber_param needs delta"),
        (layer("Unheard", "y", "x", None, "unheard_param { a: 1 }"), "no layer type 'Unheard'"),
        (layer("AbsVal", "y", "x", None, "absval_param { a: 1 }"), "AbsVal has no block"),
        (layer("BatchNorm", "y", "x", None, "batchnorm_param { }"), "mean `batch_norm_param`"),
    ],
)
def test_a_mistake_in_the_definition_is_named(tmp_path, text, message):
    with pytest.raises(DefinitionError, match=rf"(?s)net\.prototxt.*{message}"):
        build(tmp_path, given("x", 1, 2, 2, 2), text, device="reference")


def test_weights_cannot_follow_a_change_of_shape(tmp_path):
    path = write(tmp_path, given("x", 1, 2, 2, 2), layer("SoftGate", "y", "x"))
    net = caffe.Net(path, caffe.TEST, device="reference")
    net.blobs["x"].reshape(1, 5, 2, 2)
    with pytest.raises(ShapeError, match=r"layer 'y'.*would be \(5, 1, 1\)"):
        net.forward()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: recaffe.layer(lambda x: x), "name the type"),
        (lambda: recaffe.layer("ReLU")(lambda x: x), "own layers"),
        (lambda: recaffe.layer("Own")(lambda x, beta=1.0: x), r"put \* before beta"),
        (lambda: recaffe.layer("Own")(lambda x, *, beta: x), "annotate the setting 'beta'"),
        (lambda: ops.weight((1,)), "only inside"),
    ],
)
def test_a_mistake_in_the_function_is_named(mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake()


def test_operators_mean_what_numpys_do(tmp_path, device):
    def formulas(x, y, where):
        return [
            where(x == 0, 7, x),
            (x == y) * 3 + (x != 1) * y,
            np.arange(3) * x + np.ones((2, 1)),
            2**x + (x + 1) ** y,
            x.sum(1).reshape((-1, 1)) + x.mean(0) + x.max(-1).reshape((2, -1)),
        ]

    recaffe.layer("Formulas")(lambda x, y: formulas(x, y, ops.where))
    tops = layer("Formulas", "f", "x y", "a b c d e")
    net = build(tmp_path, FORCED, given("x", 2, 3), given("y", 2, 3), tops)
    x, y = np.array([[0.0, 1, 2], [2, 0, 1]]), np.array([[0.0, 2, 2], [1, 1, 1]])
    results = net.forward(x=x, y=y)
    for name, expected in zip("abcde", formulas(x, y, np.where), strict=True):
        assert_close(results[name], expected)
    diffs = {name: np.full((2, 3), name == "d") for name in "abcde"}
    assert_close(net.backward(**diffs)["x"], np.log(2) * 2**x + y * (x + 1) ** (y - 1))


def test_it_may_take_over_a_type_that_importing_writes(tmp_path):
    own = layer("Pad", "y", "x", None, "pad_param { amount: 3 }")
    with pytest.raises(DefinitionError, match="its settings are before, after"):
        build(tmp_path, given("x", 2), own)

    @recaffe.layer("Pad")
    def pad(x, *, amount=0):
        return x + amount

    net = build(tmp_path, given("x", 2), own)
    assert_close(net.forward(x=np.ones(2))["y"], [4, 4])
