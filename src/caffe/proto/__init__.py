"""Caffe's protobuf messages, in `caffe.proto.caffe_pb2`."""
