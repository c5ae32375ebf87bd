"""Running an exported model in the two runtimes, and the net that it came from."""

import os
import sys

import numpy as np
import onnx

from tests.support.numbers import assert_close

# Either runtime would otherwise report its use over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def onnx_runtime(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda inputs: session.run(None, inputs)


def open_vino(model):
    import openvino

    core = openvino.Core()
    # On some processors it would otherwise choose bfloat16.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)
    return lambda inputs: compiled(inputs).to_tuple()


RUNTIMES = (onnx_runtime, open_vino)


def forward(net, inputs):
    for name, values in inputs.items():
        net.blobs[name].reshape(*values.shape)
        net.blobs[name].data[...] = values
    for wired in net.layers:
        for state in wired.states.values():
            state.clear()
    net.forward()
    return {name: net.blobs[name].data.copy() for name in net.outputs}


def free_axes(value):
    return [axis for axis, size in enumerate(value.type.tensor_type.shape.dim) if size.dim_param]


def resized(model, inputs, batch):
    """The inputs with their rows repeated or cut along each free axis."""
    inputs = dict(inputs)
    for value in model.graph.input:
        for axis in free_axes(value):
            rows = np.arange(batch)[::-1]
            inputs[value.name] = np.take(inputs[value.name], rows, axis, mode="wrap")
    return inputs


def assert_same_outputs(net, model, batches, runtimes=RUNTIMES, tolerance=1e-4):
    onnx.checker.check_model(model, full_check=True)
    expected = [forward(net, inputs) for inputs in batches]
    for runtime in runtimes:
        run = runtime(model)
        for inputs, outputs in zip(batches, expected, strict=True):
            for value, actual in zip(model.graph.output, run(inputs), strict=True):
                wanted = outputs.get(value.name, outputs.get(value.name.removesuffix("_out")))
                assert_close(actual, wanted, tolerance, f"{value.name} in {runtime.__name__}")
