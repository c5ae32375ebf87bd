"""What Caffe 1.0 on a CPU cannot check, against its formula in double precision."""

import itertools

import numpy as np
import pytest

from recaffe.errors import ShapeError
from recaffe.formats.caffe.blobs import write_blob
from recaffe.formats.caffe.schema import pb
from recaffe.layers import pooling
from tests.support.layers import Case, run_layer, spread
from tests.support.numbers import assert_close

X = spread(2, 3, 4, 5)
X64 = np.float64(X)
STOCHASTIC = "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: %d }"


def test_swish(device):
    assert_close(
        run_layer("Swish", "swish_param { beta: 1.5 }", [X]), X64 / (1 + np.exp(-1.5 * X64))
    )


def test_clip_passes_the_gradient_at_both_ends(device):
    one = Case("Clip", "clip_param { min: 0 max: 6 }", [[-1, 0, 3, 6, 7]]).build()
    assert one.forward()[0].tolist() == [0, 0, 3, 6, 6]
    assert one.backward(1)[0].tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("type", "values", "slopes"),
    [
        ("BNLL", [0, np.log(2), 200], [0, 0.5, 1]),
        ("ELU", [-1, 0, 200], [0, 1, 1]),
        ("Sigmoid", [0, 0.5, 1], [0, 0.25, 0]),
        ("Swish", [0, 0, 200], [0, 0.5, 1]),
        ("TanH", [-1, 0, 1], [0, 1, 0]),
    ],
)
def test_neurons_at_zero_and_far_from_it(device, type, values, slopes):
    one = Case(type, "", [[-200, 0, 200]]).build()
    np.testing.assert_allclose(one.forward()[0], values, atol=1e-6)
    np.testing.assert_allclose(one.backward(1)[0], slopes, atol=1e-4)


def test_power_has_a_gradient_at_zero(device):
    one = Case("Power", "power_param { power: 3 }", [[-2, 0, 1]]).build()
    assert_close(one.forward()[0], [-8, 0, 1])
    assert_close(one.backward(1)[0], [12, 0, 3])


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize(("mode", "size"), [("CEIL", (3, 4, 3)), ("FLOOR", (2, 3, 3))])
def test_pooling_over_three_axes(device, method, mode, size):
    x, kernel, stride, pad = spread(2, 3, 4, 7, 4), (3, 2, 2), (2, 2, 1), (1, 0, 0)
    expected = np.zeros((2, 3, *size))
    for place in np.ndindex(size):
        first = np.multiply(place, stride) - pad
        last = np.minimum(first + kernel, np.add(x.shape[2:], pad))
        seen = np.float64(x[(..., *map(slice, np.maximum(first, 0), last))]).reshape(2, 3, -1)
        mean = seen.sum(2) / np.prod(last - first)
        expected[(..., *place)] = seen.max(2) if method == "MAX" else mean
    window = f"kernel_size: {list(kernel)} stride: {list(stride)} pad: {list(pad)}"
    settings = f"pooling_param {{ pool: {method} round_mode: {mode} {window} }}"
    assert_close(run_layer("Pooling", settings, [x]), expected)


def test_an_empty_window(device):
    settings = "pooling_param { pool: %s kernel_size: 1 stride: 2 }"
    x = np.ones((1, 1, 1, 2))
    maxima, mask = run_layer("Pooling", settings % "MAX", [x], tops=2)
    assert maxima.ravel().tolist() == [1, np.finfo(np.float32).min]
    assert mask.ravel().tolist() == [0, -1]
    assert run_layer("Pooling", settings % "AVE", [x]).ravel().tolist() == [1, 0]


def test_stochastic_pooling_draws_in_proportion_and_independently(device):
    x = np.tile([[1, 2, 0], [3, 4, 0]], (100, 60, 1, 1))
    one = Case("Pooling", STOCHASTIC % 1, [x]).build()
    (y,) = one.forward()
    left, right = y.reshape(-1, 2).T
    for a, b in itertools.product([1, 2, 3, 4], [2, 4]):
        assert np.mean((left == a) & (right == b)) == pytest.approx(a / 10 * b / 6, abs=0.02)
    assert np.array_equal(one.backward(1)[0], (x == y[..., :1]) * 1 + (x == y[..., 1:]))
    assert not np.array_equal(one.forward()[0], y)


def test_stochastic_pooling_of_zeros_stays_inside_the_image(device):
    one = Case("Pooling", STOCHASTIC % 2, [np.zeros((1, 1, 3, 3))]).build()
    assert not one.forward()[0].any()
    assert one.backward(1)[0].squeeze().tolist() == [[1, 0, 1], [0, 0, 0], [1, 0, 1]]


