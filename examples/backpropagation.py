"""Work one pass of back-propagation by hand in NumPy, beside the net's own numbers."""

import tempfile
from pathlib import Path

import numpy as np

import caffe
from caffe import layers as L

caffe.init_log(2, stderr=True)  # Errors only.
spec = caffe.NetSpec()
spec.data, spec.label = L.Input(shape=[{"dim": [1, 2]}, {"dim": [1]}], ntop=2)
spec.fc7 = L.InnerProduct(spec.data, num_output=3)
spec.relu7 = L.ReLU(spec.fc7, in_place=True)
spec.fc8 = L.InnerProduct(spec.relu7, num_output=2)
spec.loss = L.SoftmaxWithLoss(spec.fc8, spec.label)
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "net.prototxt")
    path.write_text(str(spec.to_proto()))
    net = caffe.Net(path, caffe.TRAIN)

x, label = np.array([0.1, 0.2]), 1
w7, b7 = np.array([[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]]), np.array([0.01, 0.02, 0.03])
w8, b8 = np.array([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]]), np.array([0.01, 0.02])

# `data` and `diff` are views: writing into them changes the net.
net.blobs["data"].data[0], net.blobs["label"].data[0] = x, label
net.params["fc7"][0].data[...], net.params["fc7"][1].data[...] = w7, b7
net.params["fc8"][0].data[...], net.params["fc8"][1].data[...] = w8, b8
net.forward()
net.backward()

hidden = np.maximum(w7 @ x + b7, 0)
scores = w8 @ hidden + b8
probabilities = np.exp(scores) / np.exp(scores).sum()
loss = -np.log(probabilities[label])

d_scores = probabilities - np.eye(2)[label]
d_hidden = (w8.T @ d_scores) * (hidden > 0)  # ReLU works in place, so fc7's diff is before it.

for name, by_hand, computed in [
    ("fc7 data", hidden, net.blobs["fc7"].data[0]),
    ("fc8 data", scores, net.blobs["fc8"].data[0]),
    ("loss", loss, net.blobs["loss"].data),
    ("fc8 diff", d_scores, net.blobs["fc8"].diff[0]),
    ("fc8 weights' diff", np.outer(d_scores, hidden), net.params["fc8"][0].diff),
    ("fc7 diff", d_hidden, net.blobs["fc7"].diff[0]),
    ("fc7 weights' diff", np.outer(d_hidden, x), net.params["fc7"][0].diff),
]:
    print(name)
    for source, values in (("by hand", by_hand), ("the net", computed)):
        print(f"  {source}:", *(f"{value:.4f}" for value in np.ravel(values)))
