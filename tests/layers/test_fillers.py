import math

import numpy as np
import pytest

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.prototxt import parse_message
from recaffe.formats.caffe.schema import pb
from recaffe.layers.fillers import check_filler, fill
from tests.support.layers import Case, layer_text, run_layer
from tests.support.numbers import assert_close

SHAPE = (200, 50, 2, 3)
FANS = {"": 300, "FAN_IN": 300, "FAN_OUT": 1200, "AVERAGE": 750}


@pytest.fixture(params=["weight", "DummyData"])
def filled(request, device):
    """Gives a filler's values, as a weight gets them on the host or DummyData on the device."""

    def values_of(text, shape=SHAPE):
        if request.param == "weight":
            filler = parse_message(text, "filler", pb.FillerParameter())
            check_filler(filler, shape)
            values = fill(filler, shape, np.random.default_rng(0))
        else:
            values = run_layer("DummyData", dummy_settings(text, shape), [])
        assert (values.shape, values.dtype) == (shape, np.float32)
        return values

    return values_of


def dummy_settings(text, shape=SHAPE):
    sizes = " ".join(f"dim: {size}" for size in shape)
    return f"dummy_data_param {{ shape {{ {sizes} }} data_filler {{ {text} }} }}"


def test_constant(filled):
    assert not filled("").any()
    assert (filled("value: 1.5") == 1.5).all()


def test_uniform(filled):
    values = filled("type: 'uniform' min: -1 max: 3")
    assert_close(np.quantile(values, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], 0.01)


def test_gaussian(filled):
    values = filled("type: 'gaussian' mean: 2 std: 0.5")
    assert_close(np.quantile(values, [0.0228, 0.5, 0.8413]), [1, 2, 2.5], 0.01)


def test_gaussian_has_normal_tails_and_no_pattern(filled):
    values = np.float64(filled("type: 'gaussian'", (1000, 1000))).ravel()
    moments = [np.mean(values**power) for power in range(1, 5)]
    assert moments == pytest.approx([0, 1, 0, 3], abs=0.04)
    assert (values > 3).mean() == pytest.approx(0.00135, rel=0.1)
    assert abs(np.mean(values[1:] * values[:-1])) < 0.005


def test_dummy_data_is_new_in_each_forward_and_can_be_resumed(device):
    one = Case("DummyData", dummy_settings("type: 'gaussian'", (5000,)), [], tops=2).build()
    first, position, second = one.forward(), one.net.position(), one.forward()
    assert np.abs(np.corrcoef([*first, *second]) - np.eye(4)).max() < 0.06
    one.net.seek(position)
    assert np.array_equal(one.forward(), second)


def test_sparse_gaussian_keeps_that_many_for_each_input(filled):
    assert_close(np.count_nonzero(filled("type: 'gaussian' sparse: 20"), 0).mean(), 20, 0.05)


def test_positive_unitball(filled):
    values = filled("type: 'positive_unitball'")
    assert values.min() >= 0
    assert values.std() > 0
    assert_close(values.sum((1, 2, 3)), np.ones(200), 1e-5)


@pytest.mark.parametrize(("norm", "fan"), FANS.items())
def test_xavier_and_msra(filled, norm, fan):
    norm = norm and f"variance_norm: {norm}"
    bound = math.sqrt(3 / fan)
    quartiles = np.quantile(filled(f"type: 'xavier' {norm}"), [0, 0.75, 1])
    assert_close(quartiles, [-bound, bound / 2, bound], 0.02)
    assert_close(filled(f"type: 'msra' {norm}").std(), math.sqrt(2 / fan), 0.02)


@pytest.mark.parametrize(
    "ramp", [[1], [0.5, 0.5], [0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25], np.r_[1:4, 2, 1] / 3]
)
def test_bilinear_is_centred(filled, ramp):
    shape = (2, 1, len(ramp), len(ramp))
    assert_close(filled("type: 'bilinear'", shape), np.broadcast_to(np.outer(ramp, ramp), shape))


@pytest.mark.parametrize("kind", ["uniform", "gaussian", "positive_unitball", "xavier", "msra"])
@pytest.mark.parametrize("shape", [(), (3,), (0, 2)])
def test_few_axes_and_no_values(filled, kind, shape):
    assert np.isfinite(filled(f"type: '{kind}'", shape)).all()


@pytest.mark.parametrize(
    "text",
    [
        "type: 'xavier' variance_norm: AVERAGE",
        "type: 'msra' variance_norm: FAN_OUT",
        "type: 'gaussian' std: 2 sparse: 50",
        "type: 'positive_unitball'",
    ],
)
def test_the_distribution_is_caffes(filled, oracle, tmp_path, text):
    (tmp_path / "net").write_text(layer_text("DummyData", [], ["x"], dummy_settings(text)))
    source = "caffe.set_random_seed(1); result = caffe.Net(path, caffe.TEST).forward()['x']"
    levels = np.linspace(0.02, 0.98, 13)
    expected = np.quantile(oracle.script(source, path=tmp_path / "net"), levels)
    assert_close(np.quantile(filled(text), levels), expected, 0.04)


@pytest.mark.parametrize(
    ("case", "values"),
    [
        (Case("Scale", "scale_param { bias_term: true }", weights=[]), [1, 0]),
        (Case("PReLU", weights=[]), [0.25]),
        (Case("Bias", weights=[]), [0]),
        (Case("InnerProduct", "inner_product_param { num_output: 2 }", weights=[]), [0, 0]),
        (
            Case(
                "RNN",
                "recurrent_param { num_output: 2 weight_filler {value: 2} bias_filler {value: 3} }",
                [(2, 1, 3), (2, 1), (1, 4)],
                weights=[],
            ),
            [2, 3, 2, 2, 2, 3],
        ),
    ],
    ids=str,
)
def test_each_weight_gets_its_filler(device, case, values):
    assert [np.unique(blob.data).item() for blob in case.build().weights] == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("type: 'Xavier'", "no filler 'Xavier'; choose one of .*xavier"),
        ("type: 'xavier' sparse: 3", "only the gaussian"),
        ("type: 'uniform' min: 2", "min 2 is above its max 1"),
        ("type: 'gaussian' std: 0", "std must be positive"),
        ("type: 'bilinear'", "the last two equal"),
    ],
)
def test_mistakes(filled, text, message):
    with pytest.raises(DefinitionError, match=message):
        filled(text)