def test_stochastic_pooling_gives_the_expectation_in_test(device):
    x = [[[[1, 2, 0], [3, 4, 0]]]]
    assert_close(run_layer("Pooling", STOCHASTIC % 2, [x], phase=pb.TEST), [[[[3, 0]]]])


def test_stochastic_spp(device):
    settings = "spp_param { pyramid_height: 2 pool: STOCHASTIC }"
    y = run_layer("SPP", settings, [[[[[1, 2], [3, 4]]]]], phase=pb.TEST)
    assert_close(y, [[3, 1, 2, 3, 4]])


def test_dropout_in_training(device):
    one = Case("Dropout", "dropout_param { dropout_ratio: 0.75 }", [np.ones((100, 200))]).build()
    (first,), (second,) = one.forward(), one.forward()
    assert set(np.unique(first)) == {0, 4}
    assert first.mean() == pytest.approx(1, abs=0.04)
    assert (first * second).mean() == pytest.approx(1, abs=0.1)
    assert np.array_equal(one.backward(1)[0], second)


def test_accuracy_counts_ties_and_nan_as_wrong(device):
    scores = [[2, 1, 0], [1, 1, 0], [np.nan, 0, 0], [3, np.nan, 0]]
    assert run_layer("Accuracy", "", [scores, [0] * 4]) == 0.25
    assert run_layer("Accuracy", "accuracy_param { top_k: 2 }", [scores, [0] * 4]) == 0.75
    assert run_layer("Accuracy", "accuracy_param { top_k: 3 }", [scores, [0] * 4]) == 0.75
    assert run_layer("Accuracy", "accuracy_param { ignore_label: 0 }", [scores, [0] * 4]) == 0


def test_argmax_with_ties_infinities_and_nan(device):
    x = [[1, -np.inf, 1, np.nan, -np.inf]]
    y = run_layer("ArgMax", "argmax_param { top_k: 5 out_max_val: true }", [x])
    np.testing.assert_array_equal(y, [[[3, 2, 0, 4, 1], [np.nan, 1, 1, -np.inf, -np.inf]]])


def test_softmax_loss_is_capped_and_gives_its_probabilities(device):
    one = Case("SoftmaxWithLoss", "", [[[0, 1000], [0, 0]], [0, 1]], tops=2).build()
    loss, probabilities = one.forward()
    assert_close(loss, (87.3365 + np.log(2)) / 2)
    assert_close(probabilities, [[0, 1], [0.5, 0.5]])
    assert_close(one.backward()[0], [[-0.5, 0.5], [0.25, -0.25]])


def test_infogain_loss_reads_its_matrix_from_a_file(device, tmp_path):
    matrix, scores, labels = np.abs(spread(3, 3)), spread(2, 3), [2, 0]
    write_blob(tmp_path / "H", matrix, legacy=True)
    settings = f"infogain_loss_param {{ source: '{(tmp_path / 'H').as_posix()}' }}"
    loss, probabilities = run_layer("InfogainLoss", settings, [scores, labels], tops=2)
    expected = np.exp(np.float64(scores)) / np.exp(np.float64(scores)).sum(1, keepdims=True)
    assert_close(probabilities, expected)
    assert_close(loss, -(matrix[labels] * np.log(expected)).sum() / 2)


def test_an_equal_pair_has_a_finite_contrastive_gradient(device):
    one = Case("ContrastiveLoss", "", [[[1, 2]], [[1, 2]], [0]]).build()
    assert one.forward() == [0.5]
    assert one.backward()[0].tolist() == [[0, 0]]


@pytest.mark.parametrize("type", ["BatchNorm", "MVN"])
def test_statistics_survive_a_mean_far_from_zero(device, type):
    x = np.float64(spread(1, 2, 9, 9) + 1000)
    expected = (x - x.mean((2, 3), keepdims=True)) / x.std((2, 3), keepdims=True)
    assert_close(run_layer(type, "", [x]), expected, 1e-4)


def test_prelu_over_three_spatial_axes(device):
    x, slopes = spread(2, 3, 2, 2, 2), np.reshape([0.1, 0.2, -1], (3, 1, 1, 1))
    assert_close(
        run_layer("PReLU", "", [x], weights=[slopes.ravel()]), np.where(x > 0, x, x * slopes)
    )


