"""Trained detectors from the corpus, as fixtures."""

from types import SimpleNamespace

import pytest

from benchmarks.detection_models import NANO


@pytest.fixture(scope="session")
def nano(corpus):
    """MobileNetV2-YOLOv3-Nano, trained on Pascal VOC, in both forms, and two photographs."""
    root = corpus / "dog-qiuqiu+MobileNet-Yolo"
    sample = root / "darknet2caffe/sample/MobileNetV2-YOLOv3-Nano-voc"
    return SimpleNamespace(
        darknet=NANO.files(corpus),
        caffe=(sample.with_suffix(".prototxt"), sample.with_suffix(".caffemodel")),
        anchors=[26, 48, 67, 84, 72, 175, 189, 126, 137, 236, 265, 259],
        names=root / "data/voc.names",
        dog=root / "data/dog.jpg",
        eagle=root / "data/eagle.jpg",
        cfgs=root / "cfg",
    )
