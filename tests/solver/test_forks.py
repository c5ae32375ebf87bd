"""The rates and update rules of Intel Caffe, NVCaffe, SSD and the YOLO and video forks."""

import numpy as np
import pytest

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.prototxt import parse_solver
from recaffe.solver.rates import Schedule
from recaffe.solver.solver import Solver
from tests.support.layers import input_text, layer_text, spread
from tests.support.numbers import assert_close

X, TARGET = spread(4, 3), spread(4, 2, seed=1)
WEIGHTS = (
    'inner_product_param { num_output: 2 bias_term: false weight_filler { type: "xavier" } %s }'
)
USUAL = "base_lr: 0.1 momentum: 0.5 weight_decay: 0.1 max_iter: 4 random_seed: 1 "


def solver(settings, extra=""):
    net = input_text({"x": X.shape, "target": TARGET.shape})
    net += layer_text("InnerProduct", ["x"], ["y"], "param { lr_mult: 2 } " + WEIGHTS % extra)
    net += layer_text("EuclideanLoss", ["y", "target"], ["loss"], name="loss")
    made = Solver(parse_solver(f"train_net_param {{ {net} }} {settings}"))
    made.net.blobs["x"].data[...], made.net.blobs["target"].data[...] = X, TARGET
    return made


def weights(made):
    return made.net.learnables[0].blob.data.copy()


def slope(w):
    return (X @ w.T - TARGET).T @ X / 4


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ('lr_policy: "fixed" warmup_iter: 4 warmup_start_lr: 0.2', [0.2, 0.4, 0.6, 0.8, 1, 1]),
        ('lr_policy: "poly" power: 2 max_iter: 2 min_lr: 0.2', [1, 0.4, 0.2]),
        ('lr_policy: "exp" gamma: 0.5 min_lr: 0.3', [1, 0.5, 0.3, 0.3]),
        ('lr_policy: "multifixed" stagelr: [3, 2] stageiter: [1, 3]', [3, 3, 2, 2, 2]),
    ],
)
def test_rates(settings, expected):
    schedule = Schedule(parse_solver(f"base_lr: 1 {settings}"))
    assert_close([schedule.rate(i) for i in range(len(expected))], expected, 1e-6)


def test_the_rate_drops_when_the_loss_has_not_fallen_for_a_while():
    text = 'base_lr: 1 lr_policy: "plateau" gamma: 0.5 plateau_winsize: [2, 3] average_loss: 2'
    schedule, rates = Schedule(parse_solver(text)), []
    for iteration, loss in enumerate([9, 5, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7]):
        rates.append(schedule.rate(iteration))
        schedule.observe(iteration, loss)
        schedule.advance(iteration)
    assert rates == [1] * 5 + [0.5] * 3 + [0.25] * 4


def test_a_plateau_is_resumed_where_it_was(workdir):
    settings = 'base_lr: 1e-30 lr_policy: "plateau" gamma: 0.5 plateau_winsize: 4 max_iter: 9'
    first, second = solver(settings), solver(settings)
    first.step(3)
    first.snapshot()
    second.restore("solver_iter_3.solverstate")
    assert [second.rate * 1e30 for _ in second.iterate(3)] == pytest.approx([1, 0.5, 0.5])


def norm(x):
    return np.linalg.norm(x)


# Each gives the rate, momentum and decay, from the iteration, the weights and their gradient.
@pytest.mark.parametrize(
    ("settings", "numbers"),
    [
        ("larc: true larc_eta: 0.3", lambda i, w, g: (0.1 * 0.15 * norm(w) / norm(g), 0.5, 0.1)),
        (
            'larc: true larc_eta: 0.3 larc_policy: "clip"',
            lambda i, w, g: (min(0.1, 0.15 * norm(w) / norm(g)), 0.5, 0.1),
        ),
        (
            "local_lr_auto: true local_gw_ratio: 0.5",
            lambda i, w, g: (0.05 * norm(w) / (norm(g) + 0.1 * norm(w)), 0.5, 0.1),
        ),
        (
            "warmup_iter: 3 warmup_start_lr: 0.025",
            lambda i, w, g: (0.05 * (i + 1), 0.5 * [1, 2, 1.5, 1][i], 0.1),
        ),
        ('momentum_policy: "poly" max_momentum: 0.9', lambda i, w, g: (0.2, 0.5 + 0.1 * i, 0.1)),
        ('momentum_policy: "opt"', lambda i, w, g: (0.2, (1 - 0.1**0.5 / 2) ** 2, 0.1)),
        (
            'weight_decay_policy: "poly" max_weight_decay: 0.5 weight_decay_power: 2',
            lambda i, w, g: (0.2, 0.5, 0.1 + 0.025 * i * i),
        ),
    ],
)
def test_updates_follow_the_forks_formulas(settings, numbers):
    made = solver(f'{USUAL} lr_policy: "fixed" {settings}')
    start = w = np.float64(weights(made))
    velocity = 0
    for iteration in range(4):
        rate, momentum, decay = numbers(iteration, w, slope(w))
        velocity = momentum * velocity + rate * (slope(w) + decay * w)
        w = w - velocity
    made.step(4)
    assert_close(weights(made) - start, w - start, 1e-4)


@pytest.mark.parametrize("extra", ["", "clip_gradients: 1e9"], ids=["fused", "apart"])
def test_an_update_starts_from_the_weights_that_the_forward_normalised(extra):
    made = solver(f'base_lr: 0.1 lr_policy: "fixed" {extra}', "normalize: true")
    w = weights(made)
    for _ in range(2):
        w = w / np.linalg.norm(w, axis=1, keepdims=True)
        w = w - 0.2 * slope(w)
    made.step(2)
    assert_close(weights(made), w, 1e-5)


def test_the_solvers_of_c3d_and_tsn_load():
    made = solver(f'{USUAL} lr_policy: "fixed" test_iter: 100 test_interval: 0')
    assert not made.test_nets
    assert parse_solver("device_id: [2,3] richness: 200").device_ids == [2, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('lr_policy: "multifixed" stagelr: 1', "a stageiter for each stagelr"),
        ('lr_policy: "fixed" larc: true type: "Adam"', 'need type: "SGD"'),
        ('lr_policy: "fixed" larc_policy: "clipp"', 'did you mean "clip"'),
        ('lr_policy: "fixed" larc_turbo: true', "larc_turbo is not supported"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(DefinitionError, match=message):
        solver(USUAL + settings)
