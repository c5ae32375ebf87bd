"""OpenVINO and ONNX Runtime on an ONNX file, with their usage reports switched off."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.engines.callers import CALLS_A_CALLER, from_callers

if TYPE_CHECKING:
    from benchmarks.worker import Step


def _threads() -> int:
    """Neither reads the variable that `--threads` sets. To both, 0 means their own choice."""
    return int(os.environ.get("OMP_NUM_THREADS", 0))


def _import_openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    os.environ["NNCF_CI"] = "1"
    return importlib.import_module("openvino")


def quantize(model: str, samples: str, output: str) -> None:
    """Write the model in int8, by OpenVINO's own quantiser at its defaults."""
    ov = _import_openvino()
    import nncf

    graph, images = ov.Core().read_model(model), np.load(samples)
    graph.reshape([1, *images.shape[1:]])
    dataset = nncf.Dataset([image[None] for image in images])
    ov.save_model(nncf.quantize(graph, dataset, subset_size=len(images)), output, False)


def openvino(model: str, data: str, precision: str = "f32", callers: int = 0) -> Step:
    """With `callers`, in its throughput mode, with as many requests as it asks for."""
    ov, images = _import_openvino(), np.load(data)
    core = ov.Core()
    graph = core.read_model(model)
    graph.reshape(list(images.shape))
    settings = {
        "PERFORMANCE_HINT": "THROUGHPUT" if callers else "LATENCY",
        "INFERENCE_NUM_THREADS": _threads(),
    }
    # Left alone, it picks bf16 wherever it can. Around int8, so does recaffe.
    if precision != "int8":
        settings["INFERENCE_PRECISION_HINT"] = precision
    elif "ONEDNN_MAX_CPU_ISA" in os.environ:
        # It would pick bf16 even where this forbids it, and then fail.
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    compiled = core.compile_model(graph, "CPU", settings)
    if callers:
        return _queued(ov.AsyncInferQueue(compiled), images, callers * CALLS_A_CALLER)
    request = compiled.create_infer_request()
    source = request.get_input_tensor().data

    def step() -> Any:
        source[...] = images
        return [x.copy() for x in request.infer(share_outputs=True).values()][-1]

    return step


def _queued(queue: Any, images: Any, calls: int) -> Step:
    latest: list[Any] = []

    def fetch(request: Any, _: object) -> None:
        latest[:] = [tensor.data.copy() for tensor in request.output_tensors]

    def step() -> Any:
        for _ in range(calls):
            queue.start_async(images, share_inputs=True)
        queue.wait_all()
        return latest[-1]

    queue.set_callback(fetch)
    return step


def onnxruntime(model: str, data: str, callers: int = 0) -> Step:
    """With `callers`, each computes on its own thread."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    ort.disable_telemetry_events()
    images = np.load(data)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = 1 if callers else _threads()
    options.add_free_dimension_override_by_name("batch", len(images))
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    if callers:
        return from_callers(lambda: session.run(None, {"data": images})[-1], callers)
    source = np.empty_like(images)

    def step() -> Any:
        source[...] = images
        return session.run(None, {"data": source})[-1]

    return step


if __name__ == "__main__":
    quantize(*sys.argv[1:])
