"""OpenCV 4, as the reference for forks that real Caffe lacks."""

import cv2
import numpy as np

from tests.support.layers import input_text, layer_text


def run_in_opencv(type, settings, bottoms):
    """The first top of a layer without weights."""
    names = [f"x{index}" for index in range(len(bottoms))]
    text = input_text({name: np.shape(x) for name, x in zip(names, bottoms, strict=True)})
    text += layer_text(type, names, ["y", "scores"] if type == "Proposal" else ["y"], settings)
    net = cv2.dnn.readNetFromCaffe(np.frombuffer(text.encode(), np.uint8))
    for name, x in zip(names, bottoms, strict=True):
        net.setInput(np.ascontiguousarray(x, np.float32), name)
    return net.forward("layer")


def detections(blob):
    """The real rows, in one order. OpenCV pads its result with rows of zeros."""
    rows = blob.reshape(-1, 7)
    rows = rows[rows[:, 2] > 0]
    return rows[np.lexsort((-rows[:, 2], rows[:, 1], rows[:, 0]))]
