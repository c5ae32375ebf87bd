"""OpenCV 4's `cv2.dnn` for Caffe and Darknet models, whose readers OpenCV 5 has removed.

    from recaffe import dnn
    dnn.install()  # cv2.dnn and cv2.dnn_* are now these

A name that this module lacks is looked up in OpenCV's own `dnn`.
"""

from typing import Any

from recaffe.dnn.blobs import (
    Image2BlobParams,
    blobFromImage,
    blobFromImages,
    blobFromImagesWithParams,
    blobFromImageWithParams,
    imagesFromBlob,
)
from recaffe.dnn.constants import (
    DNN_BACKEND_CANN,
    DNN_BACKEND_CUDA,
    DNN_BACKEND_DEFAULT,
    DNN_BACKEND_HALIDE,
    DNN_BACKEND_INFERENCE_ENGINE,
    DNN_BACKEND_OPENCV,
    DNN_BACKEND_TIMVX,
    DNN_BACKEND_VKCOM,
    DNN_BACKEND_WEBNN,
    DNN_LAYOUT_NCDHW,
    DNN_LAYOUT_NCHW,
    DNN_LAYOUT_ND,
    DNN_LAYOUT_NDHWC,
    DNN_LAYOUT_NHWC,
    DNN_LAYOUT_PLANAR,
    DNN_LAYOUT_UNKNOWN,
    DNN_PMODE_CROP_CENTER,
    DNN_PMODE_LETTERBOX,
    DNN_PMODE_NULL,
    DNN_TARGET_CPU,
    DNN_TARGET_CPU_FP16,
    DNN_TARGET_CUDA,
    DNN_TARGET_CUDA_FP16,
    DNN_TARGET_FPGA,
    DNN_TARGET_HDDL,
    DNN_TARGET_MYRIAD,
    DNN_TARGET_NPU,
    DNN_TARGET_OPENCL,
    DNN_TARGET_OPENCL_FP16,
    DNN_TARGET_VULKAN,
    SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN,
    SOFT_NMSMETHOD_SOFTNMS_LINEAR,
    SoftNMSMethod_SOFTNMS_GAUSSIAN,
    SoftNMSMethod_SOFTNMS_LINEAR,
)
from recaffe.dnn.layers.registered import registerLayer, unregisterLayer
from recaffe.dnn.models import (
    ClassificationModel,
    DetectionModel,
    KeypointsModel,
    Model,
    SegmentationModel,
)
from recaffe.dnn.net import Net
from recaffe.dnn.opencv import install, native
from recaffe.dnn.readers import (
    readNet,
    readNetFromCaffe,
    readNetFromDarknet,
    readNetFromONNX,
    shrinkCaffeModel,
)
from recaffe.dnn.suppression import NMSBoxes, NMSBoxesBatched, NMSBoxesRotated, softNMSBoxes
from recaffe.dnn.targets import getAvailableTargets
from recaffe.dnn.text import TextDetectionModel_DB, TextDetectionModel_EAST, TextRecognitionModel

__all__ = [
    "DNN_BACKEND_CANN",
    "DNN_BACKEND_CUDA",
    "DNN_BACKEND_DEFAULT",
    "DNN_BACKEND_HALIDE",
    "DNN_BACKEND_INFERENCE_ENGINE",
    "DNN_BACKEND_OPENCV",
    "DNN_BACKEND_TIMVX",
    "DNN_BACKEND_VKCOM",
    "DNN_BACKEND_WEBNN",
    "DNN_LAYOUT_NCDHW",
    "DNN_LAYOUT_NCHW",
    "DNN_LAYOUT_ND",
    "DNN_LAYOUT_NDHWC",
    "DNN_LAYOUT_NHWC",
    "DNN_LAYOUT_PLANAR",
    "DNN_LAYOUT_UNKNOWN",
    "DNN_PMODE_CROP_CENTER",
    "DNN_PMODE_LETTERBOX",
    "DNN_PMODE_NULL",
    "DNN_TARGET_CPU",
    "DNN_TARGET_CPU_FP16",
    "DNN_TARGET_CUDA",
    "DNN_TARGET_CUDA_FP16",
    "DNN_TARGET_FPGA",
    "DNN_TARGET_HDDL",
    "DNN_TARGET_MYRIAD",
    "DNN_TARGET_NPU",
    "DNN_TARGET_OPENCL",
    "DNN_TARGET_OPENCL_FP16",
    "DNN_TARGET_VULKAN",
    "SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN",
    "SOFT_NMSMETHOD_SOFTNMS_LINEAR",
    "ClassificationModel",
    "DetectionModel",
    "Image2BlobParams",
    "KeypointsModel",
    "Model",
    "NMSBoxes",
    "NMSBoxesBatched",
    "NMSBoxesRotated",
    "Net",
    "SegmentationModel",
    "SoftNMSMethod_SOFTNMS_GAUSSIAN",
    "SoftNMSMethod_SOFTNMS_LINEAR",
    "TextDetectionModel_DB",
    "TextDetectionModel_EAST",
    "TextRecognitionModel",
    "blobFromImage",
    "blobFromImageWithParams",
    "blobFromImages",
    "blobFromImagesWithParams",
    "getAvailableTargets",
    "imagesFromBlob",
    "install",
    "readNet",
    "readNetFromCaffe",
    "readNetFromDarknet",
    "readNetFromONNX",
    "registerLayer",
    "shrinkCaffeModel",
    "softNMSBoxes",
    "unregisterLayer",
]


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and hasattr(theirs := native(), name):
        return getattr(theirs, name)
    raise AttributeError(f"recaffe.dnn has no {name!r}, and no installed OpenCV has it")
