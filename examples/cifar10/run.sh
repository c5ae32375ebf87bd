#!/bin/sh
# Usage, from this folder: sh run.sh DATA
# DATA is cifar-10-batches-bin, the binary version of CIFAR-10 (Krizhevsky, 2009).
set -eu
data=${1:?give the folder cifar-10-batches-bin}

convert_cifar_data --overwrite "$data" . lmdb
compute_image_mean cifar10_train_lmdb mean.binaryproto
caffe train -solver solver.prototxt
