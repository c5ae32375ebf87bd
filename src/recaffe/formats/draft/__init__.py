"""A Caffe model while it is being written, and the arithmetic that Caffe's layers can spell.

Importing ONNX and rewriting for BVLC Caffe both build their layers with these.
"""
