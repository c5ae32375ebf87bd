"""Small nets for the tests of pycaffe, written a layer a line."""

import numpy as np

import caffe
from tests.support.layers import input_text, layer_text

_FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.1 }'


def layer(kind, name, bottoms, tops=None, settings=""):
    """`bottoms` and `tops` are names with spaces between. By default the top is `name`."""
    return layer_text(
        kind, bottoms.split(), (name if tops is None else tops).split(), settings, name
    )


def given(name, *shape):
    return input_text({name: shape})


def conv(name, bottom, outputs=4, kernel=3, settings=""):
    sizes = f"num_output: {outputs} kernel_size: {kernel} pad: {kernel // 2}"
    settings += f" convolution_param {{ {sizes} {_FILLERS} }}"
    return layer("Convolution", name, bottom, None, settings)


def fc(name, bottom, outputs=3, settings=""):
    settings += f" inner_product_param {{ num_output: {outputs} {_FILLERS} }}"
    return layer("InnerProduct", name, bottom, None, settings)


def pool(name, bottom, settings="pool: MAX kernel_size: 2 stride: 2"):
    return layer("Pooling", name, bottom, None, f"pooling_param {{ {settings} }}")


def in_place(kind, name, blob, settings=""):
    return layer(kind, name, blob, blob, settings)


def write(folder, *parts, name="net.prototxt"):
    path = folder / name
    path.write_text("".join(parts))
    return path


def build(folder, *parts, phase=caffe.TEST, **keywords):
    """The same text always gets the same weights."""
    caffe.set_random_seed(1)
    return caffe.Net(write(folder, *parts), phase, **keywords)


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
