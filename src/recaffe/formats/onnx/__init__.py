"""ONNX, read as a Caffe net of the same arithmetic.

load the file -> walk the nodes, folding constants and writing layers -> name the layers
"""
