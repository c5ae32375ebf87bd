"""Steps that touch the same bytes keep their order, however the rest overlap."""

import functools
import itertools

import numpy as np
import pytest

from recaffe.backends.cuda.order import dependencies
from recaffe.graph.passes.layout import Buffer
from recaffe.graph.views import View


@functools.cache
def at(start, size):
    return View(Buffer(size, offset=start), 0, (size,), (1,), "uint8")


def address(view):
    return view.memory.offset + view.offset


def overlap(first, second):
    pairs = itertools.product(first, second)
    return any(-b.size < address(b) - address(a) < a.size for a, b in pairs)


@pytest.mark.parametrize("count", [40, 200])
@pytest.mark.parametrize("seed", range(3))
def test_every_clash_is_ordered(count, seed):
    random = np.random.default_rng(seed)

    def views(most):
        places = random.integers(0, 30, random.integers(most + 1))
        return [
            at(int(place) << 22, int(random.choice([9, 9, 5 << 20, 9 << 20]))) for place in places
        ]

    steps = [(views(2), views(1), views(1)) for _ in range(count)]
    ancestors = []
    for number, earlier in enumerate(dependencies(steps, address)):
        assert all(other < number for other in earlier)
        ancestors.append(set(earlier).union(*(ancestors[other] for other in earlier)))
    for (i, (a, b, c)), (j, (d, e, f)) in itertools.combinations(enumerate(steps), 2):
        if overlap(b + c, d + e + f) or overlap(a, e + f):
            assert i in ancestors[j]
    assert any(len(earlier) < number for number, earlier in enumerate(ancestors))


def test_a_weight_gradient_runs_beside_the_backward_pass():
    images = [at(n << 24, 9 << 20) for n in range(101)]
    steps = []
    for n, (gradient, earlier) in enumerate(itertools.pairwise(images)):
        steps += [([gradient], [earlier], []), ([gradient], [at(-9 * (n + 1), 9)], [])]
    assert dependencies(steps, address)[100:102] == [[98], [99, 98]]


def test_the_parts_of_a_concatenation_are_written_side_by_side():
    source, whole = at(0, 64), View(Buffer(64, offset=64), 0, (8, 8), (8, 1), "uint8")
    halves = [([source], [whole.box((0, start), (8, 4))], []) for start in (0, 4)]
    assert dependencies([*halves, ([whole], [source], [])], address) == [[], [], [1, 0]]
