"""The parts of `caffe.model_libs`."""
