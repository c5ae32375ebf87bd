"""Teach a trained classifier your own classes, from a folder of photos for each.

The last layer is renamed, so that it starts afresh. The others keep their weights and learn slowly.
"""

import argparse
from pathlib import Path

import project
from google.protobuf import text_format

import caffe
from caffe.proto import caffe_pb2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("deploy", type=Path, help="the trained net's deploy definition")
parser.add_argument("weights", type=Path, help="its caffemodel")
parser.add_argument("photos", type=Path, help="the folder that holds the classes' folders")
parser.add_argument("out", type=Path, help="where the lists, definitions and weights go")
parser.add_argument("--mean", type=float, nargs="+", default=[], help="as trained: 104 117 123")
parser.add_argument("--scale", type=float, default=1, help="as trained, applied after the mean")
parser.add_argument("--iterations", type=int, default=300)
flags = parser.parse_args()

caffe.init_log(1, stderr=True)  # Warnings only.
classes, tests = project.write_lists(flags.photos, flags.out)
trained = caffe.Net(flags.deploy, caffe.TEST, weights=flags.weights)
(image,) = trained.inputs

net = project.data_layers(
    flags.out, image, trained.blobs[image].shape[1:], mean_value=flags.mean, scale=flags.scale
)
deploy = text_format.Parse(flags.deploy.read_text(encoding="utf-8"), caffe_pb2.NetParameter())
if not deploy.layer:
    raise SystemExit(f"{flags.deploy} is in an old form. Run upgrade_net_proto_text on it.")
net.layer.extend(layer for layer in deploy.layer if layer.type != "Input")
if net.layer[-1].type == "Softmax":
    del net.layer[-1]

*earlier, last = (layer for layer in net.layer if layer.name in trained.params)
for layer in earlier:
    rate = 0 if layer.type == "BatchNorm" else 0.1
    del layer.param[:]
    layer.param.extend(caffe_pb2.ParamSpec(lr_mult=rate) for _ in trained.params[layer.name])
last.name += "_new"
del last.param[:]
settings = last.inner_product_param if last.type == "InnerProduct" else last.convolution_param
settings.num_output = classes
settings.weight_filler.CopyFrom(caffe_pb2.FillerParameter(type="gaussian", std=0.01))

project.train(net, net.layer[-1].top[0], flags.out, tests, flags.iterations, weights=flags.weights)
