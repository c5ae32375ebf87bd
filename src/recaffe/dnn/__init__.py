"""OpenCV 4's `cv2.dnn` for Caffe and Darknet models, whose readers OpenCV 5 has removed.

from recaffe import dnn       # in place of: from cv2 import dnn
"""

from recaffe.dnn.blobs import blobFromImage, blobFromImages
from recaffe.dnn.models import ClassificationModel, DetectionModel, Model
from recaffe.dnn.net import (
    DNN_BACKEND_CUDA,
    DNN_BACKEND_DEFAULT,
    DNN_BACKEND_INFERENCE_ENGINE,
    DNN_BACKEND_OPENCV,
    DNN_TARGET_CPU,
    DNN_TARGET_CUDA,
    DNN_TARGET_CUDA_FP16,
    DNN_TARGET_OPENCL,
    DNN_TARGET_OPENCL_FP16,
    Net,
)
from recaffe.dnn.readers import readNet, readNetFromCaffe, readNetFromDarknet
from recaffe.dnn.suppression import NMSBoxes

__all__ = [
    "DNN_BACKEND_CUDA",
    "DNN_BACKEND_DEFAULT",
    "DNN_BACKEND_INFERENCE_ENGINE",
    "DNN_BACKEND_OPENCV",
    "DNN_TARGET_CPU",
    "DNN_TARGET_CUDA",
    "DNN_TARGET_CUDA_FP16",
    "DNN_TARGET_OPENCL",
    "DNN_TARGET_OPENCL_FP16",
    "ClassificationModel",
    "DetectionModel",
    "Model",
    "NMSBoxes",
    "Net",
    "blobFromImage",
    "blobFromImages",
    "readNet",
    "readNetFromCaffe",
    "readNetFromDarknet",
]