def test_a_recurrent_layer_takes_any_length_and_carries_its_state(device):
    x, cont = spread(5, 2, 3), np.ones((5, 2))
    case = Case("LSTM", "recurrent_param { num_output: 4 }", [x, cont])
    (whole,), one, parts = case.build().forward(), case.build(), []
    for steps in (slice(0, 2), slice(2, 5)):
        for blob, values in zip(one.bottoms, (x[steps], cont[steps]), strict=True):
            blob.reshape(values.shape)
            blob.data[...] = values
        parts += one.forward()
    assert_close(np.concatenate(parts), whole)


@pytest.mark.parametrize("top_k", [3, 9, 12])
def test_argmax_orders_alike_whether_it_searches_or_sorts(device, top_k):
    pool = np.float32([-np.inf, -2, -1, -0.0, 0, 1, 3, np.inf, np.nan])
    x = np.random.default_rng(0).choice(pool, (2, 12, 5))
    order = np.argsort(np.fmin(x, np.inf), 1, kind="stable")[:, ::-1][:, :top_k]
    settings = f"argmax_param {{ axis: 1 top_k: {top_k} out_max_val: %s }}"
    np.testing.assert_array_equal(run_layer("ArgMax", settings % "false", [x]), order)
    values = run_layer("ArgMax", settings % "true", [x])
    np.testing.assert_array_equal(values, np.take_along_axis(x, order, 1))


@pytest.mark.parametrize("size", [11, 15, 21, 100_000_001])
def test_lrn_over_many_channels(device, size):
    x = np.random.default_rng(0).standard_normal((2, 14, 3, 2))
    near = np.abs(np.subtract.outer(range(14), range(14))) <= size // 2
    expected = x * (1 + np.einsum("dc,nchw->ndhw", near, x * x)) ** -0.75
    y = run_layer("LRN", f"lrn_param {{ local_size: {size} alpha: {size} }}", [x])
    assert_close(y, expected, 1e-5)


def test_windows_far_beyond_the_map(device):
    x = np.random.default_rng(0).standard_normal((1, 2, 5, 4))
    window, planes = "pooling_param { pool: %s kernel_size: 20001 pad: 10000 }", x.reshape(1, 2, -1)
    largest, mask = run_layer("Pooling", window % "MAX", [x], 2)
    ones = np.ones(x.shape)
    assert_close(largest, planes.max(2)[..., None, None] * ones, 1e-6)
    assert np.array_equal(mask, planes.argmax(2)[..., None, None] * ones)
    mean = run_layer("Pooling", window % "AVE", [x])
    assert_close(mean, planes.sum(2)[..., None, None] * ones / 20001**2, 1e-5)


def test_a_deconvolution_of_stride_2000(device):
    x, weights = np.float32([[[[1, 2]]]]), np.arange(9).reshape(1, 1, 3, 3)
    settings = "convolution_param { num_output: 1 kernel_size: 3 stride: 2000 bias_term: false }"
    expected = np.concatenate([weights, np.zeros((1, 1, 3, 1997)), 2 * weights], 3)
    assert np.array_equal(run_layer("Deconvolution", settings, [x], weights=[weights]), expected)


def test_a_sequence_beyond_the_limit_is_refused():
    bottoms = [np.zeros((1_000_000, 1, 1)), np.zeros((1_000_000, 1))]
    with pytest.raises(ShapeError, match="the limit is 10,000"):
        run_layer("LSTM", "recurrent_param { num_output: 2 }", bottoms)


@pytest.mark.parametrize("layer", ["BatchNorm", "MVN"])
def test_statistics_of_a_map_with_one_bright_pixel(device, layer):
    x = np.random.default_rng(0).standard_normal((1, 2, 300, 300)) * 1e-2
    x[..., 150, 150] = 1000
    deviation = x.std((2, 3), keepdims=True)
    assert_close(run_layer(layer, "", [x]), (x - x.mean((2, 3), keepdims=True)) / deviation, 1e-4)


def test_pools_too_large_for_one_table_give_the_same(monkeypatch):
    x = np.random.default_rng(0).integers(-3, 4, (2, 3, 7, 8))
    window = "pooling_param { pool: %s kernel_size: 3 stride: 2 pad: 1 }"

    def results():
        for method in ("MAX", "AVE"):
            one = Case("Pooling", window % method, [x]).build()
            (y,) = one.forward()
            yield from (y, *one.backward(np.arange(y.size).reshape(y.shape)))

    expected = list(results())
    monkeypatch.setattr(pooling, "_MOST_TAPS", 4)
    monkeypatch.setattr(pooling, "_LARGEST_TABLE", 4)
    for pair in zip(results(), expected, strict=True):
        assert_close(*pair, 1e-6)
