"""What the gradients of the YOLO losses and of CtcLoss are gradients of, in plain loops."""

import itertools
import math

import numpy as np


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def cross_entropy(score, target):
    return math.log1p(math.exp(score)) - target * score


def overlap(a, b):
    """Of boxes that are centres and sides."""
    shared = 1
    for axis in (0, 1):
        ends = [min(box[axis] + box[axis + 2] / 2 for box in (a, b))]
        ends.append(max(box[axis] - box[axis + 2] / 2 for box in (a, b)))
        shared *= max(ends[0] - ends[1], 0)
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


def _predictions(head, anchors):
    """For each (anchor, row, column) of one image: its values, and its box."""
    _, height, width = head.shape
    found = {}
    for n, row, column in np.ndindex(len(anchors), height, width):
        t = head.reshape(len(anchors), -1, height, width)[n, :, row, column]
        centre = (column + sigmoid(t[0])) / width, (row + sigmoid(t[1])) / height
        sides = math.exp(t[2]) * anchors[n][0] / width, math.exp(t[3]) * anchors[n][1] / height
        found[n, row, column] = t, (*centre, *sides)
    return found


def _wanted(box, anchor, width, height):
    x, y, w, h = np.multiply(box, [width, height] * 2)
    return x % 1, y % 1, math.log(w / anchor[0]), math.log(h / anchor[1])


def _likeness(box, anchor, width, height):
    return overlap((0, 0, box[2] * width, box[3] * height), (0, 0, *anchor))


def region_objective(objects, anchors, fork, *, rescore=True, thresh=0.3, scales=(5, 2, 0.5, 1.5)):
    """`objects` has each image's rows. The scales are for object, class, no object and box."""
    object_scale, class_scale, empty_scale, box_scale = scales

    def square(error):
        is_bounded = fork == "intel" and abs(error) > 1
        return abs(error) - 0.5 if is_bounded else error**2 / 2

    def box_error(t, wanted):
        made = sigmoid(t[0]), sigmoid(t[1]), t[2], t[3]
        return sum(square(a - b) for a, b in zip(made, wanted, strict=True))

    def objective(bottoms, first):
        total, (height, width) = 0, bottoms[0].shape[2:]
        for head, start, rows in zip(bottoms[0], first[0], objects, strict=True):
            now, then, terms = _predictions(head, anchors), _predictions(start, anchors), {}
            for place, (t, _) in now.items():
                is_near = any(overlap(then[place][1], row[1:]) > thresh for row in rows)
                terms[place] = 0 if is_near else empty_scale * sigmoid(t[4]) ** 2 / 2
                if fork == "yolov2":
                    terms[place] += 0.01 * box_error(t, (0.5, 0.5, 0, 0))
            for label, *box in rows:
                n = np.argmax([_likeness(box, anchor, width, height) for anchor in anchors])
                place = n, int(box[1] * height), int(box[0] * width)
                t, belief, scale = now[place][0], 1, box_scale
                if fork == "mobilenet":
                    belief = overlap(then[place][1], box) if rescore else 1
                    scale *= 1 if rescore else 2 - box[2] * box[3]
                terms[place] = scale * box_error(t, _wanted(box, anchors[n], width, height))
                power = 4 if fork == "intel" else 2
                terms[place] += object_scale * (belief - sigmoid(t[4])) ** power / 2
                terms[place] += class_scale * (math.log(np.exp(t[5:]).sum()) - t[5 + int(label)])
            total += sum(terms.values())
        return total / len(objects)

    return objective


def yolov3_objective(objects, anchors, mask, *, thresh=0.3, box_scale=1.5, class_scale=2):
    """With `anchors` in cells, and the fork's default smoothing and iou_thresh."""

    def objective(bottoms, first):
        total, (height, width) = 0, bottoms[0].shape[2:]
        own = [anchors[number] for number in mask]
        for head, start, rows in zip(bottoms[0], first[0], objects, strict=True):
            now, then, owners = _predictions(head, own), _predictions(start, own), {}
            for label, *box in rows:
                likeness = [_likeness(box, anchor, width, height) for anchor in anchors]
                for slot, number in enumerate(mask):
                    if likeness[number] == max(likeness) or likeness[number] > 0.5:
                        place = slot, int(box[1] * height), int(box[0] * width)
                        owners.setdefault(place, []).append((label, box))
            for place, (t, _) in now.items():
                if place not in owners:
                    is_near = any(overlap(then[place][1], row[1:]) > thresh for row in rows)
                    total += 0 if is_near else cross_entropy(t[4], 0)
                    continue
                labels, box = [label for label, _ in owners[place]], owners[place][-1][1]
                x, y, w, h = _wanted(box, own[place[0]], width, height)
                error = cross_entropy(t[0], x) + cross_entropy(t[1], y)
                error += ((t[2] - w) ** 2 + (t[3] - h) ** 2) / 2
                total += error * box_scale * (2 - box[2] * box[3]) + cross_entropy(t[4], 1)
                for label, score in enumerate(t[5:]):
                    total += class_scale * cross_entropy(score, 0.95 if label in labels else 0.05)
        return total / len(objects)

    return objective


def ctc_objective(blank):
    """The summed loss, by trying every path."""

    def objective(bottoms, first):
        scores, labels = bottoms
        chances = np.exp(scores) / np.exp(scores).sum(2, keepdims=True)
        total = 0
        for sample, row in enumerate(labels):
            wanted = [label for label in row if label != blank]
            total -= math.log(
                sum(
                    chances[range(len(path)), sample, path].prod()
                    for path in itertools.product(range(scores.shape[2]), repeat=len(scores))
                    if [label for label, _ in itertools.groupby(path) if label != blank] == wanted
                )
            )
        return total

    return objective
