"""OpenVINO and ONNX Runtime on an ONNX file, with their usage reports switched off."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from benchmarks.worker import Step


def _threads() -> int:
    """Neither reads the variable that `--threads` sets. To both, 0 means their own choice."""
    return int(os.environ.get("OMP_NUM_THREADS", 0))


def openvino(model: str, data: str, precision: str = "f32") -> Step:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino as ov

    images = np.load(data)
    core = ov.Core()
    graph = core.read_model(model)
    graph.reshape(list(images.shape))
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,  # Left alone, it picks bf16 wherever it can.
        "INFERENCE_NUM_THREADS": _threads(),
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    source = request.get_input_tensor().data

    def step() -> Any:
        source[...] = images
        return request.infer(share_outputs=True)[0].copy()

    return step


def onnxruntime(model: str, data: str) -> Step:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    ort.disable_telemetry_events()
    images = np.load(data)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = _threads()
    options.add_free_dimension_override_by_name("batch", len(images))
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    source = np.empty_like(images)

    def step() -> Any:
        source[...] = images
        return session.run(None, {"data": source})[0]

    return step
