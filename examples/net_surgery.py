"""Turn a classifier's InnerProduct layers into convolutions, so that it scans larger images.

The weights are the same numbers in another shape. Each position of the new output is what the
classifier says of one window.
"""

import argparse
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import caffe
from caffe.proto import caffe_pb2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("deploy", type=Path, help="the classifier's deploy definition")
parser.add_argument("weights", type=Path, help="its caffemodel")
parser.add_argument("out", help="the new pair's name, without an extension")
flags = parser.parse_args()

caffe.init_log(1, stderr=True)  # Warnings only.
old = caffe.Net(flags.deploy, caffe.TEST, weights=flags.weights)
definition = text_format.Parse(flags.deploy.read_text(encoding="utf-8"), caffe_pb2.NetParameter())
for layer in definition.layer:
    if layer.type == "InnerProduct":
        bottom, product = old.blobs[layer.bottom[0]], layer.inner_product_param
        layer.type = "Convolution"
        layer.convolution_param.num_output = product.num_output
        layer.convolution_param.bias_term = product.bias_term
        layer.convolution_param.kernel_size.extend([bottom.height, bottom.width])
        layer.ClearField("inner_product_param")
Path(f"{flags.out}.prototxt").write_text(str(definition), encoding="utf-8")

new = caffe.Net(f"{flags.out}.prototxt", caffe.TEST)
for name, blobs in new.params.items():
    for target, source in zip(blobs, old.params[name], strict=True):
        target.data[...] = source.data.reshape(target.shape)
new.save(f"{flags.out}.caffemodel")

(image,), (output,) = old.inputs, old.outputs
shape = old.blobs[image].shape
x = np.random.default_rng(0).random(shape, np.float32)
before, after = (net.forward(**{image: x})[output].ravel() for net in (old, new))
print(f"largest difference at the old size: {np.abs(before - after).max():.1e}")

new.blobs[image].reshape(1, shape[1], 2 * shape[2], 2 * shape[3])
print(f"an input of {new.blobs[image].shape} gives {new.forward()[output].shape}")
