"""Running an ONNX model, to have something to check a conversion against."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from recaffe.errors import DefinitionError
from recaffe.formats.draft.model import Array
from recaffe.formats.onnx.walk import needed_nodes


def run_onnx(
    model: onnx.ModelProto, feeds: Mapping[str, Array], names: Sequence[str], origin: str
) -> dict[str, Array]:
    """Compute the named tensors of a graph.

    ONNX's own, slow evaluator runs what ONNX Runtime cannot.
    """
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    feeds = {
        n: np.asarray(x, onnx.helper.tensor_dtype_to_np_dtype(types[n])) for n, x in feeds.items()
    }
    used: set[str] = set()
    # The sizes that the file declares may not be these, and nodes after `names` may be unknown.
    graph = onnx.helper.make_graph(
        needed_nodes(model.graph, names, used),
        "checked",
        [
            onnx.helper.make_tensor_value_info(name, types[name], x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in names],
        [tensor for tensor in model.graph.initializer if tensor.name in used],
    )
    part = onnx.helper.make_model(graph, opset_imports=model.opset_import)
    part.ir_version = max(model.ir_version, 4)  # From then on, weights need not be inputs.
    failures = []
    for run in (_in_onnx_runtime, _in_evaluator):
        try:
            return dict(zip(names, map(np.asarray, run(part, feeds)), strict=True))
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            failures.append(error)
    raise DefinitionError(
        f"{origin}: the conversion cannot be checked, because the ONNX model does not run: "
        f"{failures[0]}\n--nocheck writes it all the same."
    )


def _in_onnx_runtime(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers).run(
        None, feeds
    )


def _in_evaluator(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> Any:
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, dict(feeds))
