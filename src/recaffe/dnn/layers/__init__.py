"""The layers that OpenCV has and Caffe lacks, or that it computes in another way."""
