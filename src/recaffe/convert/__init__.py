"""Taking a trained net elsewhere: as ONNX, or as a plainer Caffe model."""
