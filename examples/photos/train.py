"""Train a small classifier from scratch on your own photos, sorted into a folder for each class."""

import argparse
from pathlib import Path

import project

import caffe
from caffe import layers as L
from caffe import params as P

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="the folder that holds the classes' folders")
parser.add_argument("out", type=Path, help="where the lists, definitions and weights go")
parser.add_argument("--size", type=int, default=64, help="the side that photos are resized to")
parser.add_argument("--iterations", type=int, default=1000)
flags = parser.parse_args()

caffe.init_log(1, stderr=True)  # Warnings only.
classes, tests = project.write_lists(flags.photos, flags.out)

spec = caffe.NetSpec()
spec.data = top = L.Input()
for stage, channels in enumerate((16, 32, 64), 1):
    spec[f"conv{stage}"] = top = L.Convolution(
        top, num_output=channels, kernel_size=3, pad=1, weight_filler={"type": "msra"}
    )
    spec[f"relu{stage}"] = top = L.ReLU(top, in_place=True)
    spec[f"pool{stage}"] = top = L.Pooling(top, pool=P.Pooling.MAX, kernel_size=2, stride=2)
spec.drop = L.Dropout(top, in_place=True)
spec.scores = L.InnerProduct(spec.drop, num_output=classes, weight_filler={"type": "xavier"})

shape = 3, flags.size, flags.size
net = project.data_layers(flags.out, "data", shape, mean_value=128, scale=1 / 128)
net.layer.extend(spec.to_proto().layer[1:])  # All but the Input.
project.train(net, "scores", flags.out, tests, flags.iterations)
