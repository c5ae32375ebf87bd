"""Matrix products through cuBLASLt. Names are those of cublasLt.h.

cuBLAS thinks in columns, so it is given the transposed problem: out' = b' a'.
"""

from __future__ import annotations

import ctypes
import functools
from enum import IntEnum
from typing import Any, NamedTuple

from recaffe.backends.cuda.launch import Addresses, Call, Unsupported, alignment, without_place
from recaffe.backends.cuda.libraries import CallFailed, Library, find
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View

SIGNATURES = {
    "Create": "p",
    "Matmul": "ppppppppppppppqp",
    "MatmulAlgoGetHeuristic": "pppppppipp",
    "MatmulDescCreate": "pii",
    "MatmulDescSetAttribute": "pipq",
    "MatmulDescDestroy": "p",
    "MatmulPreferenceCreate": "p",
    "MatmulPreferenceSetAttribute": "pipq",
    "MatmulPreferenceDestroy": "p",
    "MatrixLayoutCreate": "piqqq",
    "MatrixLayoutSetAttribute": "pipq",
    "MatrixLayoutDestroy": "p",
}


class Value(IntEnum):
    CUDA_R_32F = 0
    CUDA_R_16F = 2
    CUDA_R_16BF = 14
    CUBLAS_COMPUTE_32F = 68
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77
    CUBLASLT_EPILOGUE_DEFAULT = 1
    CUBLASLT_EPILOGUE_RELU = 2
    CUBLASLT_EPILOGUE_BIAS = 4
    CUBLASLT_MATMUL_DESC_TRANSA = 3
    CUBLASLT_MATMUL_DESC_TRANSB = 4
    CUBLASLT_MATMUL_DESC_EPILOGUE = 7
    CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8
    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2


_TYPES = {"float32": Value.CUDA_R_32F, "float16": Value.CUDA_R_16F, "bfloat16": Value.CUDA_R_16BF}
_MOST_WORKSPACE = 32 << 20
_MOST_ALGORITHMS = 8


