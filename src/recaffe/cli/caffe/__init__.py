"""BVLC Caffe's actions and tools, one module each."""
