"""Object detection with SSD and YOLO models, and YOLOv3's post-processing on its own."""

from recaffe.detection.activation import dequantize_sigmoid
from recaffe.detection.detector import Detector
from recaffe.detection.drawing import draw
from recaffe.detection.frames import Frame
from recaffe.detection.results import Detections
from recaffe.detection.yolo import decode_yolo

__all__ = ["Detections", "Detector", "Frame", "decode_yolo", "dequantize_sigmoid", "draw"]