class _Algorithm(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t, which begins with the algorithm itself."""

    _fields_ = (
        ("algo", ctypes.c_uint64 * 8),
        ("workspaceSize", ctypes.c_size_t),
        ("state", ctypes.c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )


class FusedMatmul(NamedTuple):
    """A task for cuBLAS: output = relu(a b + residual + bias). The last three are optional.

    The matrices are (batch, rows, columns). `output` and `residual` have contiguous rows, and the
    others contiguous rows or columns.
    """

    a: View
    b: View
    output: View
    residual: View | None = None
    bias: View | None = None
    relu: bool = False


@functools.cache
def library() -> Library:
    return Library(find("cublasLt"), "cublasLt", SIGNATURES, "GetStatusString")


def version() -> int:
    return int(library().raw.cublasLtGetVersion())


def leading_stride(view: View) -> tuple[int, bool] | None:
    """The stride between contiguous lines, and whether those are columns. None if neither is."""
    (rows, columns), (down, across) = view.shape[-2:], view.strides[-2:]
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return max(down, columns) if rows > 1 else columns, False
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return max(across, rows) if columns > 1 else rows, True
    return None


class _Object:
    pointer = 0

    def __init__(self, kind: str, *arguments: int) -> None:
        self._library, self._kind = library(), kind
        self.pointer = self._library.create(f"{kind}Create", *arguments)

    def __del__(self) -> None:
        if self.pointer:
            self._library.call(f"{self._kind}Destroy", self.pointer)

    def set(self, attribute: int, value: int, type: Any = ctypes.c_int32) -> None:
        contents = ctypes.byref(type(value)), ctypes.sizeof(type)
        self._library.call(f"{self._kind}SetAttribute", self.pointer, attribute, *contents)


def _layout(view: View) -> tuple[_Object, bool]:
    if (lines := leading_stride(view)) is None:
        raise Unsupported
    (stride, transposed), (batch, *size) = lines, view.shape
    layout = _Object("MatrixLayout", _TYPES[view.dtype], *size[:: 1 if transposed else -1], stride)
    if batch > 1:
        layout.set(Value.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch)
        offset = Value.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET
        layout.set(offset, view.strides[0], ctypes.c_int64)
    return layout, transposed


def _line_alignment(view: View) -> int:
    """That of every line's first element."""
    stride, _ = leading_stride(view) or (1, False)
    between = view.strides[0] * (view.shape[0] > 1)
    return alignment(view._replace(offset=view.offset | stride | between))


class _Plan:
    def __init__(self, handle: int, problem: FusedMatmul, tensor_cores: bool) -> None:
        views = problem.b, problem.a, problem.residual or problem.output, problem.output
        self.layouts, transposed = zip(*map(_layout, views), strict=True)
        if any(transposed[2:]):
            raise Unsupported
        rounds = tensor_cores and problem.a.dtype == "float32"
        compute = Value.CUBLAS_COMPUTE_32F_FAST_TF32 if rounds else Value.CUBLAS_COMPUTE_32F
        self.operation = operation = _Object("MatmulDesc", compute, Value.CUDA_R_32F)
        operation.set(Value.CUBLASLT_MATMUL_DESC_TRANSA, transposed[0])
        operation.set(Value.CUBLASLT_MATMUL_DESC_TRANSB, transposed[1])
        epilogue = Value.CUBLASLT_EPILOGUE_RELU * problem.relu
        if problem.bias:
            epilogue |= Value.CUBLASLT_EPILOGUE_BIAS
            # The heuristics look only at how this pointer is aligned.
            self.set_bias(alignment(problem.bias))
        epilogue = epilogue or Value.CUBLASLT_EPILOGUE_DEFAULT
        operation.set(Value.CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)

        preference = _Object("MatmulPreference")
        preference.set(
            Value.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, _MOST_WORKSPACE, ctypes.c_uint64
        )
        # Partial sums stay in float32, and are added in a fixed order.
        scheme = Value.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
        preference.set(Value.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)
        for letter, view in zip("ABCD", views, strict=True):
            attribute = Value[f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{letter}_BYTES"]
            preference.set(attribute, _line_alignment(view))
        found, count = (_Algorithm * _MOST_ALGORITHMS)(), ctypes.c_int()
        given = [each.pointer for each in (operation, *self.layouts, preference)]
        try:
            results = len(found), found, ctypes.byref(count)
            library().call("MatmulAlgoGetHeuristic", handle, *given, *results)
        except CallFailed:
            raise Unsupported from None
        self.algorithms: list[_Algorithm] = found[: count.value]

    def set_bias(self, address: int) -> None:
        self.operation.set(Value.CUBLASLT_MATMUL_DESC_BIAS_POINTER, address, ctypes.c_void_p)


class Cublas:
    def __init__(self) -> None:
        self.handle = library().create("Create")
        self._plans: dict[object, _Plan] = {}

    def launch(self, step: Step, problem: FusedMatmul, tensor_cores: bool, rank: int) -> Call:
        """The algorithm at place `rank` in the order that cuBLAS's heuristics recommend."""
        key = (*[without_place(x) if isinstance(x, View) else x for x in problem], tensor_cores)
        if key not in self._plans:
            self._plans[key] = _Plan(self.handle, problem, tensor_cores)
        plan = self._plans[key]
        if rank >= len(plan.algorithms):
            raise Unsupported
        workspace = step.new_scratch((plan.algorithms[rank].workspaceSize,), "uint8")
        algorithm = plan.algorithms[rank]
        return Call("cuBLAS", functools.partial(self._start, plan, algorithm, problem, workspace))

    def _start(
        self,
        plan: _Plan,
        algorithm: _Algorithm,
        problem: FusedMatmul,
        workspace: View,
        address: Addresses,
        stream: int,
    ) -> None:
        a, b, output, residual, bias, _ = problem
        if bias:
            plan.set_bias(address(bias))
        first, second, third, fourth = (
            (address(view), layout.pointer)
            for view, layout in zip((b, a, residual or output, output), plan.layouts, strict=True)
        )
        alpha, beta = (ctypes.byref(ctypes.c_float(x)) for x in (1, residual is not None))
        library().call(
            "Matmul",
            *(self.handle, plan.operation.pointer, alpha, *first, *second, beta, *third, *fourth),
            *(ctypes.byref(algorithm), address(workspace), workspace.size, stream),
        )
