#!/bin/sh
# Usage, from this folder: sh run.sh DATA
# DATA holds the four gzipped IDX files of MNIST or Fashion-MNIST.
set -eu
data=${1:?give the folder of IDX files}

convert_mnist_data --overwrite "$data/train-images-idx3-ubyte.gz" "$data/train-labels-idx1-ubyte.gz" train_lmdb
convert_mnist_data --overwrite "$data/t10k-images-idx3-ubyte.gz" "$data/t10k-labels-idx1-ubyte.gz" test_lmdb
caffe train -solver solver.prototxt
caffe test -model train_val.prototxt -weights lenet_iter_2000.caffemodel -iterations 100
recaffe deploy train_val.prototxt deploy.prototxt
