import numpy as np
import pytest

from recaffe.vision.boxes import overlaps, ranked, suppress


def random_boxes(random, count):
    corners = random.random((count, 2), np.float32)
    return np.hstack([corners, corners + random.random((count, 2), np.float32) * 0.5])


def test_overlaps_are_intersections_over_unions():
    others = [[1, 1, 3, 3], [2, 0, 4, 2], [0, 0, 2, 2], [2, 2, 0, 0], [1, 1, 1, 1], [np.nan] * 4]
    found = overlaps(np.float32([[0, 0, 2, 2], [1, 1, 1, 1]]), np.float32(others))
    np.testing.assert_allclose(found, [[1 / 7, 0, 1, 0, 0, 0], [0] * 6], rtol=1e-6)


@pytest.mark.parametrize("count", [None, 0, 1, 7, 500])
def test_ranking_is_stable(count):
    scores = np.random.default_rng(0).integers(20, size=200).astype(np.float32)
    assert ranked(scores, count).tolist() == sorted(range(200), key=lambda i: -scores[i])[:count]


@pytest.mark.parametrize("seed", range(24))
def test_suppression_is_the_greedy_choice(seed):
    random = np.random.default_rng(seed)
    count = [0, 1, 40, 129, 400, 700][seed % 6]
    boxes, scores = random_boxes(random, count), random.random(count).round(2)
    groups = random.integers(random.choice([1, 3]), size=count)
    threshold, eta = [(0.3, 1), (0, 1), (0.7, 1), (0.8, 0.9)][seed // 6]
    limit = random.choice([None, 5, 150])

    table, kept, thresholds = overlaps(boxes, boxes), [], [threshold] * 3
    for i in sorted(range(count), key=lambda i: -scores[i]):
        group = groups[i]
        if all(table[i, k] <= thresholds[group] for k in kept if groups[k] == group):
            kept.append(i)
            thresholds[group] *= eta if thresholds[group] > 0.5 else 1

    found = suppress(boxes, scores, threshold, groups=groups, limit=limit, eta=eta)
    assert found.tolist() == kept[:limit]
