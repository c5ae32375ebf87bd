"""Small ONNX models, from ONNX's own text format."""

import numpy as np
import onnx


def graph(nodes, shape=("N", 4, 6, 7), opset=18, outputs="y", **constants):
    """A model of the input x. A constant is its values, or a tuple: the shape of random ones."""
    sizes = ", ".join(map(str, shape))
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "vendor" : 1]>'
        f"net (float[{sizes}] x) => ({results}) {{ {nodes.replace(';', ' ')} }}"
    )
    random = np.random.default_rng(0)
    for name, given in constants.items():
        array = random.standard_normal(given) if isinstance(given, tuple) else np.asarray(given)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32) * 3
