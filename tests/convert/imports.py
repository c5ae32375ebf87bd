"""Running what importing makes of an ONNX model: here, and in real Caffe."""

from recaffe.convert.check import on_reference
from recaffe.convert.writing import write_draft


def outputs_here(draft, inputs):
    """`inputs` are arrays by name, and the outputs come in the graph's order."""
    feeds = {value: inputs[value.name] for value in draft.inputs}
    results = on_reference(draft, feeds, "the model")(draft.outputs)
    return [results[value] for value in draft.outputs]


def outputs_in_caffe(oracle, draft, inputs, folder):
    paths = str(folder / "net.prototxt"), str(folder / "net.caffemodel")
    write_draft(draft, paths, {})
    results = oracle.call(in_caffe, *paths, inputs)
    names = draft.blob_names()
    assert results.keys() == {names[value] for value in draft.outputs}
    return [results[names[value]] for value in draft.outputs]


def in_caffe(definition, weights, inputs):
    net = caffe.Net(definition, caffe.TEST, weights=weights)  # noqa: F821
    for name in net.inputs:
        net.blobs[name].reshape(*inputs[name].shape)
        net.blobs[name].data[...] = inputs[name]
    return {name: array.copy() for name, array in net.forward().items()}
